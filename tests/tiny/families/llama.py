import torch
import transformers

from tests.tiny.shared import CHATML, CHATML_TOKENS, Recipe, byte_tokenizer, template, text_config


def _tokenizer():
    tokenizer = byte_tokenizer(CHATML_TOKENS, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.chat_template = template(*CHATML)
    return tokenizer


def llama(**changes):
    tokenizer = _tokenizer()
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**text_config(tokenizer, **changes))), tokenizer


def mistral(sliding_window=None, **changes):
    tokenizer = _tokenizer()
    config = transformers.MistralConfig(sliding_window=sliding_window, **text_config(tokenizer, **changes))
    return transformers.MistralForCausalLM(config), tokenizer


def _tied(head):
    """Tied by the config, yet with a stored head."""
    return {"tie_word_embeddings": True, "edit": lambda weights: weights.update({"lm_head.weight": head(weights)})}


_TABLE = "model.embed_tokens.weight"
# Trained contexts this short put frequencies below, inside and above the band that is blended.
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_ROPES = {
    "linear": {"rope_type": "linear", "factor": 2.5},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "yarn": _YARN,
}

VARIANTS = {
    "old-config": {"old_config": True},
    "tied": {"tie_word_embeddings": True},
    "tied-with-a-copy": _tied(lambda weights: weights[_TABLE].clone()),
    "tied-with-another-head": _tied(lambda weights: weights[_TABLE].flip(0)),
    "tied-stored-as-the-head": _tied(lambda weights: weights.pop(_TABLE)),
    "attention-bias": {"attention_bias": True},
    "mlp-bias": {"mlp_bias": True},
    "head-dim": {"head_dim": 22, "num_attention_heads": 8, "num_key_value_heads": 1},
    "gelu": {"hidden_act": "gelu"},
    "sharded": {"shard_size": "100KB"},
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
    **{name: {"rope": rope} for name, rope in _ROPES.items()},
    **{f"{name}-old-config": {"rope": rope, "old_config": True} for name, rope in _ROPES.items()},
    "yarn-tuned": {"rope": {**_YARN, "beta_fast": 16, "beta_slow": 4, "truncate": False, "attention_factor": 1.3}},
}

RECIPES = {
    "llama": Recipe("LlamaForCausalLM", llama, variants=VARIANTS),
    "mistral": Recipe("MistralForCausalLM", mistral, variants={"window": {"sliding_window": 20}}),
}
