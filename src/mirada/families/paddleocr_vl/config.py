"""Reads the config of PaddleOCR-VL, flat or nested."""

from mirada.checkpoint.config import Config
from mirada.families.parts.text.llama import read_llama
from mirada.families.parts.text.mrope import on_three_axes, sectioned, text_section
from mirada.families.parts.text.qwen import QWEN2_VL_SECTIONS
from mirada.families.parts.vision.navit_config import NavitConfig
from mirada.layers.config import DecoderConfig

_TEXT_DEFAULTS = {
    "vocab_size": 103424,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 18,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 384,
}


def read_decoder(config: Config) -> DecoderConfig:
    """Llama's, with Qwen2-VL's positions. One flag gives every matrix of a layer a bias."""
    text = text_section(config.over({"tie_word_embeddings": True})).over(_TEXT_DEFAULTS)
    bias = text.flag("use_bias", False)
    decoder = read_llama(text.replace({"attention_bias": bias, "mlp_bias": bias}))
    return on_three_axes(decoder, text, sectioned, QWEN2_VL_SECTIONS)


def read_vision(config: Config, processor: Config) -> NavitConfig:
    return NavitConfig.read(config.section("vision_config").over(_VISION_DEFAULTS), processor)
