"""Reads Ernie 4.5-VL's config: flat as it is published, or in sections as transformers writes it."""

import dataclasses

from mirada.checkpoint.config import Config
from mirada.families.parts.text.llama import read_llama
from mirada.families.parts.text.rope import rope_section
from mirada.families.parts.vision.qwen_config import read_qwen_patch, read_qwen_tower
from mirada.layers.config import ACTIVATIONS, DecoderConfig, ExpertsConfig, MlpConfig, VisionConfig

_TEXT_DEFAULTS = {
    "vocab_size": 103424,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 28,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "moe_intermediate_size": [1536, 512],
    "moe_k": 6,
    "moe_num_experts": 64,
}
_ONLY_VALUES = {
    "use_bias": False,
    "use_rmsnorm": True,
    "rope_3d": True,
    "compression_ratio": 1,
    "moe_gate": "topk",
    "moe_gate_act": "softmax",
    "moe_use_aux_free": True,
    "moe_norm_gate_logits": True,
    "moe_group_experts": False,
    "use_temporal_conv": True,
    "temporal_conv_size": 2,
}
_MARKER_IDS = {
    "image_start_token_id": 101304,
    "image_end_token_id": 101305,
    "video_start_token_id": 101306,
    "video_end_token_id": 101307,
}


def read_decoder(config: Config, video_token: bool) -> DecoderConfig:
    """`video_token` says whether frames have a token of their own, or take that of images."""
    flat = "text_config" not in config
    text = (config if flat else config.section("text_config")).over(_TEXT_DEFAULTS)
    for key, value in _ONLY_VALUES.items():
        text.require(text.get(key, value) == value, key, f"{value!r}, as no other variant is supported")
    decoder = read_llama(text)
    visual_tokens = _read_visual_tokens(config, video_token, decoder.vocabulary)
    rotary = dataclasses.replace(decoder.rotary, axes=_axes(text, decoder.attention.head_dim // 2))
    experts = _read_experts(text.over({"moe_num_shared_experts": 0 if flat else 2}), decoder, visual_tokens)
    decoder = decoder.with_attention(rotary=rotary, adjacent_pairs=True)
    decoder = decoder.with_layers(_sparse_layers(text, len(decoder.layers)), feed_forward=experts)
    return dataclasses.replace(decoder, tied=config.flag("tie_word_embeddings", True))


def _read_visual_tokens(config: Config, video_token: bool, vocabulary: int) -> frozenset[int]:
    """The ids that go to the experts for vision."""
    defaults = dict(_MARKER_IDS)
    if video_token:
        defaults["video_token_id"] = 103367
    defaults["im_patch_id" if "im_patch_id" in config else "image_token_id"] = 100295
    tokens = {key: config.count(key, default) for key, default in defaults.items()}
    for key, token in tokens.items():
        config.require(token < vocabulary, key, f"below the vocab_size, {vocabulary}")
    return frozenset(tokens.values())


def _axes(text: Config, pairs: int) -> tuple[int, ...]:
    """Rows and columns take turns, and time has the slowest frequencies."""
    rope = rope_section(text)
    rope.choice("rope_type", {"default": None})
    slow = text.count("freq_allocation", 20)
    sections = rope.integers("mrope_section", [(pairs - slow) // 2] * 2 + [slow])
    valid = len(sections) == 3 and min(sections) > 0 and sections[0] == sections[1] and sum(sections) == pairs
    rope.require(valid, "mrope_section", f"three counts that add up to {pairs}, the first two equal")
    return (1, 2) * sections[0] + (0,) * sections[2]


def _read_experts(text: Config, decoder: DecoderConfig, visual_tokens: frozenset[int]) -> ExpertsConfig:
    count, vision_count = _for_both(text, "moe_num_experts")
    text_hidden, vision_hidden = _for_both(text, "moe_intermediate_size")
    text.require(count > 0 and count == vision_count, "moe_num_experts", "above 0, and the same for text and vision")
    text.require(text_hidden > 0 and vision_hidden > 0, "moe_intermediate_size", "above 0")
    text.require(text.count("moe_k") <= count, "moe_k", f"at most the {count} experts")
    text.require(text.number("moe_norm_min", 0) <= 1e-9, "moe_norm_min", "too small to matter")
    shared = 0 if text.get("moe_num_shared_experts") == 0 else text.count("moe_num_shared_experts")
    return ExpertsConfig(
        count=count,
        per_token=text.count("moe_k"),
        hidden=text_hidden,
        activation=decoder.mlp.activation,
        renormalise=True,
        float32_router=True,
        shared_hidden=shared * text_hidden,
        second_pool=visual_tokens,
        second_hidden=vision_hidden,
    )


def _sparse_layers(text: Config, layers: int) -> frozenset[int]:
    if "mlp_layer_types" in text:
        kinds = text.get("mlp_layer_types")
        valid = isinstance(kinds, list) and len(kinds) >= layers and all(kind in ("dense", "sparse") for kind in kinds)
        text.require(valid, "mlp_layer_types", f"dense or sparse for each of the {layers} layers")
        return frozenset(index for index in range(layers) if kinds[index] == "sparse")
    step = text.count("moe_layer_interval", 1)
    text_first, vision_first = _for_both(text, "moe_layer_start_index", 1)
    text_last, vision_last = _for_both(text, "moe_layer_end_index", -1)

    def between(first: int, last: int) -> frozenset[int]:
        last = layers if last == -1 else last
        return frozenset(index for index in range(step - 1, layers, step) if first <= index <= last)

    sparse = between(text_first, text_last)
    alike = sparse == between(vision_first, vision_last)
    text.require(alike, "moe_layer_start_index", "such that text and vision have experts in the same layers")
    return sparse


def _for_both(text: Config, key: str, default: int = 0) -> tuple[int, int]:
    """For text and for vision."""
    values = text.integers(key, [default])
    text.require(len(values) in (1, 2), key, "one integer, or one for text and one for vision")
    return values[0], values[-1]


def read_vision(config: Config, processor: Config) -> VisionConfig:
    """Its `patch.frames` are those that the resampler joins. The tower sees each alone."""
    vision = config.section("vision_config")
    vision.require(vision.count("temporal_merge_size", 2) == 2, "temporal_merge_size", "2")
    width = vision.count("hidden_size", 1280)
    patch = dataclasses.replace(read_qwen_patch(vision, processor, default_size=14), frames=2)
    merge = config.count("spatial_conv_size", patch.merge)
    config.require(merge == patch.merge, "spatial_conv_size", f"the tower's spatial_merge_size, {patch.merge}")
    hidden = vision.count("intermediate_size", int(width * vision.number("mlp_ratio", 4)))
    activation = vision.choice("hidden_act", ACTIVATIONS, "quick_gelu")
    mlp = MlpConfig(hidden=hidden, activation=activation, bias=True, up="fc1", down="fc2", gate=None)
    tower = read_qwen_tower(vision, patch, width, mlp, default_depth=32)
    return dataclasses.replace(tower, eps=vision.positive("rms_norm_eps", 1e-6))
