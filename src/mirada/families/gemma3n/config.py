"""Reads the configs of Gemma 3n: its decoder, a MobileNet-V5 for pictures and a Conformer for sound."""

import dataclasses
import math
from dataclasses import dataclass
from statistics import NormalDist

from mirada.checkpoint.config import Config
from mirada.core.checks import is_int
from mirada.families.parts.gemma.config import (
    FULL,
    SLIDING,
    PerLayerConfig,
    for_each_layer,
    read_gemma,
    read_layer_types,
    rope_of,
    share_caches,
    with_attentions,
)
from mirada.families.parts.text.rope import read_theta
from mirada.layers.config import AttentionConfig, DecoderConfig

VISION_WIDTH = 2048
_TEXT_DEFAULTS = {
    "vocab_size": 262_400,
    "hidden_size": 2048,
    "num_hidden_layers": 35,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": True,
    "num_kv_shared_layers": 15,
    "final_logit_softcapping": 30.0,
}


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    decoder: DecoderConfig
    cutoffs: tuple[float | None, ...]
    """For each layer with a sparse MLP: how many standard deviations above its row's mean a gate must be to count."""
    streams: int
    scales_output: bool
    laurel_rank: int
    per_layer: PerLayerConfig


@dataclass(frozen=True, kw_only=True)
class EmbedderConfig:
    """What brings a tower's output, and the markers in a vocabulary of its own, to the decoder's width."""

    name: str
    width: int
    eps: float
    vocabulary: int
    ids: range
    """The tokens that it embeds."""


@dataclass(frozen=True, kw_only=True)
class MobileNetConfig:
    channel_multiplier: float
    side: int
    """Of the square of tokens."""


@dataclass(frozen=True, kw_only=True)
class ConformerConfig:
    bands: int
    channels: tuple[int, ...]
    """Of the two convolutions that each halve time and frequency."""
    channel_eps: float
    layers: int
    width: int
    heads: int
    eps: float
    span: int
    """How many of the latest frames a frame attends to, itself included."""
    logit_cap: float
    kernel: int
    clip: float
    residual_weight: float
    reduction: int
    tokens: int


def read_text(text: Config) -> TextConfig:
    text = text.over(_TEXT_DEFAULTS)
    text.require(text.get("altup_active_idx", 0) == 0, "altup_active_idx", "0")
    scaling = text.section("rope_scaling")
    text.require(scaling.get("rope_type", scaling.get("type", "default")) == "default", "rope_scaling", "null")
    sizes = for_each_layer(text, "intermediate_size", 16_384)
    text.require(all(is_int(size) and size > 0 for size in sizes), "intermediate_size", "positive integers")
    text = text.replace({"intermediate_size": max(sizes)})
    decoder = read_gemma(text, _read_rope(text, FULL, "rope_theta", 1e6))
    decoder = with_attentions(decoder, _read_attention(text, decoder))
    for index, size in enumerate(sizes):
        decoder = decoder.with_layers({index}, feed_forward=dataclasses.replace(decoder.mlp, hidden=size))
    per_layer = PerLayerConfig(
        vocabulary=text.count("vocab_size_per_layer_input", 262_144),
        width=text.count("hidden_size_per_layer_input", 256),
    )
    return TextConfig(
        decoder=decoder,
        cutoffs=_read_cutoffs(text, len(sizes)),
        streams=text.count("altup_num_inputs", 4),
        scales_output=text.flag("altup_correct_scale", True),
        laurel_rank=text.count("laurel_rank", 64),
        per_layer=per_layer,
    )


def _read_rope(text: Config, kind: str, old_key: str, default: float) -> dict[str, float]:
    rope = rope_of(text, kind)
    rope.require(rope.get("rope_type", rope.get("type", "default")) == "default", "rope_type", "default in this family")
    return {"rope_theta": read_theta(rope, "rope_theta", read_theta(text, old_key, default))}


def _read_attention(text: Config, decoder: DecoderConfig) -> list[AttentionConfig]:
    """One for each layer."""
    full = dataclasses.replace(decoder.attention, scale=1.0, value_norm=True)
    rotary = read_gemma(text, _read_rope(text, SLIDING, "rope_local_base_freq", 1e4)).rotary
    sliding = dataclasses.replace(full, rotary=rotary, window=text.count("sliding_window", 512))
    kinds = read_layer_types(text, 5)
    return share_caches(text, kinds, [full if kind == FULL else sliding for kind in kinds])


