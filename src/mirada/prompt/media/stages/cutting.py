"""Cut: from decoded pictures and samples to the encoder's units, each with the key that the caches know it by."""

import dataclasses
import functools
from collections.abc import Iterable

from mirada.core.media import NO_PIXELS, MediaPlan, Samples, Unit
from mirada.core.utils.cores import BackgroundWork
from mirada.families.base import Layout
from mirada.media.image.item import Picture
from mirada.prompt.media.context import MediaContext


def cut_pictures(pictures: Iterable[Picture], plan: MediaPlan, layout: Layout, context: MediaContext) -> list[Unit]:
    """The layout resizes the pictures as they come, so a video's frames are never all held at their full size."""
    units = layout.units(pictures, plan)
    if plan.units == 1:
        return [with_key(unit, context) for unit in units]
    # Other cores hash each unit while the next ones are being made.
    hashing = [BackgroundWork(functools.partial(_keyed, unit, context)) for unit in units]
    with context.timings.stage("hashing_time"):
        return [work.result() for work in hashing]


def cut_sound(samples: Samples, plan: MediaPlan, layout: Layout, context: MediaContext) -> list[Unit]:
    """`samples` is [len(plan.sound)]."""
    return [with_key(unit, context) for unit in layout.sound_units(samples, plan)]


def with_key(unit: Unit, context: MediaContext) -> Unit:
    """Hashes the unit's content now, so that the step loop does not have to."""
    with context.timings.stage("hashing_time"):
        return _keyed(unit, context)


def _keyed(unit: Unit, context: MediaContext) -> Unit:
    key = dataclasses.replace(unit, salt=context.salt).digest(in_parts=not context.cache.stores_keys)
    return dataclasses.replace(unit, known_key=key)


def with_cached_output(unit: Unit, context: MediaContext) -> Unit:
    """Gives the unit the request's adapter. If its output is then known, it carries that in place of its pixels."""
    if context.adapter and context.adapter.encoder and not unit.encoded:
        unit = dataclasses.replace(unit, known_key=context.output_key(unit.key), adapter=context.adapter.encoder)
    with context.timings.stage("cache_lookup_time"):
        encoded = unit.encoded or context.cache.output(unit.key)
    if encoded is None:
        return unit
    return dataclasses.replace(unit, data=NO_PIXELS, encoded=encoded)
