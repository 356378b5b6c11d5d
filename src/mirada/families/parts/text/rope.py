"""Rotary frequencies from a config, in either spelling, with the usual ways of stretching the context."""

import math

import numpy as np

from mirada.checkpoint.config import Config
from mirada.core.prompt import Floats
from mirada.layers.config import RotaryConfig

_KINDS = {"default": "default", "mrope": "default", "linear": "linear", "llama3": "llama3", "yarn": "yarn"}


def rope_section(config: Config) -> Config:
    """The rotary's settings, with `rope_type` and `rope_theta` wherever the file keeps them."""
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    theta = config.section("rope_parameters").get("rope_theta", config.get("rope_theta"))
    return rope.over({"rope_type": rope.get("type", "default"), "rope_theta": theta})


def read_theta(config: Config, key: str, default: float | None = None) -> float:
    theta = config.number(key, default)
    config.require(1 < theta < 1e38, key, "above 1, and within float32")
    return theta


def plain_frequencies(theta: float, channels: int) -> Floats:
    """They are rounded to float32 at the same points as in the reference, since a position multiplies any error."""
    exponents = np.arange(0, channels, 2, dtype=np.float32) / np.float32(channels)
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))


def read_rotary(config: Config, head_dim: int) -> tuple[RotaryConfig, int]:
    """The rotary, on one axis, and the context that it reaches."""
    rope = rope_section(config)
    context = config.count("max_position_embeddings")
    theta = read_theta(rope, "rope_theta")
    kind = rope.choice("rope_type", _KINDS)
    frequencies = plain_frequencies(theta, head_dim)
    if kind == "default":
        return _on_one_axis(frequencies), context

    factor = rope.number("factor")
    trained_context = rope.count("original_max_position_embeddings", context)
    rope.require(1 <= factor < 1e38, "factor", "at least 1, and within float32")
    gain = 1.0
    # A ramp says how far each frequency goes toward being divided by the factor, from 0 to 1.
    if kind == "linear":
        ramp = np.ones_like(frequencies)
    elif kind == "llama3":
        ramp = _llama3_ramp(rope, frequencies, trained_context)
    else:
        ramp = _yarn_ramp(rope, theta, head_dim, trained_context)
        gain = rope.number("attention_factor", 0.1 * math.log(factor) + 1)
        context = max(context, int(trained_context * factor))
    return _on_one_axis(frequencies / factor * ramp + frequencies * (1 - ramp), gain), context


def _on_one_axis(frequencies: Floats, gain: float = 1.0) -> RotaryConfig:
    return RotaryConfig(frequencies=tuple(frequencies.tolist()), axes=(0,) * len(frequencies), gain=gain)


def _llama3_ramp(rope: Config, frequencies: Floats, trained_context: int) -> Floats:
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    rope.require(high > low, "high_freq_factor", "above low_freq_factor")
    turns = trained_context * frequencies / (2 * math.pi)
    return (1 - np.clip((turns - low) / (high - low), 0, 1)).astype(np.float32)


def _yarn_ramp(rope: Config, theta: float, head_dim: int, trained_context: int) -> Floats:
    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(trained_context / (times * 2 * math.pi)) / (2 * math.log(theta))

    rope.require("mscale" not in rope, "mscale", "absent, as that variant of YaRN is not supported")
    first = pair_that_turns(rope.positive("beta_fast", 32))
    last = pair_that_turns(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_dim - 1)
    ramp = (np.arange(head_dim // 2, dtype=np.float32) - first) / max(last - first, 0.001)
    return np.clip(ramp, 0, 1)
