"""A prompt has one window of sound, which is padded to its full length and takes no tokens."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe, MediaPlan, Samples, Unit
from mirada.families.base import Layout
from mirada.families.whisper import config as whisper
from mirada.media.mel import log_mel


class WhisperLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"audio": ""}
    most_items: ClassVar[Mapping[str, int]] = {"audio": 1}
    cross_attends = True
    divisible = False
    speech = "mirada.families.whisper.speech:WhisperSpeech"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        self.decoder, self.tower = whisper.read_decoder(config), whisper.read_tower(config)
        self.bands, self.rows = config.count("num_mel_bins", 80), config.count("max_source_positions", 1500)
        features = checkpoint.processor("feature_extractor", "preprocessor_config.json")
        self.sample_rate, self._fft_size, self._hop = whisper.read_spectrum(features, self.bands)
        self.window_samples = 2 * self.rows * self._hop

    def override(self, options: None, given: Mapping[str, Any]) -> None:
        check.names("processor option", given, ())

    def plan_audio(self, probe: AudioProbe, options: None) -> MediaPlan:
        seconds = probe.samples / probe.rate
        if probe.samples > self.window_samples:
            most = self.window_samples / probe.rate
            raise RequestError(f"it lasts {seconds:g} s, but a prompt holds {most:g}; `transcribe` takes any length")
        return MediaPlan(type="audio", tokens=self.rows, units=1, sound=range(probe.samples), duration=seconds)

    def sound_units(self, samples: Samples, plan: MediaPlan) -> Iterable[Unit]:
        padded = np.pad(samples, (0, self.window_samples - len(samples)))
        return [Unit(log_mel(padded, self.bands, self._fft_size, self._hop, self.sample_rate), self.rows)]
