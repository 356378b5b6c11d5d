"""What the decoders of Gemma 3, 3n and 4 share in GGUF."""

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.gguf.conversion import JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.sources import SourceTable
from mirada.families.parts.gemma.config import FULL, SLIDING
from mirada.families.parts.gguf.decoder import LAYER_NAMES, decoder_config, name_decoder

GEMMA_LAYER_NAMES = LAYER_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
STATED_KEYS = ("vocab_size", "max_position_embeddings")

_BODY_NAMES = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_GATE_NAMES = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}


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


def layer_types(sizes: Config) -> list[str]:
    key = "attention.sliding_window_pattern"
    slides = sizes.get(key)
    is_valid = isinstance(slides, list) and len(slides) == sizes.count("block_count") and not all(slides)
    sizes.require(is_valid, key, "a flag for each layer, and false at least once")
    return [SLIDING if sliding else FULL for sliding in slides]


def name_with_per_layer_embeddings(table: SourceTable, config: JsonObject, body: str, own: dict[str, str]) -> None:
    """`own` are the names of the family's further tensors in a layer."""
    table.rename(_BODY_NAMES, f"{body}.")
    table.rename_layers(_GATE_NAMES | own, f"{body}.layers.", "blk.")
    name_decoder(table, config, body, GEMMA_LAYER_NAMES, experts="experts")
