"""Reads the config of Gemma 4's decoder, in all its sizes."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.checkpoint.config import Config, check
from mirada.checkpoint.files import Checkpoint
from mirada.families.base import Layout
from mirada.families.parts.gemma.config import (
    FULL,
    SLIDING,
    PerLayerConfig,
    read_gemma,
    read_layer_types,
    rope_of,
    share_caches,
    with_attentions,
)
from mirada.families.parts.limits import MOST_CHANNELS, bounded
from mirada.layers.config import AttentionConfig, DecoderConfig, ExpertsConfig, MlpConfig, RotaryConfig
from mirada.output.replies.format import GEMMA4_REPLIES

_DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
_UNIFIED_DEFAULTS = {"max_position_embeddings": 262_144, "sliding_window": 1024}
_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")


@dataclass(frozen=True, kw_only=True)
class Gemma4DecoderConfig:
    decoder: DecoderConfig
    """In a layer with experts, their `shared_hidden` is the width of the dense MLP beside them."""
    per_layer: PerLayerConfig | None


class Gemma4TextLayout(Layout):
    replies = GEMMA4_REPLIES
    needs_bos = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.text = read_text(checkpoint.config)
        self.decoder = self.text.decoder


def read_text(text: Config, media_ids: Sequence[int] = ()) -> Gemma4DecoderConfig:
    """`media_ids` are the tokens whose rows the encoders fill."""
    if text.get("model_type") == "gemma4_unified_text":
        text = _as_unified(text)
    text = text.over(_DEFAULTS)
    kinds = read_layer_types(text, 6)
    kinds[-1] = FULL  # The reference makes it so, whatever the config says.
    changes = _read_layer_changes(text, kinds)
    attentions = [_read_attention(text.replace(own), kind) for own, kind in zip(changes, kinds, strict=True)]
    attentions = share_caches(text, kinds, attentions)
    decoder = with_attentions(read_gemma(text, {}), attentions)

    mlp = decoder.mlp
    decoder = decoder.with_layers(feed_forward=_read_feed_forward(text, mlp))
    if text.flag("use_double_wide_mlp", False):
        sharing = {index for index, attention in enumerate(attentions) if attention.shares_cache_of is not None}
        wide = dataclasses.replace(mlp, hidden=2 * mlp.hidden)
        decoder = decoder.with_layers(sharing, feed_forward=_read_feed_forward(text, wide))
    return Gemma4DecoderConfig(decoder=decoder, per_layer=_read_per_layer(text, media_ids))


def _as_unified(text: Config) -> Config:
    """The 12B's class has other defaults, and neither experts nor per-layer embeddings."""
    images = text.values.get("use_bidirectional_attention", "vision")  # Here null is not the default.
    fixed = {"use_bidirectional_attention": images, "hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return text.over(_UNIFIED_DEFAULTS).replace(fixed)


def _read_layer_changes(text: Config, kinds: Sequence[str]) -> list[Mapping[str, Any]]:
    """For each layer, the keys in which it departs from the config. Published files have keys for all full layers."""
    if "per_layer_config" not in text.values:
        full = {"head_dim": bounded(text, "global_head_dim", MOST_CHANNELS)}
        if text.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in text:
            full["num_key_value_heads"] = text.count("num_global_key_value_heads")
        return [full if kind == FULL else {} for kind in kinds]
    listed = text.section("per_layer_config")
    changes: list[Mapping[str, Any]] = [{} for _ in kinds]
    for key in listed.values:
        is_layer = key.isascii() and key.isdigit() and len(key) < 10 and int(key) < len(kinds)
        text.require(is_layer, "per_layer_config", f"keyed by the numbers of the {len(kinds)} layers")
        own = listed.section(key).values
        listed.require(own.keys() <= set(_PER_LAYER_KEYS), key, "no more than " + " and ".join(_PER_LAYER_KEYS))
        changes[int(key)] = own
    return changes


def _read_attention(layer: Config, kind: str) -> AttentionConfig:
    images = layer.get("use_bidirectional_attention")
    layer.require(images in (None, "vision"), "use_bidirectional_attention", "null or vision in this family")
    rope = rope_of(layer, kind)
    rope.require("rope_theta" in rope, "rope_theta", "a number")
    one_layer = layer.replace({"num_hidden_layers": 1})
    if rope.get("rope_type") == "proportional":
        attention = read_gemma(one_layer, {"rope_theta": rope.get("rope_theta")}).attention
        assert attention.rotary is not None
        attention = dataclasses.replace(attention, rotary=_proportional(attention.rotary, rope))
    else:
        attention = read_gemma(one_layer, rope.values).attention
    attention = dataclasses.replace(attention, scale=1.0, value_norm=True)
    if kind == FULL:
        return dataclasses.replace(attention, values_from_keys=layer.flag("attention_k_eq_v", False))
    return dataclasses.replace(attention, window=layer.count("sliding_window"), bidirectional_images=bool(images))


def _proportional(plain: RotaryConfig, rope: Config) -> RotaryConfig:
    """Channels are paired across the whole head, and the slower pairs stand still."""
    share = rope.positive("partial_rotary_factor", 1.0)
    rope.require(share <= 1, "partial_rotary_factor", "at most 1")
    factor = rope.number("factor", 1.0)
    rope.require(factor >= 1, "factor", "at least 1")
    pairs = len(plain.frequencies)
    turning = [frequency / factor for frequency in plain.frequencies[: int(share * pairs)]]
    return dataclasses.replace(plain, frequencies=(*turning, *[0.0] * (pairs - len(turning))))


def _read_feed_forward(text: Config, mlp: MlpConfig) -> MlpConfig | ExpertsConfig:
    if not text.flag("enable_moe_block", False):
        return mlp
    count = text.count("num_experts")
    return ExpertsConfig(
        count=count,
        per_token=bounded(text, "top_k_experts", count),
        hidden=text.count("moe_intermediate_size"),
        activation=mlp.activation,
        renormalise=True,
        shared_hidden=mlp.hidden,
    )


def _read_per_layer(text: Config, media_ids: Sequence[int]) -> PerLayerConfig | None:
    if text.get("hidden_size_per_layer_input") == 0:
        return None
    vocabulary = text.count("vocab_size_per_layer_input", 262_144)
    pad_id = text.get("pad_token_id", 0)
    check.integer(text.path + "pad_token_id", pad_id, 0, vocabulary - 1)
    width = text.count("hidden_size_per_layer_input", 256)
    return PerLayerConfig(vocabulary=vocabulary, width=width, blank_ids=tuple(media_ids), blank_row=pad_id)
