"""Reads the configs of SmolVLM (Idefics3): a SigLIP tower, a pixel shuffle and a Llama decoder."""

from mirada.checkpoint.config import Config
from mirada.families.parts.text.llama import read_llama
from mirada.families.parts.vision.clip_config import read_siglip_tower
from mirada.families.parts.vision.pixels import HALVES, read_patch
from mirada.layers.config import DecoderConfig, VisionConfig


def read_decoder(config: Config) -> DecoderConfig:
    text = config.section("text_config")
    text.require(text.get("model_type", "llama") == "llama", "model_type", "llama")
    tied = config.flag("tie_word_embeddings", False)  # The outer key decides.
    return read_llama(text.replace({"tie_word_embeddings": tied}))


def read_vision(config: Config, processor: Config) -> VisionConfig:
    vision = config.section("vision_config").over({"hidden_size": 1152, "num_attention_heads": 16})
    size = vision.count("patch_size", 32)
    merge = config.count("scale_factor", 2)
    return read_siglip_tower(vision, read_patch(processor, size, merge, HALVES, HALVES))
