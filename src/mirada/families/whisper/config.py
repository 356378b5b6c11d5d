"""Reads the config of Whisper's decoder, which attends to the encoder's output from the side."""

import dataclasses
from typing import Any

from mirada.checkpoint.config import Config
from mirada.families.parts.audio.config import WHISPER_EPS, read_whisper_mlp, read_width_and_heads
from mirada.families.parts.limits import MOST_LAYERS, bounded
from mirada.layers.config import AttentionConfig, CrossAttentionConfig, DecoderConfig, LayerConfig, SublayerNames


def read_decoder(config: Config, generation: Config) -> DecoderConfig:
    width, heads = read_width_and_heads(config, "decoder")
    both: dict[str, Any] = {
        "heads": heads,
        "kv_heads": heads,
        "head_dim": width // heads,
        "qkv_bias": True,
        "unbiased_keys": True,
        "output_bias": True,
        "output_name": "out_proj",
    }
    attention = AttentionConfig(names=SublayerNames("self_attn", "self_attn_layer_norm"), **both)
    cross_attention = CrossAttentionConfig(
        names=SublayerNames("encoder_attn", "encoder_attn_layer_norm"), context_rows=read_context_rows(config), **both
    )
    layers = [
        LayerConfig(
            mixers=(attention, dataclasses.replace(cross_attention, alignment_heads=aligning)),
            feed_forward=read_whisper_mlp(config, "decoder"),
            feed_forward_names=SublayerNames(None, "final_layer_norm"),
        )
        for aligning in _read_alignment_heads(generation, bounded(config, "decoder_layers", MOST_LAYERS, 4), heads)
    ]
    return DecoderConfig(
        vocabulary=config.count("vocab_size", 51865),
        context=config.count("max_target_positions", 448),
        width=width,
        layers=tuple(layers),
        eps=WHISPER_EPS,
        tied=config.flag("tie_word_embeddings", True),
        centred=True,
        final_norm_name="layer_norm",
        head_name="proj_out",
    )


def _read_alignment_heads(generation: Config, layers: int, heads: int) -> list[tuple[int, ...]]:
    """Those of each layer. By OpenAI's default, they are all the heads in the second half of the layers.

    That also serves if the list names a head that the model lacks, as when a distilled model has kept its teacher's.
    """
    listed = generation.get("alignment_heads")
    pairs = listed if isinstance(listed, list) else []
    found = [tuple(head for head in range(heads) if [layer, head] in pairs) for layer in range(layers)]
    if pairs and sum(map(len, found)) == len(pairs):
        return found
    return [tuple(range(heads)) if layer >= layers // 2 else () for layer in range(layers)]


def read_context_rows(config: Config) -> int:
    """The rows of the encoder's output for one window of sound."""
    return config.count("max_source_positions", 1500)
