"""What every kind of video offers, and the limits that hold for all."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from mirada.core.config.limits import Limits
from mirada.core.media import Size, VideoProbe
from mirada.media.audio.item import AudioItem, NoSound
from mirada.media.cancelling import CheckCancelled
from mirada.media.image.item import Picture

STILL = "the file is an image, not a video"
DAMAGED = "the video is damaged: some frames do not decode, and the others are used"


class ProbeChanged(Exception):
    """Decoding has contradicted a probe. The item now has a corrected one, from which its plan must be made again."""


class VideoItem(ABC):
    probe: VideoProbe

    @abstractmethod
    def frames(self, times: Sequence[float]) -> Iterator[Picture]:
        """An upright RGB picture of the probe's size for each of `times`, which are the probe's and never fall.

        Raises `ProbeChanged` if a frame is missing or larger than the probe said. The pictures so far are then void.
        """

    def sound(self, rate: int, check_cancelled: CheckCancelled) -> AudioItem:
        """The video's sound at that rate, on the clock of the current probe's frames."""
        raise NoSound("frames that are given one by one have no sound" if self.probe.given else "the file has no sound")

    def _frame_indices(self, times: Sequence[float]) -> list[int]:
        known = self.probe.times
        indices = np.searchsorted(known, times).clip(max=len(known) - 1)
        if not np.array_equal(known[indices], times) or (np.diff(indices) < 0).any():
            raise ValueError("times must be taken from the current probe, in rising order")
        return [int(index) for index in indices]


def check_size(size: Size, limits: Limits) -> None:
    limits.check("pixels", size.width * size.height, f"a frame of the video is {size.width}x{size.height}")


def check_count(count: int, limits: Limits) -> None:
    limits.check("frames", count, f"the video has at least {count} frames")


def check_duration(seconds: float, limits: Limits) -> None:
    limits.check("seconds", seconds, f"the video lasts {seconds:.7g} seconds")
