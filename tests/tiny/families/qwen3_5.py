"""Qwen3.5, dense and with experts, with a tower and without. `published` gives the makers' layout and a draft head."""

import functools
import math

import torch

from tests.tiny.families import qwen
from tests.tiny.shared import Recipe, draw, edit_json, old_config

LINEAR, FULL = "linear_attention", "full_attention"
TEXT = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL, LINEAR, FULL],
    "head_dim": 32,
    "rope": {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
EXPERTS = qwen.EXPERTS | {"shared_expert_intermediate_size": 40}
TOWER = qwen.TOWER | {"depth": 2, "num_position_embeddings": 36}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}


def redraw(name, parameter):
    if name.endswith("A_log"):  # The heads remember for about 2 to 500 tokens.
        parameter += torch.tensor([-6.0, -0.5, -2.0, -4.0]).repeat(len(parameter))[: len(parameter)]
    elif name.endswith("linear_attn.out_proj.weight"):  # At full size, these layers would magnify any rounding.
        parameter *= 0.25
    elif name.endswith("mlp.gate.weight"):  # Rounding may swap two experts that tie, so they should weigh little.
        parameter *= 4


def draft_head_shapes(weights):
    """Its layer has those of one of the decoder's attention layers. transformers has no such module."""
    layer = next(name.partition("self_attn.")[0] for name in weights if "self_attn." in name)
    own = {name: tensor.shape for name, tensor in weights.items() if name.startswith(layer)}
    [width] = own[f"{layer}input_layernorm.weight"]
    shapes = {name.replace(layer, "mtp.layers.0."): shape for name, shape in own.items()}
    shapes |= {f"mtp.{norm}.weight": (width,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return shapes | {"mtp.fc.weight": (width, 2 * width)}


def add_draft_head(weights):
    for name, shape in draft_head_shapes(weights).items():
        weights[name] = draw(name, shape, 0) * (0.1 if len(shape) == 1 else 1 / math.sqrt(shape[-1]))


def _published_weights(weights):
    """The decoder's experts are in two tensors, and the head's have three each."""
    add_draft_head(weights)
    head = {name: weights.pop(name) for name in list(weights) if name.startswith("mtp.")}
    if any(".experts." in name for name in weights):
        qwen.fuse_experts(weights)
    weights.update(head)


def _published_config(folder):
    def respell(config):
        text = config.get("text_config", config)
        text["full_attention_interval"] = text.pop("layer_types").index(FULL) + 1
        text |= {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
        text.pop("partial_rotary_factor", None)
        if "num_experts" in text:
            text.pop("intermediate_size", None)
        if "vision_config" in config:
            config["vision_config"] |= {"model_type": config["model_type"], "deepstack_visual_indexes": []}
            config["vision_config"].pop("rope_parameters", None)

    old_config(folder, respell_rope=False)
    edit_json(folder / "config.json", respell)


PUBLISHED = {"old_config": True, "edit": _published_weights}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
VARIANTS = {
    "published-tied": PUBLISHED | {"tie_word_embeddings": True},
    "fp8": PUBLISHED | {"fp8": (20, 28)},
    "yarn-and-biases": TWO_LAYERS | {"rope": TEXT["rope"] | _YARN, "attention_bias": True},
}
MOE_VARIANTS = {"published": PUBLISHED, "fp8": {"fp8": (16, 32)}}


def _text(name, base, variants):
    make = functools.partial(qwen.language_model, name, base, thinking="hybrid")
    return Recipe(f"{name}ForCausalLM", make, (), variants, _published_config, redraw=redraw)


def _visual(name, base, variants):
    make = functools.partial(qwen.vision_model, name, base, TOWER, thinking="hybrid")
    return Recipe(
        f"{name}ForConditionalGeneration", make, ("image", "video"), variants, _published_config, redraw=redraw
    )


RECIPES = {
    "qwen3_5": _visual("Qwen3_5", TEXT, VARIANTS),
    "qwen3_5_moe": _visual("Qwen3_5Moe", TEXT | EXPERTS, MOE_VARIANTS),
    "qwen3_5_text": _text("Qwen3_5", TEXT | TWO_LAYERS, {}),
    "qwen3_5_moe_text": _text("Qwen3_5Moe", TEXT | TWO_LAYERS | EXPERTS, {}),
}
