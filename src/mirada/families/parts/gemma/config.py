"""Reads what all Gemma decoders have: sliding and full layers, with a norm on each side of a sublayer."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.checkpoint.config import Config, check
from mirada.families.parts.limits import MOST_LAYERS, bounded
from mirada.families.parts.text.llama import read_llama
from mirada.layers.config import ACTIVATIONS, AttentionConfig, DecoderConfig, LayerConfig, SublayerNames

FULL = "full_attention"
SLIDING = "sliding_attention"
_ATTENTION_NAMES = SublayerNames("self_attn", "input_layernorm", "post_attention_layernorm")
_MLP_NAMES = SublayerNames("mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm")


@dataclass(frozen=True, kw_only=True)
class PerLayerConfig:
    """The embedding that each layer has of a token, beside the one that they share."""

    vocabulary: int
    width: int
    blank_ids: tuple[int, ...] = ()
    blank_row: int = 0
    """Those tokens, and all that the table has no row for, are looked up in this row."""


def read_gemma(text: Config, rope: Mapping[str, Any]) -> DecoderConfig:
    """A decoder whose layers all have full attention with this rotary."""
    activation = text.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    text.require(activation == "gelu_tanh", "hidden_activation", "gelu_pytorch_tanh in this family")
    as_llama = {
        "hidden_act": "gelu_pytorch_tanh",
        "mlp_bias": False,
        "rope_parameters": dict(rope),
        "rope_scaling": None,
    }
    llama = read_llama(text.replace(as_llama))
    cap = text.positive("final_logit_softcapping") if "final_logit_softcapping" in text else None
    decoder = dataclasses.replace(llama, embedding_scale=math.sqrt(llama.width), logit_cap=cap)
    return decoder.with_attention(names=_ATTENTION_NAMES, qk_norm=True).with_layers(feed_forward_names=_MLP_NAMES)


def rope_of(text: Config, kind: str) -> Config:
    """The rotary's settings for the layers of one type."""
    sections = text.section("rope_parameters")
    text.require(sections.values.keys() <= {FULL, SLIDING}, "rope_parameters", f"keyed by {FULL} and {SLIDING}")
    return sections.section(kind)


def for_each_layer(text: Config, key: str, default: Any) -> list[Any]:
    """A single value stands for all layers."""
    count = bounded(text, "num_hidden_layers", MOST_LAYERS)
    value = text.get(key, default)
    values = value if isinstance(value, list) else [value] * count
    text.require(len(values) == count, key, f"one value for each of the {count} layers")
    return values


def read_layer_types(text: Config, period: int) -> list[str]:
    """Unless the config lists them, the last of every `period` layers has full attention."""
    count = bounded(text, "num_hidden_layers", MOST_LAYERS)
    usual = [SLIDING if (index + 1) % period else FULL for index in range(count)]
    kinds = for_each_layer(text, "layer_types", usual)
    text.require(all(kind in (FULL, SLIDING) for kind in kinds), "layer_types", f"{FULL} or {SLIDING}")
    return list(kinds)


def share_caches(text: Config, kinds: Sequence[str], attentions: Sequence[AttentionConfig]) -> list[AttentionConfig]:
    """The last layers have no cache, and read that of the last earlier layer of their type."""
    key = "num_kv_shared_layers"
    shared = text.get(key, 0)
    check.integer(text.path + key, shared, 0, len(kinds) - 1)
    first_sharing = len(kinds) - shared
    last_owner = {kind: index for index, kind in enumerate(kinds[:first_sharing])}
    text.require(last_owner.keys() == set(kinds), key, "few enough to leave a layer of each type")
    result = list(attentions)
    for index in range(first_sharing, len(kinds)):
        owner = last_owner[kinds[index]]
        text.require(attentions[index] == attentions[owner], key, "0 where layers of one type differ in their heads")
        result[index] = dataclasses.replace(attentions[owner], shares_cache_of=owner)
    return result


def with_attentions(decoder: DecoderConfig, attentions: Sequence[AttentionConfig]) -> DecoderConfig:
    """A copy in which each layer has its own of these."""
    layers: list[LayerConfig] = []
    for layer, attention in zip(decoder.layers, attentions, strict=True):
        layers.append(dataclasses.replace(layer, mixers=(attention,)))
    return dataclasses.replace(decoder, layers=tuple(layers))
