"""Rotary frequencies from a config, in either spelling, with the usual ways of stretching the context."""

import math

import numpy as np

from mirada.checkpoint.config import Config
from mirada.core.prompt import Floats
from mirada.layers.config import RotaryConfig

_KINDS = {"default": "default", "mrope": "default", "linear": "linear", "llama3": "llama3", "yarn": "yarn"}


def rope_section(config: Config) -> Config:
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    theta = config.section("rope_parameters").get("rope_theta", config.get("rope_theta"))
    return rope.over({"rope_type": rope.get("type", "default"), "rope_theta": theta})


def read_theta(config: Config, key: str, default: float | None = None) -> float:
    config.require(1 < (theta := config.number(key, default)) < 1e38, key, "above 1, and within float32")
    return theta


def plain_frequencies(theta: float, channels: int) -> Floats:
    """Rounded to float32 at the same points as in the reference: an angle multiplies the error by the position."""
    exponents = np.arange(0, channels, 2, dtype=np.float32) / np.float32(channels)
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))


def read_rotary(config: Config, head_dim: int) -> tuple[RotaryConfig, int]:
    """The rotary, on one axis, and the context that it reaches."""
    rope, context = rope_section(config), config.count("max_position_embeddings")
    theta, kind = read_theta(rope, "rope_theta"), rope.choice("rope_type", _KINDS)
    frequencies, gain = plain_frequencies(theta, head_dim), 1.0
    if kind != "default":
        factor, trained = rope.number("factor"), rope.count("original_max_position_embeddings", context)
        rope.require(factor >= 1, "factor", "at least 1")
        slowed = np.ones_like(frequencies)  # how far each frequency goes toward being divided by the factor
        if kind == "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            rope.require(high > low, "high_freq_factor", "above low_freq_factor")
            slowed[:] = 1 - np.clip((trained * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
        elif kind == "yarn":
            slowed, gain = _yarn(rope, theta, head_dim, factor, trained)
            context = max(context, int(trained * factor))
        frequencies = frequencies / factor * slowed + frequencies * (1 - slowed)
    return RotaryConfig(frequencies=tuple(frequencies.tolist()), axes=(0,) * len(frequencies), gain=gain), context


def _yarn(rope: Config, theta: float, head_dim: int, factor: float, trained: int) -> tuple[Floats, float]:
    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(theta))

    rope.require("mscale" not in rope, "mscale", "absent, as that variant of YaRN is not supported")
    first, last = pair_that_turns(rope.positive("beta_fast", 32)), pair_that_turns(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    ramp = (np.arange(head_dim // 2, dtype=np.float32) - first) / max(last - first, 0.001)
    return np.clip(ramp, 0, 1), rope.number("attention_factor", 0.1 * math.log(factor) + 1)
