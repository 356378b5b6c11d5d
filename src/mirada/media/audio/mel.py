"""Log-mel features of sound."""

import functools

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from mirada.core.media import Samples

Floats = npt.NDArray[np.float64]

_BLOCK_FRAMES = 256  # So many are computed at a time, which stay in the processor's cache.
_LEAST_POWER = 1e-10
_DECADES = 8  # So many powers of ten below the loudest value are told apart.
# Slaney's scale is linear up to its knee, and logarithmic from there.
_KNEE_HERTZ = 1000
_KNEE_MEL = 15
_LOG_STEP = np.log(6.4) / 27


@functools.lru_cache(maxsize=8)
def mel_filters(bands: int, fft_size: int, rate: int, low: float, high: float, slaney: bool) -> Floats:
    """[fft_size // 2 + 1, bands], read-only: triangles of equal area on Slaney's scale, or of height 1 on HTK's."""
    edges = _slaney_edges(low, high, bands + 2) if slaney else _htk_edges(low, high, bands + 2)
    hertz = np.linspace(0, rate // 2, fft_size // 2 + 1)[:, None]
    left = edges[:-2]
    peak = edges[1:-1]
    right = edges[2:]
    filters: Floats = np.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak)).clip(min=0)
    if slaney:
        filters *= 2 / (right - left)
    filters.flags.writeable = False
    return filters


def log_mel(
    samples: Samples, bands: int, fft_size: int = 400, hop: int = 160, rate: int = 16_000
) -> npt.NDArray[np.float32]:
    """From [samples] to [samples // hop, bands], in centred frames. The floor follows the loudest value of them all."""
    filters = mel_filters(bands, fft_size, rate, 0, rate / 2, slaney=True).T
    # A band covers few bins, so it is summed directly: BLAS would wake threads, and round by the block's size.
    used = filters > 0
    used[:, 0] |= ~used.any(axis=1)  # A band without any bin gets one of weight 0, since reduceat needs one.
    band, bins = np.nonzero(used)
    weights = filters[used].astype(np.float32)
    starts = np.searchsorted(band, np.arange(bands))
    window = np.hanning(fft_size + 1)[:-1]
    features = np.empty((len(samples) // hop, bands), np.float32)
    for first in range(0, len(features), _BLOCK_FRAMES):
        block = features[first : first + _BLOCK_FRAMES]
        stretch = _mirrored(samples, first * hop - fft_size // 2, (len(block) - 1) * hop + fft_size + 1)
        spectrum = np.fft.rfft(sliding_window_view(stretch, fft_size)[::hop][: len(block)] * window)
        power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
        np.add.reduceat(power[:, bins] * weights, starts, axis=1, out=block)
        np.log10(np.maximum(block, _LEAST_POWER, out=block), out=block)
    np.maximum(features, features.max(initial=-np.inf) - _DECADES, out=features)
    features += 4
    features /= 4
    return features


def _mirrored(samples: Samples, start: int, length: int) -> Samples:
    """A slice that may reach past either end."""
    before = max(0, -start)
    after = max(0, start + length - len(samples))
    inside = samples[max(0, start) : start + length]
    return np.pad(inside, (before, after), "reflect") if before or after else inside


def _htk_edges(low: float, high: float, count: int) -> Floats:
    edges: Floats = np.geomspace(700 + low, 700 + high, count) - 700
    return edges


def _slaney_edges(low: float, high: float, count: int) -> Floats:
    def mel(hertz: float) -> float:
        share = hertz / _KNEE_HERTZ
        return _KNEE_MEL * share if share < 1 else float(_KNEE_MEL + np.log(share) / _LOG_STEP)

    mels = np.linspace(mel(low), mel(high), count)
    return _KNEE_HERTZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp(_LOG_STEP * (mels - _KNEE_MEL)))
