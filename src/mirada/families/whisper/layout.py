"""A prompt has one window of sound, which is padded to its full length and takes no tokens."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe, MediaPlan, Samples, Unit
from mirada.families.base import Layout
from mirada.families.parts.audio.config import read_whisper_tower
from mirada.families.parts.audio.spectrum import MelSpectrum, feature_extractor
from mirada.families.whisper.config import read_context_rows, read_decoder


class WhisperLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"audio": ""}
    most_items: ClassVar[Mapping[str, int]] = {"audio": 1}
    cross_attends = True
    speech = "mirada.families.whisper.speech:WhisperSpeech"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        self.decoder = read_decoder(config, checkpoint.json("generation_config.json"))
        self.tower = read_whisper_tower(config)
        self.bands = config.count("num_mel_bins", 80)
        self.rows = read_context_rows(config)
        """Of the encoder's output: one for every two frames."""
        self._spectrum = MelSpectrum.read(feature_extractor(checkpoint), self.bands)
        self.sample_rate = self._spectrum.sample_rate
        self.window_samples = 2 * self.rows * self._spectrum.hop

    def override(self, options: None, given: Mapping[str, Any]) -> None:
        check.names("processor option", given, ())

    def plan_audio(self, probe: AudioProbe, options: None) -> MediaPlan:
        seconds = probe.samples / probe.rate
        if probe.samples > self.window_samples:
            most = self.window_samples / probe.rate
            raise RequestError(f"it lasts {seconds:g} s, but a prompt holds {most:g}; `transcribe` takes any length")
        return MediaPlan(type="audio", tokens=self.rows, units=1, sound=range(probe.samples), duration=seconds)

    def sound_units(self, samples: Samples, plan: MediaPlan) -> Iterable[Unit]:
        return [Unit(self._spectrum.features(samples, self.window_samples), self.rows, modality="audio")]
