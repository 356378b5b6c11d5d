"""A frame that shows something new is slow, and large. One that resembles the last slow frame is fast, and small."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL.Image import Resampling

from mirada.core.media import MediaPlan, Pixels, Size
from mirada.core.prompt import Floats
from mirada.families.parts.vision.budget import PixelBounds
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.media.image.item import Picture

LEAST_FRAME_TOKENS = 48
MOST_FRAME_TOKENS = 768
_MOST_COMPARED_CELLS = 256
_FAST_SHARE = 0.3  # A fast frame has this share of a slow frame's tokens.
_ALIKE = 0.7  # Two cells are alike if their cosine is above this.


@dataclass(frozen=True, kw_only=True)
class SlowFastPlan(MediaPlan):
    """`size` is a slow frame's."""

    fast_size: Size
    fast: tuple[bool, ...]

    @property
    def sizes(self) -> list[Size]:
        return [self.fast_size if fast else self.size for fast in self.fast]

    @property
    def first_unit_tokens(self) -> int:
        areas = [math.prod(size) for size in self.sizes]
        return int(self.tokens * areas[0] // sum(areas))


def slow_fast_plan(
    geometry: PatchGeometry, slow_size: Size, fast_size: Size, fast: tuple[bool, ...], times: tuple[float, ...]
) -> SlowFastPlan:
    return SlowFastPlan(
        type="video",
        tokens=fast.count(False) * geometry.tokens(slow_size) + fast.count(True) * geometry.tokens(fast_size),
        source_size=slow_size,
        size=slow_size,
        units=len(fast),
        box_scale=geometry.box_scale(slow_size),
        timestamps=times,
        fast_size=fast_size,
        fast=fast,
    )


def frame_sizes(source: Size, step: int, bounds: PixelBounds, total: int, fast: tuple[bool, ...]) -> tuple[Size, Size]:
    """The sizes of a slow and of a fast frame, such that all frames have about `total` pixels together."""
    token_area = step**2
    least = max(1, bounds.min_pixels // token_area)
    fast_frames = fast.count(True)
    slow_frames = len(fast) - fast_frames

    def pixels_with(slow_tokens: int) -> int:
        fast_tokens = max(int(_FAST_SHARE * slow_tokens), least)
        return token_area * (slow_frames * slow_tokens + fast_frames * fast_tokens)

    # As in the reference, this is the first count that is too large.
    slow_tokens = least + bisect.bisect_right(range(least, bounds.max_pixels // token_area), total, key=pixels_with)
    slow_size = bounds.with_max(slow_tokens * token_area).fit(source, step)
    fast_tokens = max(int(math.prod(slow_size) // token_area * _FAST_SHARE), min(least, LEAST_FRAME_TOKENS))
    return slow_size, bounds.with_max(fast_tokens * token_area).fit(source, step)


@dataclass(frozen=True)
class IsFast:
    """A `Question`. Frames are compared in cells of a token's size."""

    token_side: int
    similarity: float
    """The share of a fast frame's cells that are like the last slow frame's."""

    def __call__(self, frames: Iterator[Picture]) -> list[bool]:
        last_slow = self._cells(next(frames))
        answers = [False]
        for frame in frames:
            cells = self._cells(frame)
            is_fast = self._resembles(cells, last_slow)
            answers.append(is_fast)
            if not is_fast:
                last_slow = cells
        return answers

    def _cells(self, frame: Picture) -> Floats:
        """[cells, values], each of length 1, or 0 if it is black."""
        step = self.token_side
        size = PixelBounds(LEAST_FRAME_TOKENS * step**2, _MOST_COMPARED_CELLS * step**2).fit(Size(*frame.size), step)
        planes = _hsv(np.asarray(frame.resize(size, Resampling.BILINEAR)))
        cut = planes.reshape(3, size.height // step, step, size.width // step, step)
        cells = cut.transpose(1, 3, 0, 2, 4).reshape(-1, 3 * step**2)
        scaled: Floats = cells / np.linalg.norm(cells, axis=1, keepdims=True).clip(min=1)
        return scaled

    def _resembles(self, one: Floats, other: Floats) -> bool:
        """Cells that are black in both, such as bars around a film, do not count."""
        counted = one.any(axis=1) | other.any(axis=1)
        alike = ((one * other).sum(axis=1) > _ALIKE)[counted]
        # In the reference's float32, nine cells of ten are just short of 0.9.
        return not len(alike) or float(np.float32(alike.mean())) >= self.similarity


def _hsv(pixels: Pixels) -> Floats:
    """[height, width, 3] -> [3, height, width], as OpenCV has them. Pillow's hue has another scale, and wraps at
    another shade of red."""
    colours = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    red, green, blue = colours
    value = colours.max(axis=0)
    spread = value - colours.min(axis=0)
    beyond_red = np.where(value == green, blue - red + 2 * spread, red - green + 4 * spread)
    hue = np.floor(30 * np.where(value == red, green - blue, beyond_red) / spread.clip(min=1) + 0.5)
    saturation = np.round(255 * spread / value.clip(min=1))
    return np.stack([np.where(hue < 0, hue + 180, hue), saturation, value])
