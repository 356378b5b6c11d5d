"""From samples to the windows of log-mel frames that the audio tower encodes, each on its own."""

import math
from collections.abc import Iterator

from mirada.checkpoint.config import Config
from mirada.core.media import Samples, Unit
from mirada.core.prompt import Floats
from mirada.families.parts.audio.spectrum import MelSpectrum
from mirada.families.parts.limits import MOST_WINDOW, bounded


class PooledWindows:
    """A `MelWindows` with four frames to a token, and silence after the last sample."""

    def __init__(self, audio: Config, extractor: Config) -> None:
        self.spectrum = MelSpectrum.read(extractor, audio.count("num_mel_bins", 128))
        half = bounded(audio, "n_window", MOST_WINDOW, 100)
        audio.require(half % 2 == 0, "n_window", "even, so that no token spans two windows")
        self.window = 2 * half

    def frames(self, samples: int) -> int:
        return max(math.ceil(samples / self.spectrum.hop), 3)

    def tokens(self, frames: int) -> int:
        return (frames + 1) // 4

    def features(self, samples: Samples) -> Floats:
        """Their floor follows the loudest frame, which may be one that is centred past the end."""
        frames = self.frames(len(samples))
        length = frames * self.spectrum.hop + 2 * self.spectrum.fft_size
        return self.spectrum.features(samples, length)[:frames]

    def cut(self, features: Floats) -> Iterator[Unit]:
        """A last window that is too short for a token is left out, as the tower would make nothing of it."""
        for start in range(0, len(features), self.window):
            window = features[start : start + self.window]
            tokens = self.tokens(len(window))
            if tokens:
                yield Unit(window.copy(), tokens, modality="audio")
