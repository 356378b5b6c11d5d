"""Resizes pictures on several cores, to the very pixels that Pillow gives on one."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image
from PIL.Image import Resampling

from mirada.core.media import Pixels, Size
from mirada.core.utils.cores import BackgroundWork, side_by_side, thread_count
from mirada.media.image.item import Picture

HELD_PIXELS = 20_000_000  # So many may wait at their full size, in a video's frames.
LEAST_PART_PIXELS = 100_000
_MOST_CROPPED_PIXELS = 80_000_000  # Pillow takes a crop of more than about this for a decompression bomb.


def resized(pictures: Iterable[Picture], size: Size, resampling: Resampling, count: int) -> Iterator[Pixels]:
    """In order, as [height, width, 3]. `count` says how many will come, or only that there are several."""
    for frames in resized_groups(pictures, size, resampling, count, group=1):
        yield frames[0]


def resized_groups(
    pictures: Iterable[Picture], size: Size, resampling: Resampling, count: int, group: int
) -> Iterator[Pixels]:
    """In order, as [group, height, width, 3]; the last may have fewer. Each thread writes its frame in place."""
    shape = size.height, size.width, 3
    if count == 1:
        for picture in pictures:
            frames = np.empty((1, *shape), np.uint8)
            _resize_in_parts(picture, frames[0], resampling)
            yield frames
        return

    started: deque[tuple[Pixels, list[BackgroundWork[None]]]] = deque()
    remaining = iter(pictures)
    while batch := list(itertools.islice(remaining, group)):
        frames = np.empty((len(batch), *shape), np.uint8)
        jobs = []
        for picture, frame in zip(batch, frames, strict=True):
            jobs.append(BackgroundWork(functools.partial(_resize, picture, frame, resampling)))
        started.append((frames, jobs))
        most_waiting = min(2 * thread_count(), HELD_PIXELS // (batch[0].width * batch[0].height))
        while len(started) * group > most_waiting:
            yield _finished(*started.popleft())
    while started:
        yield _finished(*started.popleft())


def _finished(frames: Pixels, jobs: list[BackgroundWork[None]]) -> Pixels:
    for job in jobs:
        job.result()
    return frames


def _resize(picture: Picture, into: Pixels, resampling: Resampling) -> None:
    """`into` is [height, width, 3]."""
    height, width, _ = into.shape
    if picture.size != (width, height):
        picture = picture.resize((width, height), resampling)
    into[:] = np.asarray(picture)


def _resize_in_parts(picture: Picture, into: Pixels, resampling: Resampling) -> None:
    """Pillow resizes the rows, rounds to bytes, and then resizes the columns.

    Neither pass looks along the other axis, so the first can be cut into bands and the second into strips.
    """
    size = Size(into.shape[1], into.shape[0])
    pixels = picture.width * picture.height
    count = min(thread_count(), pixels // LEAST_PART_PIXELS, picture.height, size.width)
    can_be_cut = count > 1 and pixels <= _MOST_CROPPED_PIXELS and _rows_come_first(Size(*picture.size), size)
    if picture.size == size or not can_be_cut:
        _resize(picture, into, resampling)
        return
    narrowed = picture if picture.width == size.width else Image.new(picture.mode, (size.width, picture.height), None)

    def resize_band(rows: tuple[int, int]) -> None:
        top, bottom = rows
        band = picture.crop((0, top, picture.width, bottom))
        narrowed.paste(band.resize((size.width, band.height), resampling), (0, top))

    def resize_strip(columns: tuple[int, int]) -> None:
        left, right = columns
        strip = narrowed.crop((left, 0, right, narrowed.height))
        _resize(strip, into[:, left:right], resampling)

    if narrowed is not picture:
        side_by_side(resize_band, _spans(picture.height, count))
    side_by_side(resize_strip, _spans(size.width, count))


def _rows_come_first(source: Size, size: Size) -> bool:
    """Some versions of Pillow begin with the columns if a picture is very tall, or loses far more height than width."""
    if source.width == size.width or source.height <= size.height:
        return True
    return source.height <= 100 * source.width and source.height - size.height <= 2 * (source.width - size.width)


def _spans(length: int, count: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(length * index // count for index in range(count + 1)))
