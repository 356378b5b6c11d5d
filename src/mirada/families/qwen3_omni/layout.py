"""Qwen3-VL-MoE as a thinker. Time is a position again, not text, and frames and sound merge token by token."""

from collections.abc import Mapping
from typing import Any, ClassVar

from mirada.checkpoint.config import Config
from mirada.families.qwen2_5_omni.config import TEXT_DEFAULTS
from mirada.families.qwen2_5_omni.layout import OmniLayout
from mirada.families.qwen2_vl.layout import END, IMAGE, START, VIDEO
from mirada.families.qwen3.config import read_moe_decoder
from mirada.families.qwen3_omni.inputs import PiecedWindows
from mirada.families.qwen3_vl.layout import DeepStackLayout
from mirada.layers.config import DecoderConfig


class Qwen3OmniLayout(OmniLayout, DeepStackLayout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO, "audio": "<|audio_pad|>"}
    media_tokens = tuple(placeholders.values())
    sound_markers = ("<|audio_start|>", "<|audio_end|>")
    markers = (START, END, *sound_markers)

    windows_class = PiecedWindows
    text_defaults: ClassVar[Mapping[str, Any]] = TEXT_DEFAULTS | {"hidden_size": 2048, "norm_topk_prob": True}
    key_bias = True
    fractional = True
    markers_together = False

    @property
    def channels(self) -> int:
        """Of the audio tower's convolutions."""
        return self.thinker.section("audio_config").count("downsample_hidden_size", 480)

    def read_text(self, text: Config) -> DecoderConfig:
        text.require("sliding_window" not in text, "sliding_window", "null")
        return read_moe_decoder(text)
