"""A tiny random checkpoint of any model in transformers that writes text about pictures or sound.

It is made from the defaults of the model's own classes, with nothing downloaded. What the defaults leave open or get
wrong is in `hints.py`.
"""

import tempfile
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

from tests import tiny
from tests.tiny.generic.config import tiny_config
from tests.tiny.generic.hints import HINTS, Hint
from tests.tiny.generic.processor import tiny_processor
from tests.tiny.shared import draw, randomise

# The library files these two with its text models, though they hear.
_HEARING = {
    name: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES[name]
    for name in ("audioflamingo3", "musicflamingo")
}
CLASSES: dict[str, str] = dict(sorted({**modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, **_HEARING}.items()))
"""The name of each model's class, by its `model_type`."""


def build(model_type, folder, seed=0) -> Path:
    hint = HINTS.get(model_type, Hint())
    if hint.recipe:
        return tiny.build(hint.recipe, folder, seed=seed, **tiny.RECIPES[hint.recipe].variants.get(hint.variant, {}))
    with tempfile.TemporaryDirectory() as scratch:
        processor = tiny_processor(model_type, hint, Path(scratch))
        model = getattr(transformers, CLASSES[model_type])(tiny_config(model_type, processor, hint))
        randomise(model, seed)
        for name, buffer in model.named_buffers():
            if buffer.ndim > 1 and buffer.is_floating_point() and not buffer.any():  # Codebooks start out empty.
                buffer.copy_(draw(name, buffer.shape, seed))
        model.save_pretrained(folder, save_original_format=hint.as_published)
        processor.save_pretrained(folder)
    return Path(folder)
