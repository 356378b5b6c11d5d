"""Qwen3 drops Qwen2's biases and normalises each head of the queries and keys. Its MoE variant has experts."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.qwen2 import config as qwen2
from mirada.layers.config import DecoderConfig, ExpertsConfig

MOE_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}


def read_decoder(config: Config) -> DecoderConfig:
    return _read(config.over({"head_dim": 128}))


def read_moe_decoder(config: Config) -> DecoderConfig:
    config = config.over(MOE_DEFAULTS)
    decoder = _read(config)
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    config.require(config.count("num_experts_per_tok") <= count, "num_experts_per_tok", f"at most the {count} experts")
    step, dense = config.count("decoder_sparse_step", 1), config.integers("mlp_only_layers", [])
    experts = ExpertsConfig(
        layers=frozenset(range(step - 1, decoder.layers, step)).difference(dense),
        count=count,
        per_token=config.count("num_experts_per_tok"),
        hidden=config.count("moe_intermediate_size"),
        activation=decoder.mlp.activation,
        renormalise=config.flag("norm_topk_prob"),
    )
    # Here a window is on every layer, whatever max_window_layers and layer_types say.
    return dataclasses.replace(decoder, experts=experts, windowed_layers=frozenset(range(decoder.layers)))


def _read(config: Config) -> DecoderConfig:
    bias = config.flag("attention_bias", False)
    return dataclasses.replace(qwen2.read_decoder(config), qkv_bias=bias, output_bias=bias, qk_norm=True)
