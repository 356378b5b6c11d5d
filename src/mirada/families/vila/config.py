"""Reads the configs of NVILA-Lite: SigLIP without its last layer, and Qwen2."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.parts.text.qwen import read_qwen2
from mirada.families.parts.vision.clip_config import read_siglip_tower
from mirada.families.parts.vision.pixels import HALVES, read_patch
from mirada.layers.config import DecoderConfig, VisionConfig


def read_decoder(text: Config) -> DecoderConfig:
    text.require(text.get("model_type", "qwen2") == "qwen2", "model_type", "qwen2")
    return read_qwen2(text)


def read_vision(vision: Config, processor: Config) -> VisionConfig:
    kind = "siglip_vision_model"
    vision.require(vision.get("model_type", kind) == kind, "model_type", kind)
    tower = read_siglip_tower(vision, read_patch(processor, vision.count("patch_size", 16), 1, HALVES, HALVES))
    vision.require(tower.layers > 1, "num_hidden_layers", "at least 2, as the last layer is not used")
    return dataclasses.replace(tower, layers=tower.layers - 1)


def read_tile(vision: Config, processor: Config, patch_size: int) -> int:
    """The side of a tile, in pixels."""
    tile = vision.count("image_size", 224)
    vision.require(tile >= patch_size, "image_size", "at least patch_size")
    size = processor.section("size")
    for key in ("height", "width"):
        size.require(size.count(key, tile) == tile, key, f"the tower's {tile}")
    return tile
