"""The mel spectrum of Gemma's feature extractors: magnitudes, not powers, of frames that may be pre-emphasised."""

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from mirada.checkpoint.config import Config
from mirada.core.media import Samples
from mirada.families.parts.limits import MOST_CHANNELS, bounded
from mirada.media.audio.mel import mel_filters

_FIXED = {
    "dither": 0.0,
    "input_scale_factor": 1.0,
    "padding_value": 0.0,
    "padding_side": "right",
    "preemphasis_htk_flavor": True,
    "per_bin_mean": None,
    "per_bin_stddev": None,
    "sampling_rate": 16_000,
}


class MelMagnitudes:
    def __init__(self, extractor: Config) -> None:
        """`extractor` holds the family's defaults too."""
        for key, value in _FIXED.items():
            extractor.require(extractor.get(key, value) == value, key, "null" if value is None else str(value))
        self.sample_rate = extractor.count("sampling_rate", 16_000)
        self.frame_length = self._read_samples(extractor, "frame_length_ms")
        self.span = self.frame_length + 1
        """The samples that a frame needs. The reference takes one more than it uses."""
        self.hop = self._read_samples(extractor, "hop_length_ms", 10)
        self.bands = bounded(extractor, "feature_size", MOST_CHANNELS, 128)
        self._fft_size = 2 ** (self.frame_length - 1).bit_length()
        if extractor.flag("fft_overdrive"):
            self._fft_size *= 2
        low = extractor.number("min_frequency")
        high = extractor.number("max_frequency")
        extractor.require(0 <= low < high, "min_frequency", "from 0 to below max_frequency")
        extractor.require(high >= low + 1, "max_frequency", "at least 1 above min_frequency")
        self._filters = mel_filters(self.bands, self._fft_size, self.sample_rate, low, high, slaney=False)
        self._emphasis = max(extractor.number("preemphasis"), 0)

    def __call__(self, samples: Samples, window: npt.NDArray[np.floating]) -> npt.NDArray[np.float64]:
        """[at least `span`], [frame length] -> [frames, bands]. The first frame starts at the first sample."""
        frames = sliding_window_view(samples, self.span)[:: self.hop, :-1]
        first = frames[:, :1] * (1 - self._emphasis)
        emphasised = np.hstack([first, frames[:, 1:] - self._emphasis * frames[:, :-1]])
        magnitudes = np.abs(np.fft.rfft(emphasised * window, self._fft_size)).astype(np.float64)
        mel: npt.NDArray[np.float64] = np.einsum("fb,bm->fm", magnitudes, self._filters)  # BLAS would wake its threads.
        return mel

    def _read_samples(self, extractor: Config, key: str, default: float | None = None) -> int:
        milliseconds = extractor.number(key, default)
        extractor.require(1 <= milliseconds <= 1000, key, "from 1 to 1000")
        return round(self.sample_rate * milliseconds / 1000)
