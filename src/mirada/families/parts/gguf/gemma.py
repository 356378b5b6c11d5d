"""What the decoders of Gemma 3 and 4 share in GGUF."""

from mirada.checkpoint.formats.gguf.conversion import JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.families.parts.gemma.config import FULL, SLIDING
from mirada.families.parts.gguf.decoder import LAYER_NAMES, decoder_config

GEMMA_LAYER_NAMES = LAYER_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
STATED_KEYS = ("vocab_size", "max_position_embeddings")


def gemma_config(model: GgufFile, architecture: str, model_type: str) -> JsonObject:
    sizes = model.section(model.architecture)
    config = decoder_config(model, architecture, model_type)
    sliding = {"rope_type": "default", "rope_theta": sizes.positive("rope.freq_base_swa", 1e4)}
    config["rope_parameters"] = {FULL: config["rope_parameters"], SLIDING: sliding}
    if "attention.sliding_window" in sizes:
        config["sliding_window"] = sizes.count("attention.sliding_window")
    if "final_logit_softcapping" in sizes:
        config["final_logit_softcapping"] = sizes.positive("final_logit_softcapping")
    return config
