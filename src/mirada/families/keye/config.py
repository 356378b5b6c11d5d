"""Reads the configs of Keye-VL-1.5: SigLIP with an axial rotary, and Qwen3 with positions on three axes."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.parts.text.mrope import on_three_axes, sectioned, text_section
from mirada.families.parts.text.qwen import QWEN2_VL_DEFAULTS, QWEN2_VL_SECTIONS, read_qwen3
from mirada.families.parts.vision.clip_config import read_siglip_tower
from mirada.families.parts.vision.pixels import CLIP_MEAN, CLIP_STD, read_patch
from mirada.families.parts.vision.qwen_config import read_axial_rotary
from mirada.layers.config import DecoderConfig, VisionConfig


def read_decoder(config: Config) -> DecoderConfig:
    text = text_section(config).over(QWEN2_VL_DEFAULTS)
    return on_three_axes(read_qwen3(text), text, sectioned, QWEN2_VL_SECTIONS)


def read_vision(vision: Config, processor: Config) -> VisionConfig:
    size = vision.count("patch_size", 14)
    merge = vision.count("spatial_merge_size", 2)
    tower = read_siglip_tower(vision, read_patch(processor, size, merge, CLIP_MEAN, CLIP_STD))
    rotary = read_axial_rotary(vision, tower.width, tower.heads, "num_attention_heads")
    return dataclasses.replace(tower, rotary=rotary)
