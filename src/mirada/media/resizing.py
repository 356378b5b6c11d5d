"""Resizes a video's frames on several cores. On a GPU that would otherwise take longer than encoding them."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from PIL.Image import Resampling

from mirada.core.machine import usable_cores
from mirada.core.media import Pixels, Size
from mirada.media.image import Picture

MOST_THREADS = 8
HELD_PIXELS = 20_000_000  # of frames that wait at their full size


def resized(pictures: Iterable[Picture], size: Size, resampling: Resampling, count: int) -> Iterator[Pixels]:
    """In order, as [height, width, 3]. `count` says how many will come."""

    def resize(picture: Picture) -> Pixels:
        return np.asarray(picture.resize(size, resampling))

    if count == 1:
        yield from map(resize, pictures)
        return
    threads = min(MOST_THREADS, usable_cores())
    waiting: deque[Future[Pixels]] = deque()
    with ThreadPoolExecutor(threads, "mirada-resize") as pool:
        for picture in pictures:
            waiting.append(pool.submit(resize, picture))
            while len(waiting) > min(2 * threads, HELD_PIXELS // (picture.width * picture.height)):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
