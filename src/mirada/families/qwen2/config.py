"""Qwen2 is Llama with a bias on queries, keys and values."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.llama import config as llama
from mirada.layers.config import DecoderConfig

DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "max_window_layers": 28}


def read_decoder(config: Config) -> DecoderConfig:
    config = config.over(DEFAULTS)
    decoder = llama.read_decoder(config)
    window = config.count("sliding_window", 4096) if config.flag("use_sliding_window", False) else 0
    windowed = _windowed_layers(config, decoder.layers, window)
    return dataclasses.replace(decoder, qkv_bias=True, output_bias=False, window=window, windowed_layers=windowed)


def _windowed_layers(config: Config, layers: int, window: int) -> frozenset[int]:
    kinds = config.get("layer_types")
    if kinds is None:
        return frozenset(range(min(config.integers("max_window_layers"), default=0), layers) if window else ())
    known = ["full_attention", "sliding_attention"][: 1 + bool(window)]
    valid = isinstance(kinds, list) and len(kinds) == layers and all(kind in known for kind in kinds)
    config.require(valid, "layer_types", f"{' or '.join(known)} for each layer")
    return frozenset(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
