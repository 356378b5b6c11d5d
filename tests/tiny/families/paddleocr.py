"""PaddleOCR-VL. A picture is at most 64 tokens, each 28 pixels a side."""

import torch
import transformers

from tests.tiny.families.keye import TOWER
from tests.tiny.families.qwen import budget
from tests.tiny.shared import Recipe, byte_tokenizer, edit_json, old_config, template, text_config

MARKS = {
    "vision_start_token_id": "<|IMAGE_START|>",
    "image_token_id": "<|IMAGE_PLACEHOLDER|>",
    "vision_end_token_id": "<|IMAGE_END|>",
}
IMAGE = "".join(MARKS.values())
BEGIN = "<|begin_of_sentence|>"
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3] * 3}
CHAT = template("m.role.title() + ': '", "'\\n'", "'Assistant: '", prefix=BEGIN, image=IMAGE)


def paddleocr_vl(vision=None, tie_word_embeddings=False, **changes):
    """`changes` are to the text config."""
    tokenizer = byte_tokenizer(
        ["<unk>", "</s>", BEGIN, *MARKS.values()],
        eos_token="</s>",
        pad_token="<unk>",
        extra_special_tokens={"image_token": MARKS["image_token_id"]},
    )
    text = text_config(tokenizer, {"mrope_section": [4, 7, 5]}, head_dim=32, **changes)
    config = transformers.PaddleOCRVLConfig(
        text_config=text | {"tie_word_embeddings": tie_word_embeddings},
        vision_config=TOWER | (vision or {}),
        tie_word_embeddings=tie_word_embeddings,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in MARKS.items()},
    )
    image = transformers.PaddleOCRVLImageProcessorPil(size=budget(28, 64), **COLOURS)
    processor = transformers.PaddleOCRVLProcessor(image, tokenizer, chat_template=CHAT)
    return transformers.PaddleOCRVLForConditionalGeneration(config), processor


def _published_config(folder):
    """Flat, and with a depth in time that the tower does not have."""

    def respell(config):
        config.update(config.pop("text_config") | config)
        config["vision_config"] |= {"model_type": "paddleocr_vl", "temporal_patch_size": 2}
        config["vision_config"].pop("rope_parameters")

    old_config(folder)
    edit_json(folder / "config.json", respell)


def _add_unused(weights):
    for name in ("head.probe", "embeddings.packing_position_embedding.weight"):
        weights[f"visual.vision_model.{name}"] = torch.ones(3, TOWER["hidden_size"])


def _as_in_memory(weights):
    """The names of transformers' own modules, which a trainer's checkpoint has."""
    renamed = {"model": "model.language_model", "visual": "model.visual", "mlp_AR": "model.projector"}
    for name in list(weights):
        first, _, rest = name.partition(".")
        weights[f"{renamed.get(first, first)}.{rest}"] = weights.pop(name)


VARIANTS = {
    "published": {"old_config": True, "edit": _add_unused},
    "tied-with-biases": {"tie_word_embeddings": True, "use_bias": True, "edit": _as_in_memory},
}
RECIPES = {
    "paddleocr_vl": Recipe("PaddleOCRVLForConditionalGeneration", paddleocr_vl, ("image",), VARIANTS, _published_config)
}
