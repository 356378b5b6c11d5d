"""What every kind of video offers, and the limits that hold for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mirada.core.limits import Limits
from mirada.core.media import Size, VideoProbe
from mirada.media.audio_item import AudioItem, NoSound
from mirada.media.image import Picture

STILL = "the file is an image, not a video"
DAMAGED = "the video is damaged: some frames do not decode, and the others are used"


class ProbeChanged(Exception):
    """Decoding contradicted the probe, which is now corrected. Drop the frames so far, and plan again."""


class VideoItem(ABC):
    probe: VideoProbe

    @abstractmethod
    def frames(self, times: Sequence[float]) -> Iterator[Picture]:
        """An upright RGB picture of the probe's size for each of `times`, which are the probe's and never fall."""

    def sound(self, rate: int, go_on: Callable[[], None]) -> AudioItem:
        """On the clock of the current probe's frames."""
        raise NoSound("frames that are given one by one have no sound" if self.probe.given else "the file has no sound")

    def _places(self, times: Sequence[float]) -> list[int]:
        known = self.probe.times
        places = np.searchsorted(known, times).clip(max=len(known) - 1)
        if not np.array_equal(known[places], times) or (np.diff(places) < 0).any():
            raise ValueError("times must be taken from the current probe, in rising order")
        return [int(place) for place in places]


def check_size(size: Size, limits: Limits) -> None:
    limits.check("pixels", size.width * size.height, f"a frame of the video is {size.width}x{size.height}")


def check_count(count: int, limits: Limits) -> None:
    limits.check("frames", count, f"the video has at least {count} frames")


def check_duration(seconds: float, limits: Limits) -> None:
    limits.check("seconds", seconds, f"the video lasts {seconds:.7g} seconds")
