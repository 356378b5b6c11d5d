"""Reads the configs of GLM-4V and GLM-4V-MoE, flat or nested."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.parts.text.llama import read_llama_with_partial_rotary
from mirada.families.parts.text.mrope import on_three_axes, sectioned
from mirada.families.parts.text.rope import rope_section
from mirada.families.parts.vision.qwen_config import read_qwen_patch, read_qwen_tower
from mirada.layers.config import ACTIVATIONS, DecoderConfig, ExpertsConfig, MlpConfig, SublayerNames, VisionConfig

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
    decoder = _read_decoder(text.over(_DENSE_DEFAULTS))
    attention_names = SublayerNames("self_attn", "input_layernorm", "post_self_attn_layernorm")
    decoder = decoder.with_attention(qkv_bias=True, adjacent_pairs=True, names=attention_names)
    return decoder.with_layers(
        feed_forward=dataclasses.replace(decoder.mlp, gate="gate_up_proj", up="gate_up_proj"),
        feed_forward_names=SublayerNames("mlp", "post_attention_layernorm", "post_mlp_layernorm"),
    )


def read_moe_decoder(text: Config) -> DecoderConfig:
    decoder = _read_decoder(text.over(_MOE_DEFAULTS))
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


def _read_decoder(text: Config) -> DecoderConfig:
    """Llama's, but only a part of each head turns."""
    text.require(not text.flag("use_qk_norm", False), "use_qk_norm", "false")
    decoder = read_llama_with_partial_rotary(text.replace({"attention_bias": None}))
    # The reference applies a gain only to the part that turns, which takes a norm on queries and keys to carry it.
    rope_section(text).require(decoder.rotary.gain == 1, "rope_type", "one that does not scale attention")
    return on_three_axes(decoder, text, sectioned, [8, 12, 12])


def read_vision(vision: Config, processor: Config) -> VisionConfig:
    """The blocks' MLPs are as wide as the output. `intermediate_size` is the merger's."""
    mlp = MlpConfig(
        hidden=vision.count("out_hidden_size"), activation=vision.choice("hidden_act", ACTIVATIONS), bias=False
    )
    patch = read_qwen_patch(vision, processor, default_size=14)
    vision.require(patch.frames == 2, "temporal_patch_size", "2")
    return dataclasses.replace(
        read_qwen_tower(vision, patch, vision.count("hidden_size"), mlp, default_depth=24),
        eps=vision.positive("rms_norm_eps", 1e-5),
        centred=False,
        unbiased=("attn.proj",) if vision.flag("attention_bias", False) else ("attn.qkv", "attn.proj"),
    )
