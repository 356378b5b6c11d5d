"""What media may cost, and what it can."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe, ImageProbe, MediaPlan, Size, Unit, VideoProbe
from mirada.prompt.items import Cost, Item
from mirada.prompt.options import Options

ANSWER_TOKENS = 1024  # what "fit" leaves for the answer, or a quarter of the context if that is less
HUGE = Size(16128, 16128)  # whole tokens of 28 or of 32 pixels, as do_resize=False needs
_UNIT_SECONDS = 30  # no model has a longer unit of sound


def share_out(items: Sequence[Item], tokens: int, extra: Cost) -> int:
    """Fits the items into `tokens` together, and gives what they then take, which is more if they cannot.

    Each gets an equal share, and what a small one does not need goes to the larger ones.
    """
    in_order = sorted(items, key=lambda item: (item.shrinks, item.billed.tokens))
    floors = [_floor(item, extra) for item in in_order]
    used, reserved = 0, sum(floors)
    for done, (item, floor) in enumerate(zip(in_order, floors, strict=True)):
        reserved -= floor
        item.fit(min((tokens - used) // (len(items) - done), tokens - used - reserved), extra)
        used += item.billed.tokens + extra(item.plan)
    return used


def _floor(item: Item, extra: Cost) -> int:
    """What must be kept for an item with sound, which may be more than its share."""
    if item.plan.sound is None:
        return 0
    item.fit(0, extra)
    return item.billed.tokens + extra(item.plan)


def largest_item(options: Options) -> int:
    """The tokens of the costliest item under these options, from the layout alone."""
    plans = (_largest_plan(options, modality) for modality in options.layout.placeholders)
    return max((plan.tokens for plan in plans if plan), default=0)


def largest_units(options: Options, context: int, limits: Mapping[str, Any]) -> list[Unit]:
    """For each modality whose limit is not 0, a blank unit about as large as any that fits the context."""
    layout = options.layout
    units: list[Unit] = []
    for modality in layout.placeholders:
        if limits.get(modality) == 0 or not (plan := _largest_plan(options, modality, seconds=2)):
            continue
        if modality == "audio":
            units += itertools.islice(layout.sound_units(np.zeros(len(plan.sound or ()), np.float32), plan), 1)
            continue
        if plan.tokens > context * plan.units:
            smaller = layout.override(options.processor, layout.shrunk(plan, context / plan.tokens))
            plan = _largest_plan(Options(layout, smaller), modality, seconds=2) or plan
        pictures = itertools.repeat(Image.new("RGB", plan.size), len(plan.timestamps or [0]))
        units += itertools.islice(layout.units(pictures, plan), 1)
    return units


def _largest_plan(options: Options, modality: str, seconds: int = 86400) -> MediaPlan | None:
    """The longest video has the most tokens, and the shortest has the largest frames."""
    if modality == "image":
        return options.layout.plan_image(ImageProbe(HUGE), options.processor)
    if modality == "video":
        with contextlib.suppress(RequestError):  # the options start later than this
            probe = VideoProbe(HUGE, np.arange(float(seconds)), float(seconds))
            return options.layout.plan_video(probe, options.processor)
    if modality == "audio":
        for length in (max(seconds, _UNIT_SECONDS), _UNIT_SECONDS, 1):
            with contextlib.suppress(RequestError):  # the model does not hear so much
                rate = options.layout.sample_rate
                return options.layout.plan_audio(AudioProbe(length * rate, rate), options.processor)
    return None
