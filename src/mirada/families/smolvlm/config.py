"""Reads the configs of SmolVLM (Idefics3): a SigLIP tower, a pixel shuffle and a Llama decoder."""

from mirada.checkpoint.config import Config
from mirada.families.llama import config as llama
from mirada.families.pixels import read_patch
from mirada.layers.config import ACTIVATIONS, DecoderConfig, MlpConfig, VisionConfig


def read_decoder(config: Config) -> DecoderConfig:
    text = config.section("text_config")
    text.require(text.get("model_type", "llama") == "llama", "model_type", "llama")
    tied = {"tie_word_embeddings": config.flag("tie_word_embeddings", False)}  # the outer key decides
    return llama.read_decoder(Config({**text.values, **tied}, text.path))


def read_vision(config: Config, processor: Config) -> VisionConfig:
    vision = config.section("vision_config")
    width, heads = vision.count("hidden_size", 1152), vision.count("num_attention_heads", 16)
    vision.require(width % heads == 0, "num_attention_heads", f"a divisor of the width, {width}")
    return VisionConfig(
        patch=read_patch(
            processor, vision.count("patch_size", 32), config.count("scale_factor", 2), [0.5] * 3, [0.5] * 3
        ),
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
