"""What every kind of video offers, and the limits that hold for all."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from mirada.core.errors import RequestError
from mirada.core.media import Size, VideoProbe
from mirada.media.image import Picture

MAX_FRAME_PIXELS = 100_000_000
MAX_FRAMES = 3_000_000
MAX_SECONDS = 24 * 3600


class ProbeChanged(Exception):
    """Decoding contradicted the probe, which is now corrected. Drop the frames so far, and plan again."""


class VideoItem(ABC):
    probe: VideoProbe

    @abstractmethod
    def frames(self, times: Sequence[float]) -> Iterator[Picture]:
        """An upright RGB picture of the probe's size for each of `times`, which are the probe's and never fall."""

    def _places(self, times: Sequence[float]) -> list[int]:
        known = self.probe.times
        places = np.searchsorted(known, times).clip(max=len(known) - 1)
        if not np.array_equal(known[places], times) or (np.diff(places) < 0).any():
            raise ValueError("times must be taken from the current probe, in rising order")
        return [int(place) for place in places]


def check_size(size: Size) -> None:
    if size.width * size.height > MAX_FRAME_PIXELS:
        raise RequestError(
            f"the video is {size.width}x{size.height}, more than the limit of {MAX_FRAME_PIXELS} pixels a frame"
        )


def check_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise RequestError(f"the video has more than the limit of {MAX_FRAMES} frames")


def check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise RequestError(f"the video lasts {seconds:.7g} seconds, more than the limit of {MAX_SECONDS} seconds")
