"""SigLIP's vision tower, which several families have taken over with its config."""

from mirada.checkpoint.config import Config
from mirada.layers.config import ACTIVATIONS, MlpConfig, PatchConfig, VisionConfig


def read_siglip_tower(vision: Config, patch: PatchConfig) -> VisionConfig:
    width, heads = vision.count("hidden_size", 768), vision.count("num_attention_heads", 12)
    vision.require(width % heads == 0, "num_attention_heads", f"a divisor of the width, {width}")
    return VisionConfig(
        patch=patch,
        layers=vision.count("num_hidden_layers", 12),
        width=width,
        heads=heads,
        mlp=MlpConfig(
            hidden=vision.count("intermediate_size", 3072),
            activation=vision.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
            bias=True,
            up="fc1",
            down="fc2",
            gate=None,
        ),
        eps=vision.positive("layer_norm_eps", 1e-6),
        norms=("layer_norm1", "layer_norm2"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.out_proj",
    )
