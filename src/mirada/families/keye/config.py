"""Reads the config of Keye-VL-1.5's decoder: Qwen3, with positions on three axes."""

from mirada.checkpoint.config import Config
from mirada.families.parts.text.mrope import on_three_axes, sectioned, text_section
from mirada.families.parts.text.qwen import QWEN2_VL_DEFAULTS, QWEN2_VL_SECTIONS, read_qwen3
from mirada.layers.config import DecoderConfig


def read_decoder(config: Config) -> DecoderConfig:
    text = text_section(config).over(QWEN2_VL_DEFAULTS)
    return on_three_axes(read_qwen3(text), text, sectioned, QWEN2_VL_SECTIONS)
