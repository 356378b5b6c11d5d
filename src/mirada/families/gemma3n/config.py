"""Reads the configs of Gemma 3n: its own decoder, a MobileNet-V5 for pictures and a Conformer for sound."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from mirada.checkpoint.config import Config, check
from mirada.core.checks import is_int
from mirada.families.limits import MOST_LAYERS, bounded
from mirada.families.llama import config as llama
from mirada.families.llama.rope import plain_frequencies, read_theta
from mirada.layers.config import ACTIVATIONS, DecoderConfig, RotaryConfig

FULL, SLIDING = "full_attention", "sliding_attention"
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
}


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    window: int
    """0 for full attention."""
    cache: int
    """The layer whose keys and values it reads: itself, or an earlier one."""
    hidden: int
    cutoff: float | None
    """How many standard deviations above its row's mean a gate must be to count."""


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    decoder: DecoderConfig
    """Its rotary is that of the layers with full attention."""
    sliding_rotary: RotaryConfig
    layers: tuple[LayerConfig, ...]
    streams: int
    scales_output: bool
    laurel_rank: int
    extra_vocabulary: int
    extra_width: int
    """The size of the per-layer embeddings."""
    logit_cap: float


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
    activation = text.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    text.require(activation == "gelu_tanh", "hidden_activation", "gelu_pytorch_tanh in this family")
    text.require(text.get("altup_active_idx", 0) == 0, "altup_active_idx", "0")
    scaling = text.section("rope_scaling")
    text.require(scaling.get("rope_type", scaling.get("type", "default")) == "default", "rope_scaling", "null")
    layers = _read_layers(text)
    usual = {
        "intermediate_size": max(layer.hidden for layer in layers),
        "hidden_act": "gelu_pytorch_tanh",
        "rope_parameters": {"rope_theta": _theta(text, FULL, "rope_theta", 1e6)},
        "rope_scaling": None,
    }
    decoder = llama.read_decoder(Config({**text.values, **usual}, text.path))
    local = plain_frequencies(_theta(text, SLIDING, "rope_local_base_freq", 1e4), decoder.head_dim)
    return TextConfig(
        decoder=decoder,
        sliding_rotary=RotaryConfig(frequencies=tuple(local.tolist()), axes=decoder.rotary.axes),
        layers=layers,
        streams=text.count("altup_num_inputs", 4),
        scales_output=text.flag("altup_correct_scale", True),
        laurel_rank=text.count("laurel_rank", 64),
        extra_vocabulary=text.count("vocab_size_per_layer_input", 262_144),
        extra_width=text.count("hidden_size_per_layer_input", 256),
        logit_cap=text.positive("final_logit_softcapping", 30.0),
    )


def _theta(text: Config, kind: str, old_key: str, default: float) -> float:
    sections = text.section("rope_parameters")
    text.require(sections.values.keys() <= {FULL, SLIDING}, "rope_parameters", f"keyed by {FULL} and {SLIDING}")
    rope = sections.section(kind)
    rope.require(rope.get("rope_type", rope.get("type", "default")) == "default", "rope_type", "default in this family")
    return read_theta(rope, "rope_theta", read_theta(text, old_key, default))


def _read_layers(text: Config) -> tuple[LayerConfig, ...]:
    count, shared = bounded(text, "num_hidden_layers", MOST_LAYERS), text.get("num_kv_shared_layers", 15)
    check.integer(text.path + "num_kv_shared_layers", shared, 0, count - 1)

    def each(key: str, default: Any) -> list[Any]:
        values = value if isinstance(value := text.get(key, default), list) else [value] * count
        text.require(len(values) == count, key, f"one value for each of the {count} layers")
        return values

    kinds = each("layer_types", [SLIDING if (index + 1) % 5 else FULL for index in range(count)])
    text.require(all(kind in (FULL, SLIDING) for kind in kinds), "layer_types", f"{FULL} or {SLIDING}")
    last_owner = {kind: index for index, kind in enumerate(kinds[: count - shared])}
    text.require(last_owner.keys() == set(kinds), "num_kv_shared_layers", "few enough to leave a layer of each type")
    sizes = each("intermediate_size", 16_384)
    text.require(all(is_int(size) and size > 0 for size in sizes), "intermediate_size", "positive integers")
    sparsities = each("activation_sparsity_pattern", [0.95 * (index < 10 < count) for index in range(count)])
    fractions = all(isinstance(share, int | float) and 0 <= share < 1 for share in sparsities)
    text.require(fractions, "activation_sparsity_pattern", "numbers from 0 to below 1")
    return tuple(
        LayerConfig(
            window=text.count("sliding_window", 512) * (kind == SLIDING),
            cache=index if index < count - shared else last_owner[kind],
            hidden=size,
            cutoff=NormalDist().inv_cdf(sparsity) if sparsity else None,
        )
        for index, (kind, size, sparsity) in enumerate(zip(kinds, sizes, sparsities, strict=True))
    )


def read_embedders(config: Config, vocabulary: int) -> tuple[EmbedderConfig, EmbedderConfig]:
    """For pictures and for sound. Their ids follow each other, and end the vocabulary."""

    def read(part: str, width: int, first: int, end: int) -> EmbedderConfig:
        section = config.section(f"{part}_config")
        ids, size = range(section.count("vocab_offset", first), end), section.count("vocab_size", 128)
        section.require(0 < len(ids) <= size, "vocab_offset", f"from 1 to {size} below {end}")
        width, eps = section.count("hidden_size", width), section.positive("rms_norm_eps", 1e-6)
        return EmbedderConfig(name=f"embed_{part}", width=width, eps=eps, vocabulary=size, ids=ids)

    audio = read("audio", 1536, 262_272, vocabulary)
    return read("vision", VISION_WIDTH, 262_144, audio.ids.start), audio


def read_mobilenet(config: Config) -> MobileNetConfig:
    vision, known = config.section("vision_config"), "mobilenetv5_300m_enc"
    vision.require(vision.get("architecture", known) == known, "architecture", known)
    vision.require(vision.count("hidden_size", VISION_WIDTH) == VISION_WIDTH, "hidden_size", str(VISION_WIDTH))
    arguments, names = vision.section("model_args"), ("channel_multiplier", "msfa_output_resolution")
    vision.require(arguments.values.keys() <= set(names), "model_args", "no more than " + " and ".join(names))
    side, tokens = arguments.count("msfa_output_resolution", 16), "vision_soft_tokens_per_image"
    config.require(config.count(tokens, 256) == side**2, tokens, f"the tower's {side**2}")
    return MobileNetConfig(channel_multiplier=arguments.positive("channel_multiplier", 1.0), side=side)


def read_conformer(config: Config, frames: int) -> ConformerConfig:
    """`frames` are the most that a unit has."""
    audio = config.section("audio_config")
    fixed = {"sscp_conv_kernel_size": [[3, 3]] * 2, "sscp_conv_stride_size": [[2, 2]] * 2}
    for key, value in (fixed | {"conf_attention_context_right": 0}).items():
        audio.require(audio.get(key, value) == value, key, str(value))
    channels = audio.integers("sscp_conv_channel_size", [128, 32])
    audio.require(len(channels) == 2 and min(channels) > 0, "sscp_conv_channel_size", "two positive integers")
    width, heads = audio.count("hidden_size", 1536), audio.count("conf_num_attention_heads", 8)
    audio.require(width % heads == width % 2 == 0, "hidden_size", f"even, and a multiple of the {heads} heads")
    reduction, tokens = audio.count("conf_reduction_factor", 4), config.count("audio_soft_tokens_per_image", 188)
    needed = -(-frames // (4 * reduction))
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
