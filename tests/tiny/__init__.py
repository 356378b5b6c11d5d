"""Tiny, seeded, random-weight checkpoints, written by transformers and so in its layout.

Every parameter is redrawn, norm gains and biases included: with the library's own initialisation (gain 1, bias 0)
an engine that drops one of them would still match. Sizes are unequal, so that a swapped tensor cannot load.
"""

from pathlib import Path

from tests.tiny import awq
from tests.tiny.families import (
    clip,
    ernie,
    gemma,
    gemma_media,
    gemma_text,
    glm,
    keye,
    llama,
    paddleocr,
    qwen,
    qwen3_5,
    smolvlm,
    vila,
)
from tests.tiny.families.audio import omni, qwen3_asr, whisper
from tests.tiny.fp8 import dequantised, quantise
from tests.tiny.shared import Recipe, edit_json, edit_weights, randomise

__all__ = ["RECIPES", "Recipe", "awq", "build", "dequantised", "edit_json", "edit_weights"]

_MODULES = (
    llama,
    smolvlm,
    qwen,
    qwen3_5,
    omni,
    gemma,
    gemma_text,
    gemma_media,
    glm,
    ernie,
    keye,
    paddleocr,
    vila,
    whisper,
    qwen3_asr,
)
RECIPES: dict[str, Recipe] = {name: recipe for module in _MODULES for name, recipe in module.RECIPES.items()}
ALL_RECIPES = RECIPES | clip.RECIPES
"""With the models that embed, and so do not generate."""


def build(
    name,
    folder,
    *,
    seed=0,
    dtype=None,
    shard_size="1GB",
    old_config=False,
    edit=None,
    fp8=None,
    awq_group=None,
    **options,
) -> Path:
    """Writes a model with its tokenizer and processor. `options` go to the recipe, and most on to the config.

    `old_config` gives the spelling of transformers 4, which most published checkpoints still have. `edit`
    changes the dict of stored tensors in place. `fp8` is the rows and columns of a block that shares one scale, and
    `awq_group` the inputs that do.
    """
    recipe, folder = ALL_RECIPES[name], Path(folder)
    model, processor = recipe.make(**options)
    randomise(model, seed, recipe.redraw)
    (model.to(dtype) if dtype else model).save_pretrained(folder, max_shard_size=shard_size)
    processor.save_pretrained(folder)
    if old_config:
        recipe.to_old_config(folder)
    if edit:
        edit_weights(folder, edit)
    if fp8:
        quantise(folder, fp8)
    if awq_group:
        awq.quantise(folder, awq_group)
    return folder
