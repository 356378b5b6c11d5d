"""A decoder's sizes and tensors in GGUF, as far as they are Llama's or Qwen's."""

from collections.abc import Mapping
from typing import Any

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.gguf.conversion import JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.sources import SourceTable
from mirada.core.checks import is_int

CHATML_ENDS = ("<|im_end|>", "<|endoftext|>")

LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}

_COUNTS_OF_ROWS = (
    *("embedding_length", "attention.head_count", "attention.head_count_kv", "attention.key_length"),
    *("ssm.group_count", "ssm.time_step_rank", "ssm.state_size", "ssm.inner_size"),
)
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_SCALINGS = {"none": "default", "linear": "linear", "yarn": "yarn"}
_KNOWN_ROPE_KEYS = {
    *("freq_base", "freq_base_swa", "dimension_count", "dimension_count_swa", "dimension_sections", "scale_linear"),
    *(f"scaling.{key}" for key in ("type", "factor", "finetuned", *_YARN_KEYS)),
}
_IDLE_ROPE_VALUES = {"scaling.attn_factor": (1,), "scaling.yarn_ext_factor": (-1, 1), "section_order": ("tyxz",)}
"""Keys that are not applied, and the values with which they change nothing."""


def decoder_config(model: GgufFile, architecture: str, model_type: str) -> JsonObject:
    """Where a size differs between layers, this has the first layer's."""
    sizes = model.section(model.architecture)
    sizes.require(sizes.flag("attention.causal", True), "attention.causal", "true in a model that generates")
    _check_counts(model, sizes)
    width = sizes.count("embedding_length")
    heads = sizes.count("attention.head_count")
    config = {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": model.shape("token_embd.weight")[0],
        "hidden_size": width,
        "num_hidden_layers": sizes.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": of_layer(sizes, "attention.head_count_kv", 0, heads),
        "head_dim": sizes.count("attention.key_length", max(width // heads, 1)),
        "max_position_embeddings": sizes.count("context_length"),
        "rms_norm_eps": sizes.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": read_rope(model),
        "attention_bias": any(name.endswith("attn_output.bias") for name in model.tensors),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }
    if "feed_forward_length" in sizes:
        config["intermediate_size"] = of_layer(sizes, "feed_forward_length", 0)
    return config


def _check_counts(model: GgufFile, sizes: Config) -> None:
    """Orders of rows are made from these before any shape is compared, so a damaged one could ask for gigabytes."""
    longest = max((max(tensor.shape) for tensor in model.tensors.values()), default=0)
    for key in _COUNTS_OF_ROWS:
        if is_int(sizes.get(key)):
            sizes.require(sizes.get(key) <= longest, key, "within the size of the file's tensors")


def of_layer(sizes: Config, key: str, layer: int, default: int | None = None) -> int:
    """A size is one number, or a list with one for each layer."""
    value = sizes.get(key)
    if isinstance(value, list):
        sizes.require(layer < len(value), key, "one value for each layer")
        sizes = sizes.replace({key: value[layer]})
    return sizes.count(key, default)


def read_rope(model: GgufFile) -> JsonObject:
    """With another rotary a model still writes fluent text, so a key that is not applied is refused."""
    stored = model.section(f"{model.architecture}.rope")
    for key, value in stored.values.items():
        is_harmless = key in _KNOWN_ROPE_KEYS or value in _IDLE_ROPE_VALUES.get(key, ())
        stored.require(is_harmless, key, "unset, as it is not supported")
    # Older files have a factor without a type, which llama.cpp takes as linear, and the oldest call it scale_linear.
    factor_key = "scale_linear" if "scale_linear" in stored and "scaling.factor" not in stored else "scaling.factor"
    kind = stored.choice("scaling.type", _SCALINGS, "linear" if stored.get(factor_key) else "none")
    usual_base = 1e4 if model.architecture == "llama" else None  # No model of the other families has Llama 2's.
    rope: JsonObject = {"rope_type": kind, "rope_theta": stored.positive("freq_base", usual_base)}
    if kind != "default":
        rope["factor"] = stored.positive(factor_key)
    if kind == "yarn":
        stated = {new: stored.get(f"scaling.{old}") for old, new in _YARN_KEYS.items()}
        rope |= {key: value for key, value in stated.items() if value is not None}
    if "dimension_sections" in stored:
        rope["mrope_section"] = list(stored.integers("dimension_sections")[:3])
    return rope


def experts_config(model: GgufFile) -> JsonObject:
    """Qwen's. llama.cpp renormalises the router's weights in all of its models that are read here."""
    sizes = model.section(model.architecture)
    return {
        "num_experts": sizes.count("expert_count"),
        "num_experts_per_tok": sizes.count("expert_used_count"),
        "moe_intermediate_size": sizes.count("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def name_decoder(
    table: SourceTable,
    config: Mapping[str, Any],
    body: str,
    layer_names: Mapping[str, str] = LAYER_NAMES,
    experts: str = "mlp.experts",
) -> None:
    """`config` is the decoder's, and `body` the prefix of all but its head."""
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    if "attn_qkv" not in layer_names:  # The converter joins the three on request.
        table.split("attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys})
    table.rename({"output": "lm_head", "token_embd": f"{body}.embed_tokens", "output_norm": f"{body}.norm"})
    table.rename_layers(layer_names, f"{body}.layers.", "blk.")
    if "moe_intermediate_size" in config:
        _name_experts(table, config, f"{body}.layers.", experts)


def _name_experts(table: SourceTable, config: Mapping[str, Any], layers: str, experts: str) -> None:
    """They are stacked, and each gets tensors of its own, as a view of the stack."""
    hidden = config["moe_intermediate_size"]
    table.split("ffn_gate_up_exps", {"gate": hidden, "up": hidden}, stacked=True)
    for part, rows in (("gate", hidden), ("up", hidden), ("down", config["hidden_size"])):
        table.split(f"ffn_{part}_exps", {part: rows}, stacked=True)
    names = {f"{part}.{{}}": f"{experts}.{{}}.{part}_proj" for part in ("gate", "up", "down")}
    table.rename_layers(names, layers, "blk.")
