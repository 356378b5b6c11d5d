"""The size at which Qwen's towers see a picture, and the frames that they see of a clip."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mirada.checkpoint.config import Config
from mirada.core.checks import check_request as check
from mirada.core.media import Size
from mirada.families.frames import FrameOptions

_SIZE_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # areas, whatever their names say

# These are the constants of qwen-vl-utils, the library of the models' makers.
FRAME_TOKENS = 768
CONTEXT_TOKENS = 128_000
VIDEO_SHARE = 0.9
ABOVE_MIN_PIXELS = 1.05


@dataclass(frozen=True)
class PixelBudget:
    min_pixels: int
    max_pixels: int
    do_resize: bool = True

    NAMES = ("min_pixels", "max_pixels", "size", "do_resize")

    @classmethod
    def read(cls, processor: Config, least: int, most: int) -> Self:
        size = processor.section("size")
        least = size.count("shortest_edge", size.count("min_pixels", least))
        most = size.count("longest_edge", size.count("max_pixels", most))
        least, most = processor.count("min_pixels", least), processor.count("max_pixels", most)
        return cls(least, most, processor.flag("do_resize", True))

    def override(self, given: Mapping[str, Any]) -> Self:
        """Takes its own names from `given`. A bound that is given alone moves the other out of its way."""
        size = given.get("size", {})
        check.that(isinstance(size, Mapping), "size", "a dict with shortest_edge or longest_edge", size)
        check.names("key of size", size, _SIZE_KEYS)
        changes = {_SIZE_KEYS[key]: value for key, value in size.items() if value is not None}
        changes |= {name: given[name] for name in _SIZE_KEYS.values() if name in given}
        for name, value in changes.items():
            check.integer(name, value, 1, 2**40)
        check.flag("do_resize", resize := given.get("do_resize", self.do_resize))
        budget = dataclasses.replace(self, do_resize=resize, **changes)
        if budget.min_pixels <= budget.max_pixels or not changes:
            return budget
        check.that(len(changes) == 1, "min_pixels", f"at most max_pixels, {budget.max_pixels}", budget.min_pixels)
        [bound] = changes.values()
        return type(self)(bound, bound, resize)

    def fit(self, size: Size, step: int, frames: int = 1) -> Size:
        """The nearest multiples of `step` with about the same shape, and an area, times `frames`, within bounds."""
        if not self.do_resize:
            wanted = f"true for {size.width}x{size.height} pixels, whose sides are not multiples of {step}"
            check.that(size.width % step == size.height % step == 0, "do_resize", wanted, False)
            return size
        area, nearest = frames * size.height * size.width, [round(side / step) * step for side in size]
        if frames * math.prod(nearest) > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            return Size(*(max(step, math.floor(side / shrink / step) * step) for side in size))
        if frames * math.prod(nearest) < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            return Size(*(math.ceil(side * grow / step) * step for side in size))
        return Size(*nearest)


@dataclass(frozen=True)
class FrameCap:
    """The makers' bound on the area of a video's frames, which holds beside the checkpoint's."""

    cap_pixels_per_frame: bool
    max_video_tokens: int
    """As in transformers: the context that a clip must fit, but in Qwen3-VL the tokens of one pair of frames."""
    area_asked: bool = False
    """Whether the user chose the largest area."""

    NAMES = ("cap_pixels_per_frame", "max_video_tokens")

    @classmethod
    def read(cls, processor: Config, capped: bool, tokens: int, context: int) -> Self:
        tokens = min(processor.count("max_video_tokens", tokens), context)
        return cls(processor.flag("cap_pixels_per_frame", capped), tokens)

    def override(self, given: Mapping[str, Any]) -> Self:
        """Takes its own names from `given`, whose `size` is known to be valid."""
        changes = {name: given[name] for name in self.NAMES if name in given}
        asks = "max_pixels" in given or given.get("size", {}).get("longest_edge") is not None
        cap = dataclasses.replace(self, area_asked=self.area_asked or asks, **changes)
        check.flag("cap_pixels_per_frame", cap.cap_pixels_per_frame)
        check.integer("max_video_tokens", cap.max_video_tokens, 1, 2**40)
        return cap


def frames_wanted(total: int, rate: float, options: FrameOptions) -> int:
    count = options.num_frames or max(int(total / rate * options.fps), options.min_frames)
    return min(count, options.max_frames, total)


def pick_evenly(total: int, rate: float, options: FrameOptions) -> Sequence[int]:
    """From the first frame to the last."""
    indices: list[int] = np.linspace(0, total - 1, frames_wanted(total, rate, options)).round().astype(int).tolist()
    return indices


def pick_in_groups(total: int, rate: float, options: FrameOptions, group: int) -> Sequence[int]:
    """Whole groups where the clip has that many frames, evenly spaced from the first."""
    if options.num_frames:
        count = min(max(round(options.num_frames / group), 1) * group, options.max_frames, total)
    else:
        count = frames_wanted(total, rate, options)
        count = count // group * group or count
    indices: list[int] = (np.arange(count) * (total / count)).astype(np.float32).astype(int).tolist()
    return indices
