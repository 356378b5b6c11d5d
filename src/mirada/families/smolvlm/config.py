"""Reads the configs of SmolVLM (Idefics3): a SigLIP tower, a pixel shuffle and a Llama decoder."""

from mirada.checkpoint.config import Config
from mirada.families.clip.config import read_siglip_tower
from mirada.families.llama import config as llama
from mirada.families.pixels import read_patch
from mirada.layers.config import DecoderConfig, VisionConfig


def read_decoder(config: Config) -> DecoderConfig:
    text = config.section("text_config")
    text.require(text.get("model_type", "llama") == "llama", "model_type", "llama")
    tied = {"tie_word_embeddings": config.flag("tie_word_embeddings", False)}  # the outer key decides
    return llama.read_decoder(Config({**text.values, **tied}, text.path))


def read_vision(config: Config, processor: Config) -> VisionConfig:
    vision = config.section("vision_config").over({"hidden_size": 1152, "num_attention_heads": 16})
    size, merge = vision.count("patch_size", 32), config.count("scale_factor", 2)
    return read_siglip_tower(vision, read_patch(processor, size, merge, [0.5] * 3, [0.5] * 3))
