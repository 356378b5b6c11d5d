"""Reads the configs of Qwen2.5-Omni, with the parts that its successor shares."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mirada.checkpoint.config import Config
from mirada.families.whisper import config as whisper
from mirada.layers.config import TowerConfig

TEXT_DEFAULTS = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_window_layers": 28,
}
_AUDIO_DEFAULTS = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120, "encoder_layers": 32}


def thinker_section(config: Config, text_defaults: Mapping[str, Any]) -> Config:
    """The part that writes text: a section beside the talker's, or the whole file if it was saved alone."""
    thinker = config.section("thinker_config") if "thinker_config" in config else config
    text = thinker.section("text_config").over(text_defaults)
    return Config({**thinker.values, "text_config": text.values}, thinker.path)


def read_audio_tower(audio: Config, outputs: int, key_bias: bool) -> TowerConfig:
    """Its blocks are Whisper's."""
    tower = whisper.read_tower(audio.over(_AUDIO_DEFAULTS))
    audio.require(tower.width % 2 == 0 and tower.width > 2, "d_model", "even, and above 2")
    audio.require(audio.count("output_dim", 3584) == outputs, "output_dim", f"the text's hidden_size, {outputs}")
    return dataclasses.replace(tower, unbiased=()) if key_bias else tower
