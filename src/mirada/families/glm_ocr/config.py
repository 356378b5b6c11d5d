"""Reads the config of GLM-OCR."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.parts.glm.config import read_dense_glm, read_glm_tower
from mirada.families.parts.names import DECODER_NAMES
from mirada.layers.config import ACTIVATIONS, DecoderConfig, MlpConfig, VisionConfig
from mirada.layers.drafts.mtp_config import MtpConfig

_TEXT_DEFAULTS = {
    "vocab_size": 59392,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "partial_rotary_factor": 1.0,
}
_VISION_DEFAULTS = {"hidden_size": 1024, "intermediate_size": 4096, "hidden_act": "silu", "attention_bias": True}


def read_decoder(text: Config) -> DecoderConfig:
    return read_dense_glm(text.over(_TEXT_DEFAULTS))


def read_vision(vision: Config, processor: Config) -> VisionConfig:
    """`attention_bias` holds for every matrix of a block, those of its MLP too."""
    vision = vision.over(_VISION_DEFAULTS)
    bias = vision.flag("attention_bias")
    activation = vision.choice("hidden_act", ACTIVATIONS)
    mlp = MlpConfig(hidden=vision.count("intermediate_size"), activation=activation, bias=bias)
    tower = read_glm_tower(vision, processor, mlp)
    return tower if bias else dataclasses.replace(tower, unbiased=(*tower.qkv, tower.output))


def draft_head(decoder: DecoderConfig) -> MtpConfig:
    """It is stored as one more layer of the decoder, and wired as in vLLM."""
    return MtpConfig(
        prefixes=tuple(f"{body}.layers.{len(decoder.layers)}" for body in DECODER_NAMES),
        embedding_norm="enorm",
        state_norm="hnorm",
        projection="eh_proj",
        layer=None,
        final_norm="shared_head.norm",
        copies=("embed_tokens", "shared_head.head"),
        blanks_first_embedding=True,
        hands_on_normed_state=False,
    )
