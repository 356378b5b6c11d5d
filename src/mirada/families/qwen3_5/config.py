"""Reads the config of Qwen3.5's decoder, dense or with experts. Qwen3.6 and 3.8 have the same."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.parts.limits import MOST_CHANNELS, bounded
from mirada.families.parts.text.llama import read_llama_with_partial_rotary
from mirada.layers.config import DecoderConfig, DeltaNetConfig, ExpertsConfig
from mirada.layers.drafts.mtp_config import MtpConfig

MTP = MtpConfig(
    prefixes=("mtp",),
    embedding_norm="pre_fc_norm_embedding",
    state_norm="pre_fc_norm_hidden",
    projection="fc",
    layer="layers.0",
    final_norm="norm",
)
SECTIONS = [11, 11, 10]
_MOST_TAPS = 16

_DENSE_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.25,
}
_MOE_DEFAULTS = _DENSE_DEFAULTS | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
_SILU = dict.fromkeys(("silu", "swish"))


def read_decoder(text: Config, experts: bool) -> DecoderConfig:
    """Its positions have one axis. Most layers are Gated DeltaNet, and the others gated attention."""
    text = text.over(_MOE_DEFAULTS if experts else _DENSE_DEFAULTS)
    text.require(text.flag("attn_output_gate", True), "attn_output_gate", "true")
    decoder = read_llama_with_partial_rotary(text.replace({"mlp_bias": False}))
    decoder = dataclasses.replace(decoder, norm_offset=1.0).with_attention(qk_norm=True, output_gate=True)
    if experts:
        decoder = decoder.with_layers(feed_forward=_read_experts(text))
    return decoder.with_layers(_recurrent_layers(text, len(decoder.layers)), mixers=(_read_delta_net(text),))


def _read_delta_net(text: Config) -> DeltaNetConfig:
    # These name what follows the convolution, and the gate of the output's norm.
    text.choice("hidden_act", _SILU, "silu")
    text.choice("output_gate_type", _SILU, "silu")
    key_heads = text.count("linear_num_key_heads", 16)
    value_heads = text.count("linear_num_value_heads", 32)
    text.require(value_heads % key_heads == 0, "linear_num_key_heads", f"a divisor of the {value_heads} value heads")
    return DeltaNetConfig(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=bounded(text, "linear_key_head_dim", MOST_CHANNELS, 128),
        value_dim=bounded(text, "linear_value_head_dim", MOST_CHANNELS, 128),
        taps=bounded(text, "linear_conv_kernel_dim", _MOST_TAPS, 4),
    )


def _read_experts(text: Config) -> ExpertsConfig:
    count = text.count("num_experts", 256)
    per_token = text.count("num_experts_per_tok", 8)
    text.require(per_token <= count, "num_experts_per_tok", f"at most the {count} experts")
    return ExpertsConfig(
        count=count,
        per_token=per_token,
        hidden=text.count("moe_intermediate_size", 512),
        activation="silu",
        renormalise=True,
        shared_hidden=text.count("shared_expert_intermediate_size", 512),
        shared_name="shared_expert",
        shared_gate="shared_expert_gate",
    )


def _recurrent_layers(text: Config, layers: int) -> set[int]:
    if "layer_types" not in text:
        interval = bounded(text, "full_attention_interval", layers, 4)
        return {index for index in range(layers) if (index + 1) % interval}
    kinds = text.get("layer_types")
    known = ["linear_attention", "full_attention"]
    valid = isinstance(kinds, list) and len(kinds) == layers and all(kind in known for kind in kinds)
    wanted = f"{' or '.join(known)} for each layer, and the second at least once"
    text.require(valid and "full_attention" in kinds, "layer_types", wanted)
    return {index for index, kind in enumerate(kinds) if kind == "linear_attention"}
