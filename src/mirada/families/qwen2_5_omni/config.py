"""Reads the configs of Qwen2.5-Omni, with the parts that its successor shares."""

from collections.abc import Mapping
from typing import Any

from mirada.checkpoint.config import Config
from mirada.layers.config import ACTIVATIONS, MlpConfig, TowerConfig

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


def thinker_section(config: Config, text_defaults: Mapping[str, Any]) -> Config:
    """The part that writes text: a section beside the talker's, or the whole file if it was saved alone."""
    thinker = config.section("thinker_config") if "thinker_config" in config else config
    text = thinker.section("text_config").over(text_defaults)
    return Config({**thinker.values, "text_config": text.values}, thinker.path)


def read_audio_tower(audio: Config, outputs: int, key_bias: bool) -> TowerConfig:
    width, heads = audio.count("d_model", 1280), audio.count("encoder_attention_heads", 20)
    audio.require(width % 2 == 0 and width > 2, "d_model", "even, and above 2")
    audio.require(width % heads == 0, "encoder_attention_heads", f"a divisor of d_model, {width}")
    audio.require(audio.count("output_dim", 3584) == outputs, "output_dim", f"the text's hidden_size, {outputs}")
    activation = audio.choice("activation_function", ACTIVATIONS, "gelu")
    hidden = audio.count("encoder_ffn_dim", 5120)
    return TowerConfig(
        layers=audio.count("encoder_layers", 32),
        width=width,
        heads=heads,
        mlp=MlpConfig(hidden=hidden, activation=activation, bias=True, up="fc1", down="fc2", gate=None),
        mlp_prefix=None,
        eps=1e-5,
        norms=("self_attn_layer_norm", "final_layer_norm"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        unbiased=() if key_bias else ("self_attn.k_proj",),
        output="self_attn.out_proj",
    )
