"""The size at which a native-resolution tower sees a picture: its own shape, within a budget of pixels."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mirada.checkpoint.config import Config
from mirada.core.checks import check_request as check
from mirada.core.media import Size
from mirada.families.parts.vision.pixels import token_side
from mirada.layers.config import PatchConfig

MOST_PIXELS = 2**40

_BOUNDS = ("min_pixels", "max_pixels")
_SIZE_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # They are areas, despite their names.
_SIZE_KEYS |= {name: name for name in _BOUNDS}  # Some checkpoints spell them so, and PaddleX's client does.

# These are the constants of qwen-vl-utils, the library of Qwen's makers.
FRAME_TOKENS = 768
CONTEXT_TOKENS = 128_000
_VIDEO_SHARE = 0.9
_ABOVE_MIN_PIXELS = 1.05


@dataclass(frozen=True)
class PixelBounds:
    min_pixels: int
    max_pixels: int
    do_resize: bool = True

    NAMES = (*_BOUNDS, "size", "do_resize")

    @classmethod
    def read(cls, processor: Config, least: int, most: int) -> Self:
        """`least` and `most` are the family's defaults."""
        sized = cls.read_size(processor, least, most)
        return cls(
            processor.count("min_pixels", sized.min_pixels),
            processor.count("max_pixels", sized.max_pixels),
            sized.do_resize,
        )

    @classmethod
    def read_size(cls, processor: Config, least: int, most: int) -> Self:
        """For a processor that reads its bounds from `size` alone, and ignores min_pixels and max_pixels beside it."""
        size = processor.section("size")
        return cls(
            size.count("shortest_edge", size.count("min_pixels", least)),
            size.count("longest_edge", size.count("max_pixels", most)),
            processor.flag("do_resize", True),
        )

    def override(self, given: Mapping[str, Any]) -> Self:
        """Takes its own names from `given`. A bound that is given alone moves the other out of its way."""
        size = given.get("size", {})
        check.that(isinstance(size, Mapping), "size", "a dict with shortest_edge or longest_edge", size)
        check.names("key of size", size, _SIZE_KEYS)
        changes = {_SIZE_KEYS[key]: value for key, value in size.items() if value is not None}
        changes |= {name: given[name] for name in _BOUNDS if name in given}
        for name, value in changes.items():
            check.integer(name, value, 1, MOST_PIXELS)
        do_resize = given.get("do_resize", self.do_resize)
        check.flag("do_resize", do_resize)
        bounds = dataclasses.replace(self, do_resize=do_resize, **changes)
        if bounds.min_pixels <= bounds.max_pixels or not changes:
            return bounds
        check.that(len(changes) == 1, "min_pixels", f"at most max_pixels, {bounds.max_pixels}", bounds.min_pixels)
        [area] = changes.values()
        return dataclasses.replace(bounds, min_pixels=area, max_pixels=area)

    def with_max(self, max_pixels: int) -> Self:
        return dataclasses.replace(self, max_pixels=max_pixels)

    def fit(self, size: Size, step: int, frames: int = 1) -> Size:
        """The nearest multiples of `step` with about the same shape, and an area, times `frames`, within bounds."""
        if not self.do_resize:
            wanted = f"true for {size.width}x{size.height} pixels, whose sides are not multiples of {step}"
            check.that(size.width % step == 0 and size.height % step == 0, "do_resize", wanted, False)
            return size
        area = frames * size.height * size.width
        nearest = Size(*(round(side / step) * step for side in size))
        nearest_area = frames * nearest.height * nearest.width
        if nearest_area > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            return Size(*(max(step, math.floor(side / shrink / step) * step) for side in size))
        if nearest_area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            return Size(*(math.ceil(side * grow / step) * step for side in size))
        return nearest


@dataclass(frozen=True)
class FrameCap:
    """The bound that Qwen's makers put on the area of a video's frames. It holds beside the checkpoint's."""

    cap_pixels_per_frame: bool
    max_video_tokens: int
    """As in transformers: the context that a video must fit, but in a `VideoBudget` the tokens of a pair of frames."""
    area_asked: bool = False
    """Whether the user chose the largest area."""

    NAMES = ("cap_pixels_per_frame", "max_video_tokens")

    @classmethod
    def read(cls, processor: Config, capped: bool, tokens: int, context: int) -> Self:
        """`capped` and `tokens` are the family's defaults."""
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


@dataclass(frozen=True)
class FrameBudget:
    """Bounds for an image, or for each frame of a video, as in Qwen2-VL."""

    frame: PixelBounds
    cap: FrameCap | None = None

    def override(self, given: Mapping[str, Any]) -> "FrameBudget":
        frame = self.frame.override(given)
        return FrameBudget(frame, self.cap.override(given) if self.cap else None)

    def fit(self, size: Size, patch: PatchConfig, frames: int) -> Size:
        step = token_side(patch)
        if not self.cap or not self.cap.cap_pixels_per_frame:
            return self.frame.fit(size, step)
        # The frames share most of the context. Each also has a ceiling, unless the user has chosen one.
        most = int(self.cap.max_video_tokens * step**2 * _VIDEO_SHARE) * patch.frames // frames
        if not self.cap.area_asked:
            most = min(most, FRAME_TOKENS * step**2)
        most = max(most, int(self.frame.min_pixels * _ABOVE_MIN_PIXELS))
        return self.frame.with_max(min(most, self.frame.max_pixels)).fit(size, step)


_UNBOUNDED = PixelBounds(0, MOST_PIXELS)


@dataclass(frozen=True)
class VideoBudget:
    """Bounds for all of a video's frames together, as in Qwen3-VL. Frames count as padded to whole patches."""

    total: PixelBounds
    """A user sets these with `size`."""
    cap: FrameCap | None = None
    frame: PixelBounds = _UNBOUNDED
    """From a user's min_pixels and max_pixels, which mean for a frame what they mean for an image."""

    def override(self, given: Mapping[str, Any]) -> "VideoBudget":
        total = self.total.override({name: value for name, value in given.items() if name not in _BOUNDS})
        frame = self.frame.override({name: value for name, value in given.items() if name in _BOUNDS})
        return VideoBudget(total, self.cap.override(given) if self.cap else None, frame)

    def fit(self, size: Size, patch: PatchConfig, frames: int) -> Size:
        step = token_side(patch)
        if not self.total.do_resize:
            return self.total.fit(size, step)
        padded = math.ceil(frames / patch.frames) * patch.frames
        least = self.frame.min_pixels * padded or self.total.min_pixels
        most = min(self.frame.max_pixels * padded, self._most_in_total(step, frames))
        scale = max(1, step / min(size))
        at_least_a_token = Size(*(int(side * scale) for side in size))
        fitted = PixelBounds(min(least, most), most).fit(at_least_a_token, step, padded)
        if least <= most:
            return fitted
        # The bounds contradict each other and growing rounds up, so the upper one is applied once more.
        return PixelBounds(1, most).fit(fitted, step, padded)

    def _most_in_total(self, step: int, frames: int) -> int:
        if not self.cap or not self.cap.cap_pixels_per_frame:
            return self.total.max_pixels
        each = min(self.cap.max_video_tokens * step**2, self.total.max_pixels // frames)
        return frames * max(each, int(self.total.min_pixels * _ABOVE_MIN_PIXELS))


PixelBudget = FrameBudget | VideoBudget
