"""Gemma's log-mel features: magnitudes of pre-emphasised frames that are not centred."""

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from mirada.checkpoint.config import Config
from mirada.core.media import Samples
from mirada.families.limits import MOST_CHANNELS, bounded
from mirada.media.mel import mel_filters

UNIT_SECONDS = 30
_ROUND_TO = 128  # samples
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


class Features:
    def __init__(self, extractor: Config) -> None:
        for key, value in _FIXED.items():
            extractor.require(extractor.get(key, value) == value, key, "null" if value is None else str(value))
        rate = extractor.count("sampling_rate", 16_000)

        def samples_in(key: str, default: float) -> int:
            extractor.require(1 <= extractor.number(key, default) <= 1000, key, "from 1 to 1000")
            return round(rate * extractor.number(key, default) / 1000)

        self._length, self.hop = samples_in("frame_length_ms", 32), samples_in("hop_length_ms", 10)
        self.bands, self.unit_samples = bounded(extractor, "feature_size", MOST_CHANNELS, 128), UNIT_SECONDS * rate
        self.unit_frames = self.unit_samples // self.hop
        self._fft_size = 1 << (self._length - 1).bit_length() + extractor.flag("fft_overdrive", True)
        low, high = extractor.number("min_frequency", 125), extractor.number("max_frequency", 7600)
        extractor.require(0 <= low < high, "min_frequency", "from 0 to below max_frequency")
        self._filters = mel_filters(self.bands, self._fft_size, rate, low, high, slaney=False)
        self._emphasis = max(extractor.number("preemphasis", 0.97), 0)
        self._floor = extractor.positive("mel_floor", 1e-5)
        # In float32 as in the reference, whose rounding shows in the bands that a pure tone leaves empty.
        self._window = 0.5 * (1 - np.cos(2 * np.pi * np.arange(self._length, dtype=np.float32) / self._length))

    def __call__(self, samples: Samples) -> npt.NDArray[np.float32]:
        """[frames, bands] for one unit's samples. Silence fills up those that are too few for a frame."""
        padded = -(-max(len(samples), self._length + 1) // _ROUND_TO) * _ROUND_TO
        windows = sliding_window_view(np.pad(samples, (0, padded - len(samples))), self._length + 1)[:: self.hop, :-1]
        frames = np.hstack([windows[:, :1] * (1 - self._emphasis), windows[:, 1:] - self._emphasis * windows[:, :-1]])
        magnitudes = np.abs(np.fft.rfft(frames * self._window, self._fft_size))
        mel = np.einsum("fb,bm->fm", magnitudes.astype(np.float64), self._filters)  # BLAS would wake its threads
        features: npt.NDArray[np.float32] = np.log(np.maximum(mel, self._floor)).astype(np.float32)
        return features
