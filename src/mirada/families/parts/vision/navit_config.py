"""Reads the config of NaViT: SigLIP for pictures of any shape, with a stretched table of positions and a rotary."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from mirada.checkpoint.config import Config
from mirada.families.parts.vision.clip_config import read_siglip_tower
from mirada.families.parts.vision.pixels import CLIP_MEAN, CLIP_STD, read_patch
from mirada.families.parts.vision.qwen_config import read_axial_rotary
from mirada.layers.config import VisionConfig


@dataclass(frozen=True)
class NavitConfig:
    tower: VisionConfig
    table_size: int
    """The learned positions, of a square of patches."""

    @classmethod
    def read(cls, vision: Config, processor: Config) -> Self:
        """A patch is one frame deep, whatever the config's `temporal_patch_size` says."""
        size = vision.count("patch_size", 14)
        merge = vision.count("spatial_merge_size", 2)
        tower = read_siglip_tower(vision, read_patch(processor, size, merge, CLIP_MEAN, CLIP_STD))
        rotary = read_axial_rotary(vision, tower.width, tower.heads, "num_attention_heads")
        return cls(dataclasses.replace(tower, rotary=rotary), (vision.count("image_size", 224) // size) ** 2)
