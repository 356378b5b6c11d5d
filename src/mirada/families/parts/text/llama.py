"""Reads a Llama config. Most other decoders are read as changes to this."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.parts.limits import MOST_CHANNELS, MOST_LAYERS, bounded
from mirada.families.parts.text.rope import read_rotary, rope_section
from mirada.layers.config import ACTIVATIONS, AttentionConfig, DecoderConfig, LayerConfig, MlpConfig

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}


def read_llama(config: Config) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    width = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = _read_head_dim(config, width, heads)
    config.require(heads % kv_heads == 0, "num_key_value_heads", f"a divisor of the {heads} attention heads")
    config.require(head_dim % 2 == 0, "head_dim", "even")
    for section in (config, rope_section(config)):
        section.require(section.get("partial_rotary_factor", 1) == 1, "partial_rotary_factor", "1 in this family")
    rotary, context = read_rotary(config, head_dim)
    bias = config.flag("attention_bias")
    attention = AttentionConfig(
        heads=heads, kv_heads=kv_heads, head_dim=head_dim, rotary=rotary, qkv_bias=bias, output_bias=bias
    )
    mlp = MlpConfig(
        hidden=config.count("intermediate_size"),
        activation=config.choice("hidden_act", ACTIVATIONS),
        bias=config.flag("mlp_bias"),
    )
    layer = LayerConfig(mixers=(attention,), feed_forward=mlp)
    return DecoderConfig(
        vocabulary=config.count("vocab_size"),
        context=context,
        width=width,
        layers=(layer,) * bounded(config, "num_hidden_layers", MOST_LAYERS),
        eps=config.positive("rms_norm_eps"),
        tied=config.flag("tie_word_embeddings"),
    )


def read_llama_with_partial_rotary(config: Config) -> DecoderConfig:
    """Only the first channels of each head turn. `config` must have a default for `partial_rotary_factor`."""
    decoder = read_llama(config.replace(dict.fromkeys(("rope_scaling", "rope_parameters", "partial_rotary_factor"))))
    key = "partial_rotary_factor"
    share = rope_section(config).positive(key, config.positive(key))
    turned = int(decoder.attention.head_dim * min(share, 1))
    config.require(share <= 1 and turned > 0 and turned % 2 == 0, key, "at most 1, and turn whole pairs of channels")
    rotary, context = read_rotary(config, turned)
    return dataclasses.replace(decoder, context=context).with_attention(rotary=rotary)


def _read_head_dim(config: Config, width: int, heads: int) -> int:
    if "head_dim" in config:
        return bounded(config, "head_dim", MOST_CHANNELS)
    wanted = f"from 1 to {MOST_CHANNELS} times num_attention_heads, {heads}"
    config.require(0 < width // heads <= MOST_CHANNELS, "hidden_size", wanted)
    return width // heads
