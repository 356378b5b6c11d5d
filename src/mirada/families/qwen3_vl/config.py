"""Reads the config of Qwen3-VL's decoder, dense or with experts."""

from mirada.checkpoint.config import Config
from mirada.families.parts.text.mrope import interleaved, on_three_axes, text_section
from mirada.families.parts.text.qwen import QWEN3_VL_SECTIONS, read_qwen3, read_qwen3_moe
from mirada.layers.config import DecoderConfig

_TEXT_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_MOE_DEFAULTS = {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def read_decoder(config: Config, experts: bool) -> DecoderConfig:
    text = text_section(config).over(_TEXT_DEFAULTS)
    if experts:
        # The reference renormalises the router's weights, whatever the config says.
        decoder = read_qwen3_moe(text.over(_MOE_DEFAULTS).replace({"norm_topk_prob": True}))
    else:
        decoder = read_qwen3(text)
    return on_three_axes(decoder, text, interleaved, QWEN3_VL_SECTIONS)
