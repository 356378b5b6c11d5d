"""Shrinks a model's default config by the names of its keys. The geometry of pictures and sound stays as it is."""

import copy
import inspect
import re
from pathlib import Path

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tests.tiny.shared import HIDDEN

VOCABULARY = 512
HEADS = 4
HEAD_SIZE = HIDDEN // HEADS
TEXT_LAYERS = 4
TOWER_LAYERS = 2

# The first pattern that matches a key gives its value, if that is a whole number or a list of them.
_SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"num_(nextn_predict|mtp)_layers|mtp_num_hidden_layers": 0,
    r"qk_(nope|rope)_head_dim": HEAD_SIZE // 2,
    r".*head_dim|dim_head|d_kv|query_pre_attn_scalar": HEAD_SIZE,
    r"(swa_)?num_key_value_heads|linear_num_key_heads": HEADS // 2,
    r"(.*_)?(attention|num|n|value)_heads": HEADS,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 8,
    r"num_experts_per_tok|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_groups?|topk_group": 1,
    r".*lora_rank|hc_lowrank": 32,
    r".*intermediate_size.*|.*ffn_dim|mlp_dim|d_ff|share_expert_dim|moe_hidden_size": 96,
    r".*hidden_(size|dim)|.*embed_dim|d_model|projection_dim|word_embed_proj_dim|.*_(in|out|input|output)_dim": HIDDEN,
    r"sliding_window(_size)?|attention_chunk_size": 48,  # Shorter than the prompts, so that it matters.
    r"first_k_dense_replace": 1,
}
_DEPTH = r"(en|de)coder_layers|num_hidden_layers|num_layers|n_layers|layers|depth|num_blocks"
_TOWER_INDEXES = r"global_attn_indexes|fullatt_block_indexes|deepstack_visual_indexes|intermediate_layers_indices"
_TOKEN_ID = re.compile(r"(\w+?)(?:_token)?_(?:id|index)")


def tiny_config(model_type, processor, hint):
    given = {name: value for name, value in hint.config.items() if isinstance(value, dict) and "model_type" in value}
    default = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(given))
    values = _shrunk(default, processor)
    _fit(values, processor)
    _lay_over(values, hint.config, processor.tokenizer)
    return CONFIG_MAPPING[model_type].from_dict(values)


def _shrunk(config, processor):
    values = config.to_dict()
    is_text = "vocab_size" in values and "patch_size" not in values
    layers = TEXT_LAYERS if is_text else TOWER_LAYERS
    depths = [value for key, value in values.items() if re.fullmatch(_DEPTH, key) and type(value) is int]
    for key, value in values.items():
        if isinstance(part := vars(config).get(key), transformers.PreTrainedConfig):
            values[key] = _shrunk(part, processor)
        elif re.fullmatch(_DEPTH, key) and type(value) is int:
            values[key] = layers
        elif re.fullmatch(_TOWER_INDEXES, key):
            values[key] = [TOWER_LAYERS - 1]
        elif isinstance(value, list) and re.search("layer|indexer_types", key) and len(value) in depths:
            values[key] = _each_kind(value, layers)
        elif (named := _TOKEN_ID.fullmatch(key)) and "layer" not in key:
            values[key] = _token_id(named[1], value, processor)
        else:
            values[key] = _size(key, value)
    if "num_key_value_heads" in values and (not is_text or values.get("kv_lora_rank")):
        values["num_key_value_heads"] = HEADS
    if values.get("kv_lora_rank") and "qk_rope_head_dim" in values:
        values |= dict.fromkeys(values.keys() & {"head_dim"}, values["qk_rope_head_dim"])
    values.pop("per_layer_config", None)  # The config derives it from its other keys.
    if is_text and isinstance(values.get("rope_parameters"), dict):
        _quicken_rotary(values, type(config))
    return values


def _fit(values, processor):
    """Makes the towers take what the processor gives."""
    vision = values.get("vision_config") or {}
    if pictures := getattr(processor, "image_processor", getattr(processor, "video_processor", None)):
        size = getattr(pictures, "crop_size", None) or pictures.size
        given = {"image_size": getattr(size, "height", None), "patch_size": getattr(pictures, "patch_size", None)}
        for key, value in given.items():
            if type(value) is int and key in vision and (key != "patch_size" or value <= 64):
                vision[key] = value if type(vision[key]) is int else [value, value]
    if "num_mel_bins" in (audio := values.get("audio_config") or {}) and hasattr(processor, "feature_extractor"):
        audio["num_mel_bins"] = processor.feature_extractor.feature_size


def _size(key, value):
    for pattern, size in _SIZES.items():
        if re.fullmatch(pattern, key):
            if type(value) is int and value > 0:
                return size
            if isinstance(value, list | tuple) and all(type(item) is int for item in value):
                return [size] * len(value)
    return value


def _each_kind(kinds, layers):
    """From a list with an entry for each layer, a shorter one that still has every kind of layer."""
    if kinds == list(range(len(kinds))):
        return kinds[:layers]
    distinct = list(dict.fromkeys(kinds))
    return [distinct[index % len(distinct)] for index in range(layers)]


def _token_id(role, default, processor):
    """The id of the token that the processor or the tokenizer has for that role, or else of a spare one."""
    tokenizer = processor.tokenizer
    for owner in (processor, tokenizer):
        if type(found := getattr(owner, f"{role}_token_id", None)) is int:
            return found
        if (spelled := str(getattr(owner, f"{role}_token", None))) in tokenizer.get_vocab():
            return tokenizer.convert_tokens_to_ids(spelled)
    if type(default) is not int or default < 0:
        return default
    if f"<|{role}|>" not in tokenizer.get_vocab():
        tokenizer.add_tokens([f"<|{role}|>"], special_tokens=True)
    return tokenizer.convert_tokens_to_ids(f"<|{role}|>")


def _quicken_rotary(values, config_class):
    """A small theta keeps every channel turning within a short prompt."""
    rope = values["rope_parameters"]
    if "rope_theta" not in rope:
        return
    rope["rope_theta"] = 100.0
    modeling = Path(inspect.getfile(config_class).replace("configuration_", "modeling_"))
    if "mrope_section" in modeling.read_text():
        if "partial_rotary_factor" in rope:
            rope["partial_rotary_factor"] = values["partial_rotary_factor"] = 0.5
        rope["mrope_section"] = [2, 1, 1] if "partial_rotary_factor" in rope else [2, 3, 3]


def _lay_over(values, changes, tokenizer):
    """An id may be given as its token, and any value as a function of the tokenizer."""
    for key, change in changes.items():
        if callable(change):
            values[key] = change(tokenizer)
        elif isinstance(change, dict) and isinstance(values.get(key), dict):
            _lay_over(values[key], change, tokenizer)
        elif isinstance(change, str) and _TOKEN_ID.fullmatch(key):
            values[key] = tokenizer.convert_tokens_to_ids(change)
        else:
            values[key] = copy.deepcopy(change)
