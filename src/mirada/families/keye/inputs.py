"""A frame that shows something new is slow, and large. One that resembles the last slow frame is fast, and small."""

import bisect
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from PIL.Image import Resampling

from mirada.core.media import Size
from mirada.families.qwen2_vl.inputs import PixelBudget
from mirada.media.image import Picture

LEAST_TOKENS, MOST_TOKENS, MOST_COMPARED = 48, 768, 256  # of a frame
FAST_SHARE = 0.3  # of a slow frame's tokens
ALIKE = 0.7  # the cosine above which two cells are


@dataclass(frozen=True)
class IsFast:
    """Frames are compared in cells of a token's size."""

    step: int
    similarity: float
    """The share of a fast frame's cells that are like the last slow frame's."""

    def __call__(self, frames: Iterator[Picture]) -> list[bool]:
        cells = map(self._cells, frames)
        slow, answers = next(cells), [False]
        for frame in cells:
            answers.append(self._resembles(frame, slow))
            slow = slow if answers[-1] else frame
        return answers

    def _cells(self, frame: Picture) -> npt.NDArray[np.float32]:
        """[cells, values], each of length 1, or 0 if it is black."""
        step = self.step
        size = PixelBudget(LEAST_TOKENS * step**2, MOST_COMPARED * step**2).fit(Size(*frame.size), step)
        planes = _hsv(np.asarray(frame.resize(size, Resampling.BILINEAR)))
        cut = planes.reshape(3, size.height // step, step, size.width // step, step)
        cells = cut.transpose(1, 3, 0, 2, 4).reshape(-1, 3 * step**2)
        scaled: npt.NDArray[np.float32] = cells / np.linalg.norm(cells, axis=1, keepdims=True).clip(min=1)
        return scaled

    def _resembles(self, one: npt.NDArray[np.float32], other: npt.NDArray[np.float32]) -> bool:
        """Cells that are black in both, such as bars around a film, do not count."""
        alike = ((one * other).sum(axis=1) > ALIKE)[one.any(axis=1) | other.any(axis=1)]
        # In the reference's float32, nine cells of ten are just short of 0.9.
        return not len(alike) or float(np.float32(alike.mean())) >= self.similarity


def _hsv(pixels: npt.NDArray[np.uint8]) -> npt.NDArray[np.float32]:
    """[3, height, width], as OpenCV has them. Pillow's hue has another scale, and wraps at another shade of red."""
    red, green, blue = colours = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    value = colours.max(axis=0)
    spread = value - colours.min(axis=0)
    beyond_red = np.where(value == green, blue - red + 2 * spread, red - green + 4 * spread)
    hue = np.floor(30 * np.where(value == red, green - blue, beyond_red) / spread.clip(min=1) + 0.5)
    return np.stack([np.where(hue < 0, hue + 180, hue), np.round(255 * spread / value.clip(min=1)), value])


def frame_sizes(source: Size, step: int, budget: PixelBudget, total: int, slow: int, fast: int) -> tuple[Size, Size]:
    """For that many slow and fast frames, which have about `total` pixels together."""
    cell = step**2
    least = max(1, budget.min_pixels // cell)

    def pixels(tokens: int) -> int:
        return cell * (slow * tokens + fast * max(int(FAST_SHARE * tokens), least))

    # As in the reference, the first count that is too large.
    tokens = least + bisect.bisect_right(range(least, budget.max_pixels // cell), total, key=pixels)
    large = dataclasses.replace(budget, max_pixels=tokens * cell).fit(source, step)
    tokens = max(int(large.width * large.height // cell * FAST_SHARE), min(least, LEAST_TOKENS))
    return large, dataclasses.replace(budget, max_pixels=tokens * cell).fit(source, step)
