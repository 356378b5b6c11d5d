"""The log-mel features of Whisper's feature extractor, which other families use too."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.media import Samples
from mirada.core.prompt import Floats
from mirada.families.parts.limits import MOST_SAMPLE_RATE, MOST_WINDOW, bounded
from mirada.media.audio.mel import log_mel


def feature_extractor(checkpoint: Checkpoint) -> Config:
    return checkpoint.processor("feature_extractor", "preprocessor_config.json")


@dataclass(frozen=True)
class MelSpectrum:
    bands: int
    sample_rate: int
    fft_size: int
    """The samples in a frame."""
    hop: int
    """The samples from one frame to the next."""

    @classmethod
    def read(cls, extractor: Config, bands: int) -> Self:
        """`bands` are those that the model takes."""
        alike = extractor.count("feature_size", bands) == bands
        extractor.require(alike, "feature_size", f"the model's num_mel_bins, {bands}")
        for key in ("dither", "padding_value"):
            extractor.require(not extractor.number(key, 0), key, "0")
        extractor.require(extractor.get("padding_side", "right") == "right", "padding_side", "right")
        return cls(
            bands=bands,
            sample_rate=bounded(extractor, "sampling_rate", MOST_SAMPLE_RATE, 16_000),
            fft_size=bounded(extractor, "n_fft", MOST_WINDOW, 400),
            hop=bounded(extractor, "hop_length", MOST_WINDOW, 160),
        )

    def features(self, samples: Samples, length: int) -> Floats:
        """[length // hop, bands], of the samples followed by silence up to that length."""
        padded = np.pad(samples, (0, length - len(samples)))
        return log_mel(padded, self.bands, self.fft_size, self.hop, self.sample_rate)
