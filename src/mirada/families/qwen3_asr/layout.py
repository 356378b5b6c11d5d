"""Sound takes 13 tokens a second in a dense Qwen3. The makers' files keep the config under `thinker_config`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import AudioProbe, MediaPlan, Samples, Unit
from mirada.families.base import Layout
from mirada.families.parts.audio.qwen3_windows import CHUNK_FRAMES, ChunkedWindows
from mirada.families.parts.audio.spectrum import feature_extractor
from mirada.families.parts.audio.windows import plan_sound
from mirada.families.parts.limits import MOST_SAMPLE_RATE
from mirada.families.parts.omni.config import read_audio_tower, thinker_section
from mirada.families.parts.text.qwen import read_qwen3

AUDIO = "<|audio_pad|>"
AUDIO_START = "<|audio_start|>"
AUDIO_END = "<|audio_end|>"

_TEXT_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "max_position_embeddings": 65536,
    "tie_word_embeddings": True,
}
_AUDIO_DEFAULTS = {"d_model": 1024, "encoder_attention_heads": 16, "encoder_ffn_dim": 4096, "encoder_layers": 24}
LEAST_SAMPLES = 8000


class Qwen3AsrLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"audio": AUDIO}
    media_tokens = (AUDIO,)
    markers = (AUDIO_START, AUDIO_END)
    speech = "mirada.families.qwen3_asr.speech:Qwen3AsrSpeech"

    def __init__(self, checkpoint: Checkpoint) -> None:
        thinker = thinker_section(checkpoint.config, _TEXT_DEFAULTS)
        # The makers' config names three rotary axes, but every token has the same position on all of them.
        decoder = read_qwen3(thinker.section("text_config"))
        self.decoder = dataclasses.replace(decoder, tied=thinker.flag("tie_word_embeddings", decoder.tied))

        audio = thinker.section("audio_config").over(_AUDIO_DEFAULTS)
        # Unlike Whisper's keys, these have a bias.
        self.audio = dataclasses.replace(read_audio_tower(audio, self.decoder.width), unbiased=())
        self.audio_channels = audio.count("downsample_hidden_size", 480)

        extractor = feature_extractor(checkpoint)
        half = CHUNK_FRAMES // 2
        extractor.require(extractor.count("n_window", half) == half, "n_window", str(half))
        least = extractor.number("min_length", LEAST_SAMPLES)
        extractor.require(0 <= least <= MOST_SAMPLE_RATE, "min_length", f"from 0 to {MOST_SAMPLE_RATE}")
        self.windows = ChunkedWindows(audio, extractor, least_samples=int(least), fills_short=True)
        self.sample_rate = self.windows.spectrum.sample_rate

    def override(self, options: None, given: Mapping[str, Any]) -> None:
        check.names("processor option", given, ())

    def plan_audio(self, probe: AudioProbe, options: None) -> MediaPlan:
        return plan_sound(self.windows, range(probe.samples))

    def expand(self, plan: MediaPlan) -> str:
        return AUDIO * plan.tokens

    def sound_units(self, samples: Samples, plan: MediaPlan) -> Iterable[Unit]:
        return self.windows.cut(self.windows.features(samples))
