"""Reads the configs of GLM-4V and GLM-4V-MoE, flat or nested."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.parts.glm.config import read_dense_glm, read_glm, read_glm_tower
from mirada.layers.config import ACTIVATIONS, DecoderConfig, ExpertsConfig, MlpConfig, VisionConfig

_DENSE_DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 13696,
    "num_hidden_layers": 40,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "partial_rotary_factor": 1.0,
}
_MOE_DEFAULTS = _DENSE_DEFAULTS | {
    "vocab_size": 151424,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 65536,
    "partial_rotary_factor": 0.5,
}
VISION_DEFAULTS = {
    "hidden_size": 1536,
    "num_heads": 12,
    "out_hidden_size": 4096,
    "intermediate_size": 13696,
    "image_size": 336,
    "hidden_act": "silu",
}


def read_dense_decoder(text: Config) -> DecoderConfig:
    # GLM-4.6V's config can wrap any decoder, and only this one is read.
    text.choice("model_type", dict.fromkeys(("glm4v", "glm4v_text")), "glm4v")
    return read_dense_glm(text.over(_DENSE_DEFAULTS)).with_attention(qkv_bias=True)


def read_moe_decoder(text: Config) -> DecoderConfig:
    decoder = read_glm(text.over(_MOE_DEFAULTS))
    count = text.count("n_routed_experts", text.count("num_local_experts", 128))
    per_token = text.count("num_experts_per_tok", 8)
    hidden = text.count("moe_intermediate_size", 1408)
    text.require(per_token <= count, "num_experts_per_tok", f"at most the {count} experts")
    groups = text.count("n_group", 1)
    text.require(text.count("topk_group", 1) == groups, "n_group", "topk_group, as routing by groups is not supported")
    dense = text.number("first_k_dense_replace", 1)
    sparse_layers = [layer for layer in range(len(decoder.layers)) if layer >= dense]
    experts = ExpertsConfig(
        count=count,
        per_token=per_token,
        hidden=hidden,
        activation=decoder.mlp.activation,
        renormalise=text.flag("norm_topk_prob", True),
        sigmoid=True,
        gain=text.positive("routed_scaling_factor", 1.0),
        bias="gate.e_score_correction_bias",
        float32_router=True,
        shared_hidden=hidden * text.count("n_shared_experts", 1),
    )
    decoder = decoder.with_attention(qkv_bias=text.flag("attention_bias", True))
    return decoder.with_layers(sparse_layers, feed_forward=experts)


def read_vision(vision: Config, processor: Config) -> VisionConfig:
    """The blocks' MLPs are as wide as the output. `intermediate_size` is the merger's."""
    mlp = MlpConfig(
        hidden=vision.count("out_hidden_size"), activation=vision.choice("hidden_act", ACTIVATIONS), bias=False
    )
    unbiased = ("attn.proj",) if vision.flag("attention_bias", False) else ("attn.qkv", "attn.proj")
    return dataclasses.replace(read_glm_tower(vision, processor, mlp), unbiased=unbiased)
