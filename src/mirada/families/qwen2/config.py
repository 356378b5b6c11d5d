"""Qwen2 is Llama with a bias on queries, keys and values."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.llama import config as llama
from mirada.layers.config import DecoderConfig

DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "max_window_layers": 28}


def read_decoder(config: Config) -> DecoderConfig:
    config = config.over(DEFAULTS)
    decoder = llama.read_decoder(config)
    kinds = config.get("layer_types")
    full = kinds is None or kinds == ["full_attention"] * decoder.layers
    config.require(full, "layer_types", "full_attention for each layer, as sliding windows are not supported")
    windowed = config.flag("use_sliding_window", False) and kinds is None
    windowed = windowed and min(config.integers("max_window_layers"), default=0) < decoder.layers
    config.require(not windowed, "use_sliding_window", "false, as sliding windows are not supported")
    return dataclasses.replace(decoder, qkv_bias=True, output_bias=False)
