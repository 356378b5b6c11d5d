"""SigLIP's vision tower, which several families have taken over with its config."""

from mirada.checkpoint.config import Config
from mirada.families.clip.config import TOWER_DEFAULTS, read_tower
from mirada.layers.config import PatchConfig, VisionConfig

DEFAULTS = TOWER_DEFAULTS | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}


def read_siglip_tower(vision: Config, patch: PatchConfig) -> VisionConfig:
    return VisionConfig(patch=patch, **vars(read_tower(vision.over(DEFAULTS))))
