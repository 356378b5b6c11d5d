"""The windows of Qwen3's audio encoder, whose convolutions see each second of a window apart."""

import math
from collections.abc import Iterator

import numpy as np

from mirada.checkpoint.config import Config
from mirada.core.media import Samples, Unit
from mirada.core.prompt import Floats
from mirada.families.parts.audio.spectrum import MelSpectrum

CHUNK_FRAMES = 100
STRIDE = 8
"""Of the three convolutions together."""
CHUNK_TOKENS = math.ceil(CHUNK_FRAMES / STRIDE)


class ChunkedWindows:
    """A `MelWindows` whose windows are made of whole chunks."""

    def __init__(self, audio: Config, extractor: Config, least_samples: int = 0, fills_short: bool = False) -> None:
        """Silence brings a clip up to `least_samples`. With `fills_short`, even a clip's only chunk is filled up."""
        self._least_samples = least_samples
        self._fills_short = fills_short
        self.spectrum = MelSpectrum.read(extractor, audio.count("num_mel_bins", 128))
        half = CHUNK_FRAMES // 2
        audio.require(audio.count("n_window", half) == half, "n_window", str(half))
        most_frames = audio.count("n_window_infer", 800)
        audio.require(most_frames >= CHUNK_FRAMES, "n_window_infer", f"at least {CHUNK_FRAMES}")
        self.window = most_frames // CHUNK_FRAMES * CHUNK_FRAMES

    def frames(self, samples: int) -> int:
        return self._padded_length(samples) // self.spectrum.hop

    def tokens(self, frames: int) -> int:
        chunks, rest = divmod(frames, CHUNK_FRAMES)
        return chunks * CHUNK_TOKENS + math.ceil(rest / STRIDE)

    def features(self, samples: Samples) -> Floats:
        return self.spectrum.features(samples, self._padded_length(len(samples)))

    def cut(self, features: Floats) -> Iterator[Unit]:
        """The last chunk is filled with zeros, unless it is the only one and `fills_short` is off."""
        for start in range(0, len(features), self.window):
            window = features[start : start + self.window].copy()
            missing = -len(window) % CHUNK_FRAMES if self._fills_short or len(features) > CHUNK_FRAMES else 0
            yield Unit(np.pad(window, ((0, missing), (0, 0))), self.tokens(len(window)), modality="audio")

    def _padded_length(self, samples: int) -> int:
        """Enough for a frame, whose ends are mirrored."""
        return max(samples, self._least_samples, self.spectrum.hop, self.spectrum.fft_size // 2 + 1)
