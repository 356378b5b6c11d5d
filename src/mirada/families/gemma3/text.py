"""Reads the config of Gemma 3's decoder."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.families.base import Layout
from mirada.families.parts.gemma.config import FULL, SLIDING, read_gemma, read_layer_types, rope_of, with_attentions
from mirada.layers.config import DecoderConfig
from mirada.output.replies import ReplyFormat

_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


class Gemma3TextLayout(Layout):
    replies = ReplyFormat(thinking=None)
    needs_bos = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.decoder = read_text(checkpoint.config)


def read_text(text: Config) -> DecoderConfig:
    text = text.over(_DEFAULTS)
    text.require("attn_logit_softcapping" not in text, "attn_logit_softcapping", "null in this family")
    text.require(not text.get("use_bidirectional_attention"), "use_bidirectional_attention", "false in this family")
    # The older spelling has a key for each theta, and its `rope_scaling` is for the full layers alone.
    full_rope = rope_of(text, FULL).over({"rope_theta": text.get("rope_theta", 1e6)})
    full_rope = full_rope.replace(text.section("rope_scaling").values)
    sliding_rope = rope_of(text, SLIDING).over({"rope_theta": text.get("rope_local_base_freq", 1e4)})

    decoder = read_gemma(text, full_rope.values)
    scale = text.positive("query_pre_attn_scalar", 256) ** -0.5
    full = dataclasses.replace(decoder.attention, scale=scale, bidirectional_images=True)
    sliding_rotary = read_gemma(text, sliding_rope.values).rotary
    sliding = dataclasses.replace(full, rotary=sliding_rotary, window=text.count("sliding_window", 4096))
    kinds = read_layer_types(text, text.count("sliding_window_pattern", 6))
    decoder = with_attentions(decoder, [full if kind == FULL else sliding for kind in kinds])
    return dataclasses.replace(decoder, norm_offset=1.0)
