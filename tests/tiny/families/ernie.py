"""Ernie 4.5-VL-MoE. A picture is 4 to 64 tokens. The font is the one that Pillow carries."""

import json
import re
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import ImageFont

from tests.tiny.families.qwen import budget
from tests.tiny.shared import Recipe, byte_tokenizer, edit_json, template, text_config

FONT = "Roboto-Regular.ttf"
ROLES = {
    f"{kind}{role}_token": f"<|{kind.upper()}_{word}|>"
    for kind in ("image", "video")
    for role, word in (("", "PLACEHOLDER"), ("_start", "START"), ("_end", "END"))
}
CHAT = template(
    "m.role + ': '",
    "'\\n'",
    "'Assistant: ' + ('<think>' if enable_thinking else '<think></think>')",
    **{kind: "<|X_START|><|X_PLACEHOLDER|><|X_END|>".replace("X", kind.upper()) for kind in ("image", "video")},
)
EXPERTS = {"moe_intermediate_size": [24, 20], "moe_k": 2, "moe_num_experts": 6}
TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 96, "rms_norm_eps": 1e-2}
_FONTS = tempfile.TemporaryDirectory()


def make(tie_word_embeddings=True, vision=None, **changes):
    tokenizer = byte_tokenizer(["<unk>", "</s>", *ROLES.values()], eos_token="</s>", pad_token="<unk>", **ROLES)
    config = transformers.Ernie4_5_VLMoeConfig(
        text_config=text_config(tokenizer, {"mrope_section": [3, 3, 2]}, **EXPERTS | changes),
        vision_config=TOWER | (vision or {}),
        tie_word_embeddings=tie_word_embeddings,
        **{f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in ROLES.items()},
    )
    font = Path(_FONTS.name, FONT)
    font.write_bytes(ImageFont.load_default().font_bytes)
    processor = transformers.Ernie4_5_VLMoeProcessor(
        image_processor=transformers.Ernie4_5_VLMoeImageProcessorPil(size=budget(28, 64)),
        video_processor=transformers.Ernie4_5_VLMoeVideoProcessor(size=budget(28, 32), font=str(font)),
        tokenizer=tokenizer,
        chat_template=CHAT,
    )
    return transformers.Ernie4_5_VLMoeForConditionalGeneration(config), processor


def published_config(folder):
    """Flat, and with only the keys that the published one has."""

    def respell(config):
        text, vision = config.pop("text_config"), config["vision_config"]
        rope, first, layers = text.pop("rope_parameters"), text.pop("mlp_layer_types").index("sparse"), 3
        config.update(text | config, model_type="ernie4_5_moe_vl", im_patch_id=config.pop("image_token_id"))
        config.update(
            rope_theta=rope["rope_theta"],
            rope_scaling={"type": "default", "mrope_section": rope["mrope_section"]},
            moe_num_experts=[text["moe_num_experts"]] * 2,
            moe_layer_start_index=[first] * 2,
            moe_layer_end_index=[layers + 1, layers],
            spatial_conv_size=2,
            temporal_conv_size=vision.pop("temporal_merge_size"),
        )
        vision["mlp_ratio"] = vision.pop("intermediate_size") // vision["hidden_size"]
        del config["image_token_id"], vision["rope_parameters"]

    edit_json(folder / "config.json", respell)


def published_prompts(folder):
    """The makers' placeholders, part types and processor files."""
    chat = re.sub(r"<\|(\w+)_PLACEHOLDER\|>", lambda match: f"<|{match[1].lower()}@placeholder|>", CHAT)
    (folder / "chat_template.jinja").write_text(re.sub("'(image|video)'", r"'\1_url'", chat))
    bounds = {"image_max_pixels": 64 * 28**2, "video_min_pixels": 4 * 28**2, "video_max_pixels": 32 * 28**2}
    (folder / "processor_config.json").write_text(json.dumps(bounds))
    ignored = {"size": {"height": 224, "width": 224}, "min_pixels": 10**6, "max_pixels": 10**7}
    (folder / "preprocessor_config.json").write_text(json.dumps(ignored))
    edit_json(folder / "config.json", lambda config: config.pop("video_token_id"))


def published_names(weights):
    for name in [name for name in weights if name.startswith("model.vision_model.")]:
        weights[name.removeprefix("model.")] = weights.pop(name)


def names_in_memory(model):
    """An `edit` that stores the reference's own state."""

    def edit(weights):
        weights.clear()
        weights.update({name: torch.clone(tensor).contiguous() for name, tensor in model.state_dict().items()})

    return edit


RECIPES = {
    "ernie": Recipe(
        "Ernie4_5_VLMoeForConditionalGeneration",
        make,
        ("image", "video"),
        variants={"published": {"old_config": True, "edit": published_names}},
        to_old_config=published_config,
        twins={"published": "plain"},
    )
}