def _read_cutoffs(text: Config, count: int) -> tuple[float | None, ...]:
    usual = [0.95] * 10 + [0.0] * (count - 10) if count > 10 else 0.0
    sparsities = for_each_layer(text, "activation_sparsity_pattern", usual)
    fractions = all(isinstance(share, int | float) and 0 <= share < 1 for share in sparsities)
    text.require(fractions, "activation_sparsity_pattern", "numbers from 0 to below 1")
    return tuple(NormalDist().inv_cdf(sparsity) if sparsity else None for sparsity in sparsities)


def read_embedders(config: Config, vocabulary: int) -> tuple[EmbedderConfig, EmbedderConfig]:
    """For pictures and for sound. Their ids follow each other, and end the vocabulary."""

    def read(part: str, width: int, first: int, end: int) -> EmbedderConfig:
        section = config.section(f"{part}_config")
        ids = range(section.count("vocab_offset", first), end)
        size = section.count("vocab_size", 128)
        section.require(0 < len(ids) <= size, "vocab_offset", f"from 1 to {size} below {end}")
        width = section.count("hidden_size", width)
        eps = section.positive("rms_norm_eps", 1e-6)
        return EmbedderConfig(name=f"embed_{part}", width=width, eps=eps, vocabulary=size, ids=ids)

    audio = read("audio", 1536, 262_272, vocabulary)
    return read("vision", VISION_WIDTH, 262_144, audio.ids.start), audio


def read_mobilenet(config: Config) -> MobileNetConfig:
    vision = config.section("vision_config")
    known = "mobilenetv5_300m_enc"
    vision.require(vision.get("architecture", known) == known, "architecture", known)
    vision.require(vision.count("hidden_size", VISION_WIDTH) == VISION_WIDTH, "hidden_size", str(VISION_WIDTH))
    arguments = vision.section("model_args")
    names = ("channel_multiplier", "msfa_output_resolution")
    vision.require(arguments.values.keys() <= set(names), "model_args", "no more than " + " and ".join(names))
    side = arguments.count("msfa_output_resolution", 16)
    key = "vision_soft_tokens_per_image"
    config.require(config.count(key, 256) == side**2, key, f"the tower's {side**2}")
    return MobileNetConfig(channel_multiplier=arguments.positive("channel_multiplier", 1.0), side=side)


def read_conformer(config: Config, frames: int) -> ConformerConfig:
    """`frames` are the most that a unit has."""
    audio = config.section("audio_config")
    fixed = {"sscp_conv_kernel_size": [[3, 3]] * 2, "sscp_conv_stride_size": [[2, 2]] * 2}
    for key, value in (fixed | {"conf_attention_context_right": 0}).items():
        audio.require(audio.get(key, value) == value, key, str(value))
    channels = audio.integers("sscp_conv_channel_size", [128, 32])
    audio.require(len(channels) == 2 and min(channels) > 0, "sscp_conv_channel_size", "two positive integers")
    width = audio.count("hidden_size", 1536)
    heads = audio.count("conf_num_attention_heads", 8)
    audio.require(width % heads == 0 and width % 2 == 0, "hidden_size", f"even, and a multiple of the {heads} heads")
    reduction = audio.count("conf_reduction_factor", 4)
    tokens = config.count("audio_soft_tokens_per_image", 188)
    needed = math.ceil(frames / (4 * reduction))
    config.require(tokens >= needed, "audio_soft_tokens_per_image", f"at least the {needed} that 30 s give")
    return ConformerConfig(
        bands=audio.count("input_feat_size", 128),
        channels=channels,
        channel_eps=audio.positive("sscp_conv_group_norm_eps", 1e-3),
        layers=audio.count("conf_num_hidden_layers", 12),
        width=width,
        heads=heads,
        eps=audio.positive("rms_norm_eps", 1e-6),
        span=audio.count("conf_attention_context_left", 13),
        logit_cap=audio.positive("conf_attention_logit_cap", 50.0),
        kernel=audio.count("conf_conv_kernel_size", 5),
        clip=audio.positive("gradient_clipping", 1e10),
        residual_weight=audio.number("conf_residual_weight", 0.5),
        reduction=reduction,
        tokens=tokens,
    )
