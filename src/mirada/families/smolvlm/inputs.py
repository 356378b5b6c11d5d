"""The grid of tiles that an image is cut into, and the frames that are seen of a video."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from mirada.core.media import MediaPlan, Size
from mirada.families.parts.video.frames import FrameOptions

LONGEST_EDGE = 4096  # This is the reference's own limit.


@dataclass(frozen=True, kw_only=True)
class TilePlan(MediaPlan):
    scaled: Size
    """The reference resizes twice, first to this size, and the pixels show it."""
    rows: int
    columns: int
    """Both are 0 where the whole view is the only tile."""

    @property
    def resizes(self) -> tuple[Size, ...]:
        return self.scaled, self.size

    def as_video(self, times: tuple[float, ...]) -> Self:
        """For a frame like this one tile at each of those times."""
        frames = len(times)
        return dataclasses.replace(self, type="video", tokens=frames * self.tokens, units=frames, timestamps=times)


def pick_frames(total: int, rate: float, options: FrameOptions) -> Sequence[int]:
    """The first frame at or after each tick of the clock; if those are too many or too few, an even spread."""
    ticks = max(1, min(total, math.floor((total - 1) / rate * options.fps + 1e-6) + 1))
    count = min(options.num_frames or max(ticks, options.min_frames), options.max_frames, total)
    if options.num_frames or count != ticks or count == total:
        return [index * total // count for index in range(count)]
    return [math.ceil(tick * rate / options.fps - 1e-6) for tick in range(count)]


def scaled_size(size: Size, longest_edge: int) -> Size:
    """The shorter side is rounded up to an even number."""
    shorter = _shorter_side(size, longest_edge)
    size = _oriented(size, longest_edge, shorter + shorter % 2)
    if max(size) <= LONGEST_EDGE:
        return size
    return _oriented(size, LONGEST_EDGE, _shorter_side(size, LONGEST_EDGE))


def tile_grid(size: Size, tile: int) -> tuple[int, int]:
    """Columns and rows."""
    longer = math.ceil(max(size) / tile)
    shorter = math.ceil(_shorter_side(size, longer * tile) / tile)
    return _oriented(size, longer, shorter)


def _shorter_side(size: Size, longer: int) -> int:
    """For a given longer one, with the reference's float rounding."""
    aspect = size.width / size.height
    return int(longer / aspect if size.width >= size.height else longer * aspect)


def _oriented(like: Size, longer: int, shorter: int) -> Size:
    shorter = max(shorter, 1)
    return Size(longer, shorter) if like.width >= like.height else Size(shorter, longer)
