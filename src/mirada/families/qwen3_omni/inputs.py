"""Qwen3-Omni's windows of log-mel frames. Its convolutions see each second of a window apart."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from mirada.checkpoint.config import Config
from mirada.core.media import Samples, Unit
from mirada.core.prompt import Floats
from mirada.families.qwen2_5_omni.inputs import Windows
from mirada.media.mel import log_mel

PIECE = 100  # frames, which make 13 tokens
STRIDE = 8


class PiecedWindows(Windows):
    def read_window(self, audio: Config) -> int:
        audio.require(2 * audio.count("n_window", PIECE // 2) == PIECE, "n_window", str(PIECE // 2))
        audio.require(audio.count("n_window_infer", 800) >= PIECE, "n_window_infer", f"at least {PIECE}")
        return audio.count("n_window_infer", 800) // PIECE * PIECE

    def frames(self, samples: int) -> int:
        return self._padded(samples) // self.hop

    def tokens(self, frames: int) -> int:
        return frames // PIECE * math.ceil(PIECE / STRIDE) + math.ceil(frames % PIECE / STRIDE)

    def features(self, samples: Samples) -> Floats:
        padded = np.pad(samples, (0, self._padded(len(samples)) - len(samples)))
        return log_mel(padded, self.bands, self.fft_size, self.hop, self.rate)

    def cut(self, features: Floats) -> Iterator[Unit]:
        """The last piece is filled with zeros, unless it is the only one."""
        for unit in super().cut(features):
            missing = -len(unit.data) % PIECE if len(features) > PIECE else 0
            yield dataclasses.replace(unit, data=np.pad(unit.data, ((0, missing), (0, 0))))

    def _padded(self, samples: int) -> int:
        """Enough for a frame, whose ends are mirrored."""
        return max(samples, self.hop, self.fft_size // 2 + 1)
