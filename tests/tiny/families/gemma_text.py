"""The decoders of Gemma 3 and 4. The sliding window is 20, and Gemma 4's full layers have wider heads."""

import torch
import transformers

from tests.tiny.families import gemma
from tests.tiny.shared import Recipe, byte_tokenizer, edit_json, template, text_config

WINDOW = 20
SLIDING = "sliding_attention"
FULL = "full_attention"
GEMMA4_TOKENS = [
    *("<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|tool>", "<tool|>"),
]
GEMMA4_TURN = ("'<|turn>' + m.role + '\\n'", "'<turn|>\\n'", "'<|turn>model\\n'")

# These are changes to `gemma4_config`, which give the traits of each published size.
E2B = {
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
}
DENSE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
MOE = DENSE | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 40}


def gemma3_config(tokenizer, **changes):
    own = {
        "head_dim": 24,
        "layer_types": [SLIDING, FULL, SLIDING],
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 14,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 30.0},
            FULL: {"rope_type": "linear", "rope_theta": 200.0, "factor": 2.0},
        },
    }
    return text_config(tokenizer) | own | changes


def gemma4_config(tokenizer, **changes):
    own = {
        "head_dim": 16,
        "global_head_dim": 24,
        "layer_types": [SLIDING, SLIDING, FULL],
        "sliding_window": WINDOW,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": text_config(tokenizer)["vocab_size"],
        "final_logit_softcapping": 6.0,  # small enough to matter
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 30.0},
            FULL: {"rope_type": "proportional", "rope_theta": 200.0, "partial_rotary_factor": 0.25},
        },
    }
    return text_config(tokenizer) | own | changes


def with_layer_scalars(model):
    """They are buffers, which `randomise` leaves at 1."""
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for buffer, value in zip(scalars, torch.linspace(0.7, 1.2, len(scalars)), strict=True):
        buffer.fill_(value)
    return model


def _gemma4_tokenizer():
    tokenizer = byte_tokenizer(GEMMA4_TOKENS, bos_token="<bos>", eos_token="<turn|>", pad_token="<pad>")
    tokenizer.chat_template = template(*GEMMA4_TURN, "{{ bos_token }}")
    return tokenizer


def gemma3_text(**changes):
    tokenizer = gemma.gemma3_tokenizer()
    config = transformers.Gemma3TextConfig(**gemma3_config(tokenizer, **changes))
    return transformers.Gemma3ForCausalLM(config), tokenizer


def gemma4_text(size=E2B, **changes):
    tokenizer = _gemma4_tokenizer()
    config = transformers.Gemma4TextConfig(**gemma4_config(tokenizer, **size | changes))
    return with_layer_scalars(transformers.Gemma4ForCausalLM(config)), tokenizer


def gemma4_moe_text(**changes):
    return gemma4_text(MOE, **changes)


def gemma4_unified_text(**changes):
    tokenizer = _gemma4_tokenizer()
    config = transformers.Gemma4UnifiedTextConfig(**gemma4_config(tokenizer, **DENSE | changes))
    return with_layer_scalars(transformers.Gemma4UnifiedForCausalLM(config)), tokenizer


def old_gemma3_config(folder):
    """As published: a key for each theta, a scaling for the full layers, and a period for the types of layers."""

    def respell(config):
        text = config.get("text_config", config)
        ropes = text.pop("rope_parameters")
        text["rope_local_base_freq"] = ropes[SLIDING]["rope_theta"]
        text["rope_theta"] = ropes[FULL].pop("rope_theta")
        text["rope_scaling"] = ropes[FULL]
        text["sliding_window_pattern"] = text.pop("layer_types").index(FULL) + 1

    edit_json(folder / "config.json", respell)


def old_gemma4_config(folder):
    """As published: keys for all full layers, in place of an entry for each."""

    def respell(config):
        text = config.get("text_config", config)
        full = next(iter(text.pop("per_layer_config").values()))
        text["global_head_dim"] = full["head_dim"]
        text["num_global_key_value_heads"] = full.get("num_key_value_heads")

    edit_json(folder / "config.json", respell)


def _with_unread_keys_and_values(weights):
    """The published files have them for the sharing layers too."""
    for name in [name for name in weights if any(f"layers.0.self_attn.{part}" in name for part in "kv")]:
        weights |= {name.replace("layers.0", f"layers.{index}"): weights[name].clone() for index in (3, 4)}


_PUBLISHED = {"old_config": True}
_OTHER = {"tie_word_embeddings": False, "attention_bias": True}

RECIPES = {
    "gemma3_text": Recipe(
        "Gemma3ForCausalLM",
        gemma3_text,
        variants={"published": _PUBLISHED | _OTHER | {"final_logit_softcapping": 6.0}},
        to_old_config=old_gemma3_config,
    ),
    "gemma4_text": Recipe(
        "Gemma4ForCausalLM",
        gemma4_text,
        variants={"published": _PUBLISHED | _OTHER | {"edit": _with_unread_keys_and_values}},
        to_old_config=old_gemma4_config,
    ),
    "gemma4_moe_text": Recipe(
        "Gemma4ForCausalLM", gemma4_moe_text, variants={"published": _PUBLISHED}, to_old_config=old_gemma4_config
    ),
    "gemma4_unified_text": Recipe("Gemma4UnifiedForCausalLM", gemma4_unified_text, to_old_config=old_gemma4_config),
}
