"""Makes one channel of several. That is their mean, except where the mean would lose what one of them holds."""

from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from mirada.core.errors import RequestError
from mirada.core.media import Samples

_MAX_VALUE = 2**31  # The square of a spectrum must stay finite in float32.
_DEAD = 1e-3  # A channel is dead below this share of the loudest one's power.
# So much of the channels' power is left in their sum. Unrelated channels leave all of it.
_CANCELLED = 0.1
_WEAKENED = 0.8
_WORTH_RESTORING = 0.02  # A smaller share of a block's power may be lost.
_HOP = 2048  # These are the samples from one frame of the spectrum to the next.
_BINS_PER_BAND = 32
_WINDOW = np.sin(np.pi * (np.arange(2 * _HOP) + 0.5) / (2 * _HOP)).astype(np.float32)

Channels = npt.NDArray[np.float32]
"""[channels, samples]"""


def as_floats(values: npt.NDArray[Any], bits: int | None = None) -> npt.NDArray[np.float32]:
    """Integers are scaled from the range of `bits`, which is by default their type's."""
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, order="C")
    if values.dtype.kind != "f":
        floats /= 2.0 ** ((bits or 8 * values.itemsize) - 1)
        if values.dtype.kind == "u":
            floats -= 1
    elif not np.abs(floats).max(initial=0) <= _MAX_VALUE:
        raise RequestError("the audio has samples that are not finite, or are far beyond the scale of -1 to 1")
    return floats


class Downmix:
    """Takes the blocks of one recording, in order."""

    def __init__(self) -> None:
        self._loudest: npt.NDArray[np.float64] | float = 0.0
        """Each channel's power in its loudest block so far."""

    def mix(self, channels: Channels) -> Samples:
        total: Samples = channels.sum(axis=0)
        if len(channels) == 1 or not len(total):
            return total
        powers = np.array([channel.var() for channel in channels], np.float64)
        self._loudest = np.maximum(self._loudest, powers)
        live = int(np.count_nonzero(self._loudest >= _DEAD * self._loudest.max()))
        # Dead channels only thin out the others, which matters once they are the most.
        count = live if 2 * live < len(channels) else len(channels)
        mean = total / np.float32(count)
        channels_differ = powers.sum() - total.var() / len(channels) > _WORTH_RESTORING * powers.sum()
        if channels_differ:
            mean += _lost(channels, count, powers.sum())
        return mean


def _lost(channels: Channels, count: int, power: float) -> Samples | float:
    """What the mean lacks of one channel, at the times and frequencies where channels in opposite phase cancel."""
    length = channels.shape[1]
    padded = np.pad(channels, ((0, 0), (_HOP, _HOP + -length % _HOP)))
    spectra = np.fft.rfft(sliding_window_view(padded, 2 * _HOP, axis=1)[:, ::_HOP] * _WINDOW)
    total = spectra.sum(axis=0)
    apart = _band_powers(spectra)
    together = _band_powers(total)
    shares = apart[:, together < _CANCELLED * apart.sum(axis=0)].sum(axis=1)
    if shares.sum() <= _WORTH_RESTORING * power * length * _HOP:
        return 0.0
    # The first that is loud enough is taken, since a choice between equals would flip the sign from block to block.
    missing = spectra[np.argmax(shares >= shares.max() / 2)] - total / count
    weakened = together < _WEAKENED * apart.sum(axis=0)
    frames = np.fft.irfft(missing * weakened.repeat(_BINS_PER_BAND, axis=1)[:, : _HOP + 1]) * _WINDOW
    return (frames[:-1, _HOP:] + frames[1:, :_HOP]).ravel()[:length].astype(np.float32)


def _band_powers(spectra: npt.NDArray[np.complexfloating[Any, Any]]) -> npt.NDArray[np.float32]:
    """From [..., frames, bins] to [..., frames, bands]."""
    powers: npt.NDArray[np.float32] = np.add.reduceat(
        abs(spectra) ** 2, np.arange(0, _HOP + 1, _BINS_PER_BAND), axis=-1
    )
    return powers
