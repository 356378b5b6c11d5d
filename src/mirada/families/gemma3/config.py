"""Reads the config of Gemma 3's tower: SigLIP on a fixed square, whose patches are averaged into tokens."""

import math

from mirada.checkpoint.config import Config
from mirada.families.parts.vision.clip_config import read_siglip_tower
from mirada.families.parts.vision.pixels import HALVES, read_patch
from mirada.layers.config import VisionConfig


def read_vision(config: Config, processor: Config) -> tuple[VisionConfig, int]:
    """The tower, and the side of its square in pixels."""
    vision = config.section("vision_config")
    kind = "siglip_vision_model"
    vision.require(vision.get("model_type", kind) == kind, "model_type", kind)
    side = vision.count("image_size", 224)
    patch_size = vision.count("patch_size", 16)
    patches = side // patch_size
    vision.require(patches > 0, "image_size", "at least patch_size")
    tokens = config.count("mm_tokens_per_image", 256)
    across = math.isqrt(tokens)
    wanted = f"the square of a divisor of {patches}, the patches along a side"
    config.require(across**2 == tokens and patches % across == 0, "mm_tokens_per_image", wanted)
    processor.require(processor.flag("do_resize", True), "do_resize", "true in this family")
    size = processor.section("size")
    for key in ("height", "width"):
        size.require(size.count(key, side) == side, key, f"the tower's {side}")
    return read_siglip_tower(vision, read_patch(processor, patch_size, patches // across, HALVES, HALVES)), side
