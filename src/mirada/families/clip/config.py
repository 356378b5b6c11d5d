"""Reads the configs of CLIP and SigLIP. Published ones leave out whatever equals the reference's defaults."""

from dataclasses import dataclass
from typing import Any

from PIL.Image import Resampling

from mirada.checkpoint.config import Config
from mirada.core.media import Size
from mirada.families.pixels import read_patch, read_resampling
from mirada.layers.config import ACTIVATIONS, MlpConfig, PatchConfig, TowerConfig, VisionConfig

TOWER_DEFAULTS = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
SIGLIP_DEFAULTS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}


@dataclass(frozen=True)
class Resizing:
    """To `size`, or else to a `shortest` edge. The middle square is then cut out."""

    size: Size | None
    shortest: int
    resampling: Resampling

    def of(self, source: Size) -> Size:
        return self.size or Size(*(int(self.shortest * side / min(source)) for side in source))


def tower_section(config: Config, name: str, defaults: dict[str, Any]) -> Config:
    """An old `_dict` section replaces the plain one."""
    return config.section(f"{name}_dict" if f"{name}_dict" in config else name).over(TOWER_DEFAULTS | defaults)


def read_tower(tower: Config) -> TowerConfig:
    width, heads = tower.count("hidden_size"), tower.count("num_attention_heads")
    tower.require(width % heads == 0, "num_attention_heads", f"a divisor of the width, {width}")
    hidden, activation = tower.count("intermediate_size"), tower.choice("hidden_act", ACTIVATIONS)
    return TowerConfig(
        layers=tower.count("num_hidden_layers"),
        width=width,
        heads=heads,
        mlp=MlpConfig(hidden=hidden, activation=activation, bias=True, up="fc1", down="fc2", gate=None),
        eps=tower.positive("layer_norm_eps"),
        norms=("layer_norm1", "layer_norm2"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.out_proj",
    )


def read_siglip_tower(vision: Config, patch: PatchConfig) -> VisionConfig:
    """For the families that have taken it over with its config."""
    return VisionConfig(patch=patch, **vars(read_tower(vision.over(TOWER_DEFAULTS | SIGLIP_DEFAULTS))))


def read_vision(vision: Config, processor: Config) -> VisionConfig:
    vision.require(vision.count("num_channels", 3) == 3, "num_channels", "3")
    vision.require(vision.count("patch_size") <= vision.count("image_size"), "patch_size", "at most the image_size")
    patch = read_patch(processor, vision.count("patch_size"), 1, [0.5] * 3, [0.5] * 3)
    return VisionConfig(patch=patch, **vars(read_tower(vision)))


def read_resizing(processor: Config, side: int) -> Resizing:
    """`side` is the tower's, which has a position for each patch of that size and no other."""
    processor.require(processor.flag("do_resize", True), "do_resize", "true")
    processor.require(not processor.flag("use_square_size", False), "use_square_size", "false")
    size, shortest = None, 0
    if not isinstance(processor.get("size"), dict):
        shortest = processor.count("size")
    elif "shortest_edge" in (given := processor.section("size")):
        given.require("longest_edge" not in given, "longest_edge", "absent")
        shortest = given.count("shortest_edge")
    else:
        size = _size(processor, "size")
    square = f"the model's {side}x{side}"
    if processor.flag("do_center_crop", False):
        processor.require(_size(processor, "crop_size") == (side, side), "crop_size", square)
        processor.require(min(size or [shortest]) >= side, "size", f"at least {square}")
    else:
        processor.require(size == (side, side), "size", square)
    return Resizing(size, shortest, read_resampling(processor, Resampling.BICUBIC))


def _size(processor: Config, key: str) -> Size:
    if isinstance(processor.get(key), dict):
        return Size(*map(processor.section(key).count, ("width", "height")))
    return Size(processor.count(key), processor.count(key))
