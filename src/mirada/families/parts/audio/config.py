"""Reads the config of a tower that is made of Whisper's blocks."""

from mirada.checkpoint.config import Config
from mirada.layers.config import ACTIVATIONS, MlpConfig, TowerConfig

WHISPER_EPS = 1e-5


def read_whisper_tower(config: Config) -> TowerConfig:
    width, heads = read_width_and_heads(config, "encoder")
    return TowerConfig(
        layers=config.count("encoder_layers", 4),
        width=width,
        heads=heads,
        mlp=read_whisper_mlp(config, "encoder"),
        mlp_prefix=None,
        eps=WHISPER_EPS,
        norms=("self_attn_layer_norm", "final_layer_norm"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.out_proj",
        unbiased=("self_attn.k_proj",),
    )


def read_width_and_heads(config: Config, half: str) -> tuple[int, int]:
    """`half` is "encoder" or "decoder"."""
    width = config.count("d_model", 384)
    heads = config.count(f"{half}_attention_heads", 6)
    config.require(width % heads == 0, f"{half}_attention_heads", f"a divisor of the width, {width}")
    return width, heads


def read_whisper_mlp(config: Config, half: str) -> MlpConfig:
    activation = config.choice("activation_function", ACTIVATIONS, "gelu")
    hidden = config.count(f"{half}_ffn_dim", 1536)
    return MlpConfig(hidden=hidden, activation=activation, bias=True, up="fc1", down="fc2", gate=None)
