"""From samples to the windows of log-mel frames that the audio tower encodes, each on its own."""

import math
from collections.abc import Iterator

import numpy as np

from mirada.checkpoint.config import Config
from mirada.core.media import Samples, Unit
from mirada.core.prompt import Floats
from mirada.families.limits import MOST_WINDOW, bounded
from mirada.families.whisper.config import read_spectrum
from mirada.media.mel import log_mel


class Windows:
    """Qwen2.5-Omni's: four frames to a token, and silence after the last sample."""

    def __init__(self, audio: Config, extractor: Config) -> None:
        self.bands = audio.count("num_mel_bins", 128)
        self.rate, self.fft_size, self.hop = read_spectrum(extractor, self.bands)
        self.window = self.read_window(audio)
        """In frames."""

    def read_window(self, audio: Config) -> int:
        half = bounded(audio, "n_window", MOST_WINDOW, 100)
        audio.require(half % 2 == 0, "n_window", "even, so that no token spans two windows")
        return 2 * half

    def frames(self, samples: int) -> int:
        """Enough for a token."""
        return max(math.ceil(samples / self.hop), 3)

    def tokens(self, frames: int) -> int:
        return (frames + 1) // 4

    def count(self, tokens: int) -> int:
        return math.ceil(tokens / self.tokens(self.window))

    def features(self, samples: Samples) -> Floats:
        """[frames, bands]. Their floor follows the loudest frame, which may be one that is centred past the end."""
        frames = self.frames(len(samples))
        padded = np.pad(samples, (0, frames * self.hop + 2 * self.fft_size - len(samples)))
        return log_mel(padded, self.bands, self.fft_size, self.hop, self.rate)[:frames]

    def cut(self, features: Floats) -> Iterator[Unit]:
        """A last window that is too short for a token is left out, as the tower would make nothing of it."""
        for start in range(0, len(features), self.window):
            window = features[start : start + self.window]
            if tokens := self.tokens(len(window)):
                yield Unit(window.copy(), tokens)
