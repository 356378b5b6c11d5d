"""Reads the config of Qwen2-VL's tower."""

from mirada.checkpoint.config import Config
from mirada.families.parts.vision.qwen_config import read_qwen_patch, read_qwen_tower
from mirada.layers.config import ACTIVATIONS, MlpConfig, VisionConfig


def read_vision(vision: Config, processor: Config) -> VisionConfig:
    width = vision.count("embed_dim", 1280)  # Here hidden_size is the width of the output.
    activation = vision.choice("hidden_act", ACTIVATIONS, "quick_gelu")
    hidden = int(width * vision.number("mlp_ratio", 4))
    mlp = MlpConfig(hidden=hidden, activation=activation, bias=True, up="fc1", down="fc2", gate=None)
    patch = read_qwen_patch(vision, processor, default_size=14)
    return read_qwen_tower(vision, patch, width, mlp, default_depth=32)
