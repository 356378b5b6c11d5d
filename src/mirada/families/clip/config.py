"""Reads the configs of CLIP and SigLIP. Published ones leave out whatever equals the reference's defaults."""

from dataclasses import dataclass
from typing import Any

from mirada.checkpoint.config import Config
from mirada.families.parts.vision.clip_config import SIGLIP_DEFAULTS, TOWER_DEFAULTS, read_clip_tower
from mirada.families.parts.vision.pixels import CLIP_MEAN, CLIP_STD, HALVES, read_patch
from mirada.layers.config import VisionConfig


@dataclass(frozen=True)
class TwoTowerDefaults:
    text: dict[str, Any]
    vision: dict[str, Any]
    processor: dict[str, Any]


_CLIP_BLOCKS = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
CLIP = TwoTowerDefaults(
    text={
        **_CLIP_BLOCKS,
        "vocab_size": 49408,
        "max_position_embeddings": 77,
        "eos_token_id": 49407,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
    },
    vision={**_CLIP_BLOCKS, "image_size": 224, "patch_size": 32},
    processor={"size": 224, "do_center_crop": True, "crop_size": 224, "image_mean": CLIP_MEAN, "image_std": CLIP_STD},
)
SIGLIP = TwoTowerDefaults(
    text={**SIGLIP_DEFAULTS, "vocab_size": 32000, "max_position_embeddings": 64},
    vision={**SIGLIP_DEFAULTS, "image_size": 224, "patch_size": 16},
    processor={"size": {"height": 224, "width": 224}},
)


def tower_section(config: Config, name: str, defaults: dict[str, Any]) -> Config:
    """An old `_dict` section replaces the plain one."""
    return config.section(f"{name}_dict" if f"{name}_dict" in config else name).over(TOWER_DEFAULTS | defaults)


def read_vision(vision: Config, processor: Config) -> VisionConfig:
    vision.require(vision.count("num_channels", 3) == 3, "num_channels", "3")
    patch_size = vision.count("patch_size")
    vision.require(patch_size <= vision.count("image_size"), "patch_size", "at most the image_size")
    patch = read_patch(processor, patch_size, 1, HALVES, HALVES)
    return VisionConfig(patch=patch, **vars(read_clip_tower(vision)))
