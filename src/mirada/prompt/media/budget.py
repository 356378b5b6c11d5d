"""Shares a budget of tokens among a prompt's items, and finds the largest items that the options allow."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe, ImageProbe, MediaPlan, Size, Unit, VideoProbe
from mirada.prompt.media.items import LabelTokens, MediaItem
from mirada.prompt.media.options import MediaOptions

ANSWER_TOKENS = 1024
"""What the budget "fit" leaves for the answer, or a quarter of the context if that is less."""

_HUGE = Size(16128, 16128)  # Its sides are whole tokens of 28 or of 32 pixels, as do_resize=False needs.
_DAY_SECONDS = 86_400
_UNIT_SECONDS = 30  # No model has a longer unit of sound.


def share_out(items: Sequence[MediaItem], budget: int, label_tokens: LabelTokens) -> int:
    """Fits the items into `budget` together, and gives the tokens that they then take, which is more if they cannot.

    Each gets an equal share, and what a small one does not need goes to the larger ones.
    """
    smallest_first = sorted(items, key=lambda item: (item.shrinks, item.billed.tokens))
    minimums = [_minimum(item, label_tokens) for item in smallest_first]
    reserved = sum(minimums)
    used = 0
    for done, (item, minimum) in enumerate(zip(smallest_first, minimums, strict=True)):
        reserved -= minimum
        equal_share = (budget - used) // (len(items) - done)
        item.fit(min(equal_share, budget - used - reserved), label_tokens)
        used += item.billed.tokens + label_tokens(item.plan)
    return used


def _minimum(item: MediaItem, label_tokens: LabelTokens) -> int:
    """The tokens that must be kept for an item with sound. Sound does not shrink, so they may exceed its share."""
    if item.plan.sound is None:
        return 0
    item.fit(0, label_tokens)
    return item.billed.tokens + label_tokens(item.plan)


def largest_item(options: MediaOptions) -> int:
    """The tokens of the costliest item under these options, from the layout alone."""
    plans = (_largest_plan(options, modality) for modality in options.layout.placeholders)
    return max((plan.tokens for plan in plans if plan), default=0)


def largest_units(options: MediaOptions, context: int, limits: Mapping[str, Any]) -> list[Unit]:
    """For each modality whose limit is not 0, a blank unit about as large as any that fits the context."""
    layout = options.layout
    units: list[Unit] = []
    for modality in layout.placeholders:
        if limits.get(modality) == 0:
            continue
        plan = _largest_plan(options, modality, seconds=2)
        if plan is None:
            continue
        if modality == "audio":
            silence = np.zeros(len(plan.sound or ()), np.float32)
            units += itertools.islice(layout.sound_units(silence, plan), 1)
            continue
        if plan.tokens > context * plan.units:
            smaller = layout.override(options.processor, layout.shrunk(plan, context / plan.tokens))
            plan = _largest_plan(MediaOptions(layout, smaller), modality, seconds=2) or plan
        pictures = itertools.repeat(Image.new("RGB", plan.size), len(plan.timestamps or [0]))
        units += itertools.islice(layout.units(pictures, plan), 1)
    return units


def _largest_plan(options: MediaOptions, modality: str, seconds: int = _DAY_SECONDS) -> MediaPlan | None:
    """The longest video has the most tokens, and the shortest has the largest frames."""
    if modality == "image":
        return options.layout.plan_image(ImageProbe(_HUGE), options.processor)
    if modality == "video":
        with contextlib.suppress(RequestError):  # The options may start later than this clip ends.
            probe = VideoProbe(_HUGE, np.arange(float(seconds)), float(seconds))
            return options.layout.plan_video(probe, options.processor)
    if modality == "audio":
        for length in (max(seconds, _UNIT_SECONDS), _UNIT_SECONDS, 1):
            with contextlib.suppress(RequestError):  # The model may not hear so much.
                rate = options.layout.sample_rate
                return options.layout.plan_audio(AudioProbe(length * rate, rate), options.processor)
    return None
