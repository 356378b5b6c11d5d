"""The Qwen families. A picture is 4 to 64 tokens, each 28 pixels a side, or 32 from Qwen3-VL on."""

import functools
import re

import torch
import transformers

from tests.tiny.replies import REPLY_TOKENS, with_tools
from tests.tiny.shared import (
    CHATML,
    CHATML_TOKENS,
    HIDDEN,
    Recipe,
    byte_tokenizer,
    edit_json,
    old_config,
    template,
    text_config,
)

MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
CHAT = template(*CHATML, **{kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")})
CONTEXT = {"max_position_embeddings": 8192}
QWEN3 = {"head_dim": 32}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}

SECTIONED = {"rope": {"mrope_section": [2, 3, 3]}}
INTERLEAVED = {"rope": {"mrope_section": [7, 5, 4], "mrope_interleaved": True}, "num_hidden_layers": 4}
TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": HIDDEN}
QWEN2_TOWER = {"depth": 2, "embed_dim": 32, "num_heads": 2, "hidden_size": HIDDEN}
QWEN25_TOWER = TOWER | {"depth": 3, "window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
QWEN3_TOWER = TOWER | {"depth": 4, "num_position_embeddings": 36, "deepstack_visual_indexes": [0, 2]}


def _tokenizer(thinking):
    tokenizer = byte_tokenizer([*CHATML_TOKENS, *MARKS.values()], eos_token="<|im_end|>", pad_token="<|endoftext|>")
    if thinking:
        tokenizer.add_tokens(REPLY_TOKENS)  # not special, as in the published vocabularies
    return tokenizer


def language_model(name, base, thinking=None, **changes):
    """`thinking` is "hybrid", "always" or "never". Any of them gives a template that also has a place for tools."""
    tokenizer = _tokenizer(thinking)
    tokenizer.chat_template = with_tools(thinking) if thinking else template(*CHATML)
    model_class = getattr(transformers, f"{name}ForCausalLM")
    return model_class(model_class.config_class(**text_config(tokenizer, **CONTEXT | base | changes))), tokenizer


def vision_model(
    name,
    base,
    tower,
    tie_word_embeddings=False,
    vision=None,
    image_processor=None,
    video_processor=None,
    thinking=None,
    **changes,
):
    """`changes` are to the text config, and `vision` and the two processors to theirs."""
    tokenizer = _tokenizer(thinking)
    config = getattr(transformers, f"{name}Config")(
        text_config=text_config(tokenizer, **CONTEXT | base | changes),
        vision_config=tower | (vision or {}),
        tie_word_embeddings=tie_word_embeddings,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in MARKS.items()},
    )
    if name.startswith("Qwen2"):
        image = video = {"size": budget(28, 64)}
        video_class, processor_class = transformers.Qwen2VLVideoProcessor, getattr(transformers, f"{name}Processor")
    else:
        image = {"size": budget(32, 64), "patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        video = {"size": budget(32, 512)}
        video_class, processor_class = transformers.Qwen3VLVideoProcessor, transformers.Qwen3VLProcessor
    processor = processor_class(
        image_processor=transformers.Qwen2VLImageProcessorPil(**image | (image_processor or {})),
        video_processor=video_class(**video | (video_processor or {})),
        tokenizer=tokenizer,
        chat_template=with_tools(thinking) if thinking else CHAT,
    )
    return getattr(transformers, f"{name}ForConditionalGeneration")(config), processor


def budget(side, most_tokens):
    return {"shortest_edge": 4 * side**2, "longest_edge": most_tokens * side**2}


def published_config(folder, flat=False):
    """Also `num_experts` for `num_local_experts`, and if `flat`, the text's keys at the top level."""

    def respell(config):
        text = config.get("text_config", config)
        if "num_local_experts" in text:
            text["num_experts"] = text.pop("num_local_experts")
        text.pop("layer_types", None)
        config.get("vision_config", {}).pop("rope_parameters", None)
        if flat:
            if text["rope_scaling"]["rope_type"] == "default":
                text["rope_scaling"] = {"type": "mrope", "mrope_section": text["rope_scaling"]["mrope_section"]}
            config.update(config.pop("text_config") | config)

    old_config(folder)
    edit_json(folder / "config.json", respell)


def _renamed(*rules):
    def edit(weights):
        before = set(weights)
        for name in before:
            spelling = functools.reduce(lambda text, rule: re.sub(*rule, text), rules, name)
            weights[spelling] = weights.pop(name)
        assert set(weights) != before

    return {"edit": edit}


def published_experts(weights):
    """[experts, inputs, outputs], the transposes of what is saved today."""
    fused = [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    assert fused
    weights.update({name: weights[name].transpose(1, 2).contiguous() for name in fused})


def fuse_experts(weights):
    for layer in [name.removesuffix("0.up_proj.weight") for name in weights if ".experts.0.up_proj" in name]:
        gate, up, down = (
            torch.stack([weights.pop(f"{layer}{index}.{part}_proj.weight") for index in range(EXPERTS["num_experts"])])
            for part in ("gate", "up", "down")
        )
        weights.update({f"{layer}gate_up_proj": torch.cat([gate, up], dim=1), f"{layer}down_proj": down})
    assert any(name.endswith("gate_up_proj") for name in weights)


def _store_head(weights):
    weights["lm_head.weight"] = next(weights[name] for name in weights if "embed_tokens" in name).clone()


_NESTED = _renamed((r"^model\.", "model.language_model."), (r"^visual\.", "model.visual."))
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
# Unequal sides, so that scales cannot be transposed. The first divides the dense layers' sizes, the second none.
_BLOCK, _RAGGED_BLOCK = (16, 32), (20, 28)

_COMMON = {"old-config": {"old_config": True}, "tied": {"tie_word_embeddings": True}}
_WINDOW = {"window": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}}
_SPARSE = {"dense-layers": {"mlp_only_layers": [1]}, "sparse-step": {"decoder_sparse_step": 2}}
_SQUARE = {"gate-up": {"moe_intermediate_size": HIDDEN // 2}, "down": {"moe_intermediate_size": HIDDEN}}

QWEN3_VARIANTS = _COMMON | {
    "attention-bias": {"attention_bias": True},
    "fp8": {"fp8": _BLOCK},
    "fp8-ragged": {"fp8": _RAGGED_BLOCK},
    "fp8-under-a-block": {"fp8": (128, 128)},
}
QWEN3_MOE_VARIANTS = {
    **_COMMON,
    **_SPARSE,
    "not-renormalised": {"norm_topk_prob": False},
    "fused": {"edit": fuse_experts},
    "fp8": {"fp8": _RAGGED_BLOCK, "old_config": True},
}
QWEN2_VL_VARIANTS = _COMMON | {
    "tied-old-config": {"tie_word_embeddings": True, "old_config": True},
    "nested-names": _NESTED,
    "own-video-size": {"video_processor": {"size": budget(28, 8)}},
}
QWEN25_VL_VARIANTS = QWEN2_VL_VARIANTS | {
    "ragged-windows": {"vision": {"window_size": 84}},
    "one-window": {"vision": {"window_size": 448}},
    "yarn": {"rope": SECTIONED["rope"] | _YARN, "old_config": True},
    "fp8": {"fp8": _RAGGED_BLOCK},
}
QWEN3_VL_VARIANTS = _COMMON | {
    "no-deepstack": {"vision": {"deepstack_visual_indexes": []}},
    "deepstack-out-of-range": {"vision": {"deepstack_visual_indexes": [9, 1]}},
    "deepstack-past-the-decoder": {"num_hidden_layers": 1},
    "own-video-size": {"video_processor": {"size": budget(32, 40), "max_pixels": 10**6, "min_pixels": 10**5}},
    "deepstack-out-of-order": {"vision": {"deepstack_visual_indexes": [3, 0, 1]}},
    "yarn": {"rope": INTERLEAVED["rope"] | _YARN},
    "fp8-tied-with-a-head": {"fp8": _BLOCK, "tie_word_embeddings": True, "old_config": True, "edit": _store_head},
}
QWEN3_VL_MOE_VARIANTS = {
    **_COMMON,
    **_SPARSE,
    "published-experts": {"edit": published_experts, "old_config": True},
    **{f"square-{name}": sizes for name, sizes in _SQUARE.items()},
    **{f"square-{name}-published": sizes | {"edit": published_experts} for name, sizes in _SQUARE.items()},
    "fp8": {"fp8": _RAGGED_BLOCK},
    "fp8-published": {"fp8": _RAGGED_BLOCK, "edit": published_experts, "old_config": True},
}
# The reference judges each tensor's layout by its own shape, and so never transposes a square one.
_TWINS = {f"square-{name}-published": f"square-{name}" for name in _SQUARE}


def _text(name, base, variants):
    make = functools.partial(language_model, name, base)
    return Recipe(f"{name}ForCausalLM", make, (), variants, published_config)


def _visual(name, base, tower, variants, twins=None):
    make = functools.partial(vision_model, name, base, tower)
    respell = functools.partial(published_config, flat=name.startswith("Qwen2"))
    return Recipe(f"{name}ForConditionalGeneration", make, ("image", "video"), variants, respell, twins or {})


RECIPES = {
    "qwen2": _text("Qwen2", {}, _COMMON | _WINDOW | {"window-on-no-layer": {"use_sliding_window": True}}),
    "qwen3": _text("Qwen3", QWEN3, QWEN3_VARIANTS | _WINDOW),
    "qwen3_moe": _text("Qwen3Moe", QWEN3 | EXPERTS | {"norm_topk_prob": True}, QWEN3_MOE_VARIANTS | _WINDOW),
    "qwen2_vl": _visual("Qwen2VL", SECTIONED, QWEN2_TOWER, QWEN2_VL_VARIANTS),
    "qwen2_5_vl": _visual("Qwen2_5_VL", SECTIONED, QWEN25_TOWER, QWEN25_VL_VARIANTS),
    "qwen3_vl": _visual("Qwen3VL", QWEN3 | INTERLEAVED, QWEN3_TOWER, QWEN3_VL_VARIANTS),
    "qwen3_vl_moe": _visual("Qwen3VLMoe", QWEN3 | INTERLEAVED | EXPERTS, QWEN3_TOWER, QWEN3_VL_MOE_VARIANTS, _TWINS),
}
