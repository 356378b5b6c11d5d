"""Reads the config of a tower that is made of CLIP's blocks, as SigLIP's is too."""

from mirada.checkpoint.config import Config
from mirada.layers.config import ACTIVATIONS, MlpConfig, PatchConfig, TowerConfig, VisionConfig

TOWER_DEFAULTS = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
SIGLIP_DEFAULTS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}


def read_clip_tower(tower: Config) -> TowerConfig:
    width = tower.count("hidden_size")
    heads = tower.count("num_attention_heads")
    tower.require(width % heads == 0, "num_attention_heads", f"a divisor of the width, {width}")
    hidden = tower.count("intermediate_size")
    activation = tower.choice("hidden_act", ACTIVATIONS)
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
    tower = read_clip_tower(vision.over(TOWER_DEFAULTS | SIGLIP_DEFAULTS))
    return VisionConfig(patch=patch, **vars(tower))
