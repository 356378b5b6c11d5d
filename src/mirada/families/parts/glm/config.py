"""Reads the configs of GLM's decoders and towers. Each family lays them over its own defaults first."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.parts.text.llama import read_llama_with_partial_rotary
from mirada.families.parts.text.mrope import on_three_axes, sectioned
from mirada.families.parts.text.rope import rope_section
from mirada.families.parts.vision.qwen_config import read_qwen_patch, read_qwen_tower
from mirada.layers.config import DecoderConfig, MlpConfig, SublayerNames, VisionConfig


def read_glm(text: Config) -> DecoderConfig:
    """Llama's, but only a part of each head turns."""
    text.require(not text.flag("use_qk_norm", False), "use_qk_norm", "false")
    decoder = read_llama_with_partial_rotary(text.replace({"attention_bias": None}))
    # The reference applies a gain only to the part that turns, which takes a norm on queries and keys to carry it.
    rope_section(text).require(decoder.rotary.gain == 1, "rope_type", "one that does not scale attention")
    return on_three_axes(decoder, text, sectioned, [8, 12, 12])


def read_dense_glm(text: Config) -> DecoderConfig:
    """It has a norm on each side of attention and of the MLP, and neighbouring channels turn together."""
    decoder = read_glm(text)
    attention_names = SublayerNames("self_attn", "input_layernorm", "post_self_attn_layernorm")
    decoder = decoder.with_attention(adjacent_pairs=True, names=attention_names)
    return decoder.with_layers(
        feed_forward=dataclasses.replace(decoder.mlp, gate="gate_up_proj", up="gate_up_proj"),
        feed_forward_names=SublayerNames("mlp", "post_attention_layernorm", "post_mlp_layernorm"),
    )


def read_glm_tower(vision: Config, processor: Config, mlp: MlpConfig) -> VisionConfig:
    """Qwen2-VL's, with RMS norms."""
    patch = read_qwen_patch(vision, processor, default_size=14)
    vision.require(patch.frames == 2, "temporal_patch_size", "2")
    tower = read_qwen_tower(vision, patch, vision.count("hidden_size"), mlp, default_depth=24)
    return dataclasses.replace(tower, eps=vision.positive("rms_norm_eps", 1e-5), centred=False)
