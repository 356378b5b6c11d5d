"""The decoders of vision models whose positions have three axes: time, row and column."""

import dataclasses
from collections.abc import Callable, Sequence

from mirada.checkpoint.config import Config
from mirada.families.parts.text.rope import rope_section
from mirada.layers.config import AttentionConfig, DecoderConfig

AxisOrder = Callable[[Sequence[int]], tuple[int, ...]]
"""From how many frequencies each axis gets, the axis of each frequency."""


def sectioned(sections: Sequence[int]) -> tuple[int, ...]:
    """The first frequencies follow time, the next rows, and the last columns."""
    time, rows, columns = sections
    return (0,) * time + (1,) * rows + (2,) * columns


def interleaved(sections: Sequence[int]) -> tuple[int, ...]:
    """The axes take turns. Once rows or columns have had their share, their turns go to time."""
    axes = []
    for index in range(sum(sections)):
        turn, axis = divmod(index, 3)
        axes.append(axis if turn < sections[axis] else 0)
    return tuple(axes)


def on_three_axes(decoder: DecoderConfig, text: Config, order: AxisOrder, default: list[int]) -> DecoderConfig:
    """`default` is the family's `mrope_section`."""
    # The references of these families disagree on what a window means.
    windowed = any(isinstance(mixer, AttentionConfig) and mixer.window for mixer in decoder.mixers)
    text.require(not windowed, "use_sliding_window", "false in a vision model")
    rope = rope_section(text)
    pairs = len(decoder.rotary.frequencies)
    sections = rope.integers("mrope_section", default)
    valid = len(sections) == 3 and min(sections) > 0 and sum(sections) == pairs
    rope.require(valid, "mrope_section", f"three counts that add up to {pairs}")
    return decoder.with_attention(rotary=dataclasses.replace(decoder.rotary, axes=order(sections)))


def text_section(config: Config) -> Config:
    """The decoder's keys. Older files are flat, and either level may say that the embeddings are tied."""
    text = config.section("text_config") if "text_config" in config else config
    tied = config.flag("tie_word_embeddings", False) or text.flag("tie_word_embeddings", False)
    vision = config.section("vision_config")
    if "out_hidden_size" in vision and "hidden_size" in text:
        width = text.count("hidden_size")
        vision.require(vision.count("out_hidden_size") == width, "out_hidden_size", f"the text's hidden_size, {width}")
    return text.replace({"tie_word_embeddings": tied})
