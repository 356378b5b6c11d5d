"""Reads the configs of GLM-4V and GLM-4V-MoE, flat or nested."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.grid import sectioned
from mirada.families.llama import config as llama
from mirada.families.llama.rope import read_rotary, rope_section
from mirada.families.qwen2_vl.config import on_three_axes, read_patches, read_tower
from mirada.layers.config import ACTIVATIONS, DecoderConfig, ExpertsConfig, MlpConfig, VisionConfig

DENSE_DEFAULTS = {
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
MOE_DEFAULTS = DENSE_DEFAULTS | {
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
    text.choice("model_type", dict.fromkeys(("glm4v", "glm4v_text")), "glm4v")  # GLM-4.6V's config can wrap any
    decoder = _read_decoder(text.over(DENSE_DEFAULTS))
    return dataclasses.replace(
        decoder,
        qkv_bias=True,
        mlp=dataclasses.replace(decoder.mlp, gate="gate_up_proj", up="gate_up_proj"),
        adjacent_pairs=True,
        output_norms=("post_self_attn_layernorm", "post_mlp_layernorm"),
    )


def read_moe_decoder(text: Config) -> DecoderConfig:
    decoder = _read_decoder(text.over(MOE_DEFAULTS))
    count = text.count("n_routed_experts", text.count("num_local_experts", 128))
    per_token, hidden = text.count("num_experts_per_tok", 8), text.count("moe_intermediate_size", 1408)
    text.require(per_token <= count, "num_experts_per_tok", f"at most the {count} experts")
    groups = text.count("n_group", 1)
    text.require(text.count("topk_group", 1) == groups, "n_group", "topk_group, as routing by groups is not supported")
    dense = text.number("first_k_dense_replace", 1)
    experts = ExpertsConfig(
        layers=frozenset(layer for layer in range(decoder.layers) if layer >= dense),
        count=count,
        per_token=per_token,
        hidden=hidden,
        activation=decoder.mlp.activation,
        renormalise=text.flag("norm_topk_prob", True),
        sigmoid=True,
        gain=text.positive("routed_scaling_factor", 1.0),
        bias="gate.e_score_correction_bias",
        shared_hidden=hidden * text.count("n_shared_experts", 1),
    )
    return dataclasses.replace(decoder, qkv_bias=text.flag("attention_bias", True), experts=experts)


def _read_decoder(text: Config) -> DecoderConfig:
    """Llama's, but only a part of each head turns."""
    text.require(not text.flag("use_qk_norm", False), "use_qk_norm", "false")
    unread = dict.fromkeys(("rope_scaling", "rope_parameters", "partial_rotary_factor", "attention_bias"))
    decoder = llama.read_decoder(Config({**text.values, **unread}, text.path))
    rope = rope_section(text)
    share = rope.positive("partial_rotary_factor", text.positive("partial_rotary_factor"))
    turned = int(decoder.head_dim * share)
    text.require(share <= 1 and turned % 2 == 0, "partial_rotary_factor", "at most 1, and turn whole pairs of channels")
    rotary, context = read_rotary(text, turned)
    rope.require(rotary.gain == 1, "rope_type", "one that does not scale attention")  # a gain is on whole heads
    return on_three_axes(dataclasses.replace(decoder, rotary=rotary, context=context), text, sectioned, [8, 12, 12])


def read_vision(vision: Config, processor: Config) -> VisionConfig:
    """The blocks' MLPs are as wide as the output. `intermediate_size` is the merger's."""
    mlp = MlpConfig(
        hidden=vision.count("out_hidden_size"), activation=vision.choice("hidden_act", ACTIVATIONS), bias=False
    )
    patch = read_patches(vision, processor, 14)
    vision.require(patch.frames == 2, "temporal_patch_size", "2")
    return dataclasses.replace(
        read_tower(vision, patch, vision.count("hidden_size"), 24, mlp),
        eps=vision.positive("rms_norm_eps", 1e-5),
        centred=False,
        unbiased=("attn.proj",) if vision.flag("attention_bias", False) else ("attn.qkv", "attn.proj"),
    )
