"""Gemma 3n's log-mel features: magnitudes of pre-emphasised frames that are not centred."""

import math

import numpy as np

from mirada.checkpoint.config import Config
from mirada.core.media import Samples
from mirada.core.prompt import Floats
from mirada.families.parts.audio.magnitudes import MelMagnitudes

UNIT_SECONDS = 30
_SAMPLES_MULTIPLE = 128
_DEFAULTS = {
    "frame_length_ms": 32,
    "fft_overdrive": True,
    "min_frequency": 125,
    "max_frequency": 7600,
    "preemphasis": 0.97,
}


class Features:
    def __init__(self, extractor: Config) -> None:
        self._mel = MelMagnitudes(extractor.over(_DEFAULTS))
        self.sample_rate = self._mel.sample_rate
        self.hop = self._mel.hop
        self.bands = self._mel.bands
        self.unit_samples = UNIT_SECONDS * self.sample_rate
        self.unit_frames = self.unit_samples // self.hop
        self._floor = extractor.positive("mel_floor", 1e-5)
        # This is in float32 as in the reference, whose rounding shows in the bands that a pure tone leaves empty.
        angles = 2 * np.pi * np.arange(self._mel.frame_length, dtype=np.float32) / self._mel.frame_length
        self._window = 0.5 * (1 - np.cos(angles))

    def __call__(self, samples: Samples) -> Floats:
        """[frames, bands] for one unit's samples. Silence fills up those that are too few for a frame."""
        length = math.ceil(max(len(samples), self._mel.span) / _SAMPLES_MULTIPLE) * _SAMPLES_MULTIPLE
        mel = self._mel(np.pad(samples, (0, length - len(samples))), self._window)
        features: Floats = np.log(np.maximum(mel, self._floor)).astype(np.float32)
        return features
