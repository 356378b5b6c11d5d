"""Samples that the user has decoded, with their rate."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.core.checks import check_request as check
from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe
from mirada.media.audio.item import BLOCK_SAMPLES, AudioItem, SampleBlock, check_format, check_length, resampled_length
from mirada.media.audio.mix import Downmix, as_floats
from mirada.media.cancelling import CheckCancelled
from mirada.media.tensors import from_torch

HOW_TO_PASS = "pass (samples, rate), as in (samples, 16000)"
_LOUD = 16  # Decoders and filters overshoot 1, but not by this much.


class GivenSamples(AudioItem):
    def __init__(self, samples: Any, own_rate: Any, rate: int, limits: Limits, check_cancelled: CheckCancelled) -> None:
        super().__init__(check_cancelled)
        if getattr(own_rate, "shape", None) == ():
            own_rate = own_rate.item()
        if isinstance(samples, numbers.Real) or own_rate is None or hasattr(own_rate, "__array__"):
            raise RequestError(f"audio samples need their rate after them, since there is no default; {HOW_TO_PASS}")
        if isinstance(own_rate, float) and own_rate.is_integer():
            own_rate = int(own_rate)
        self._channels = _by_channel(samples)
        self._rate = own_rate
        channels, length = self._channels.shape
        check_format(own_rate, channels)
        check_length(length / own_rate, self._channels.size, limits)
        self._bits, warnings = _scale(self._channels)
        self.probe = AudioProbe(resampled_length(length, int(own_rate), rate), rate, warnings)

    def blocks(self) -> Iterator[SampleBlock]:
        downmix = Downmix()
        for start in range(0, self._channels.shape[1], BLOCK_SAMPLES):
            channels = as_floats(self._channels[:, start : start + BLOCK_SAMPLES], self._bits)
            yield SampleBlock(downmix.mix(channels), self._rate)


def _by_channel(samples: Any) -> npt.NDArray[Any]:
    """[channels, samples], in the user's memory. The shorter axis is taken for the channels."""
    try:
        array = from_torch(samples) if hasattr(samples, "detach") else np.asarray(samples)
    except (TypeError, ValueError) as error:
        raise RequestError(f"audio samples must be an array or a list of numbers: {str(error)[:200]}") from None
    check.that(array.dtype.kind in "iuf", "audio samples", "integers or floating-point numbers", array.dtype.name)
    wanted = "of shape [samples], [channels, samples] or [samples, channels]"
    check.that(array.ndim in (1, 2), "audio samples", wanted, list(array.shape))
    if not array.size:
        raise RequestError("the audio has no samples")
    array = np.atleast_2d(array)
    return array.T if array.shape[0] > array.shape[1] else array


def _scale(channels: npt.NDArray[Any]) -> tuple[int | None, tuple[str, ...]]:
    """For [channels, samples]: the bits of integers whose type does not say their width, and any warnings."""
    ends = np.array([[channels.min(), channels.max()]])
    if channels.dtype.kind == "f":
        peak = np.abs(as_floats(ends)).max()
        if peak > _LOUD:
            return None, (f"the audio's samples reach {peak:g}, but the model expects -1 to 1",)
        return None, ()
    # Python's own integers become int64, and 16-bit samples that were widened would be too faint to hear.
    for bits in (16, 32):
        fits = np.array_equal(ends, ends.astype(f"{channels.dtype.kind}{bits // 8}"))
        if fits and bits < 8 * channels.itemsize:
            return bits, (f"the audio's samples are integers of no stated width, and are read as {bits}-bit",)
    return None, ()
