"""What the encoder gets of a recording: log-mel frames, or in the 12B the samples themselves."""

import math
from abc import ABC, abstractmethod

import numpy as np

from mirada.checkpoint.config import Config
from mirada.core.media import Samples
from mirada.core.prompt import Floats
from mirada.families.parts.audio.magnitudes import MelMagnitudes

_UNIT_SAMPLES = 30 * 16_000
_FRAMES_PER_TOKEN = 4
_DEFAULTS = {
    "frame_length_ms": 20,
    "fft_overdrive": False,
    "min_frequency": 0,
    "max_frequency": 8000,
    "preemphasis": 0,
}


class SoundCutter(ABC):
    unit_samples: int
    """A recording is cut into units of so many samples, and a shorter one at its end."""

    @abstractmethod
    def tokens(self, samples: int) -> int:
        """Of a unit with that many samples."""

    @abstractmethod
    def features(self, samples: Samples) -> Floats:
        """[frames, features] of one unit."""

    @abstractmethod
    def clips(self, unit_tokens: list[int]) -> list[int]:
        """From the tokens of each unit, those between each pair of markers."""

    def unit_tokens(self, samples: int) -> list[int]:
        """Of each unit of a recording with that many samples."""
        starts = range(0, samples, self.unit_samples)
        return [self.tokens(min(self.unit_samples, samples - start)) for start in starts]


class MelCutter(SoundCutter):
    unit_samples = _UNIT_SAMPLES

    def __init__(self, extractor: Config) -> None:
        self._mel = MelMagnitudes(extractor.over(_DEFAULTS))
        self.bands = self._mel.bands
        self._floor = extractor.positive("mel_floor", 1e-3)
        self._lead = self._mel.frame_length // 2  # This much silence centres the first frame on the first sample.
        self._window = np.hanning(self._mel.frame_length + 1)[:-1].astype(np.float32)

    def tokens(self, samples: int) -> int:
        frames = (self._lead + samples + self._missing(samples) - self._mel.span) // self._mel.hop + 1
        return math.ceil(frames / _FRAMES_PER_TOKEN)

    def features(self, samples: Samples) -> Floats:
        mel = self._mel(np.pad(samples, (self._lead, self._missing(len(samples)))), self._window)
        features: Floats = np.log(mel + self._floor).astype(np.float32)
        return features

    def clips(self, unit_tokens: list[int]) -> list[int]:
        """The tower knows no clip over 30 s, so a longer recording is shown as several."""
        return unit_tokens

    def _missing(self, samples: int) -> int:
        """The silence that fills up samples which are too few for one frame."""
        return max(self._mel.span - self._lead - samples, 0)


class SampleCutter(SoundCutter):
    def __init__(self, token_samples: int) -> None:
        self._token_samples = token_samples
        self.unit_samples = _UNIT_SAMPLES // token_samples * token_samples

    def tokens(self, samples: int) -> int:
        return math.ceil(samples / self._token_samples)

    def features(self, samples: Samples) -> Floats:
        return np.pad(samples, (0, -len(samples) % self._token_samples)).reshape(-1, self._token_samples)

    def clips(self, unit_tokens: list[int]) -> list[int]:
        """Each token is encoded on its own, so the recording stays one clip, as in the reference."""
        return [sum(unit_tokens)]
