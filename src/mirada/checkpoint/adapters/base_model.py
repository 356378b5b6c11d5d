"""Compares the model that an adapter names as its base with the one that runs. Their shapes may be the same.

One model goes by many names, as mirrors and quantised copies do. So only published names count as proof, and only where
they contradict each other.
"""

import logging
import os
import re
from pathlib import PurePosixPath

from mirada.checkpoint.adapters.peft_config import CONFIG_FILE
from mirada.core.checks import show
from mirada.core.errors import CheckpointError

logger = logging.getLogger(__name__)

_PUBLISHED = re.compile(r"\w[\w.-]*/[\w.-]+(:\w[\w-]*)?")
_SIZE = re.compile(r"e?[\d.]+[bm]")
# These tell how a copy is stored, or who made it.
_FORM = re.compile(
    r"(?<![a-z0-9])(i?q\d(_\w+)?|(b?f|fp|nf|nvfp|int)\d+|\d+-?bits?|w\d+a\d+|awq|gptq|gguf|bnb|hf|qat|ud|dynamic|block"
    r"|(un)?quantized|unsloth|meta|google)(?![a-z0-9])"
)
_TRAINING = {"base", "pt", "instruct", "it", "chat", "thinking", "coder", "math"}


def check_base_model(adapter: str, trained_on: str, model: str) -> None:
    """`adapter` is its name. Refuses it where the names show another model, and warns where they leave a doubt."""
    theirs = _words(trained_on)
    ours = _words(model)
    if not theirs or theirs == ours:
        return
    are_published = _is_published(trained_on) and _is_published(model)
    if are_published and ((theirs - ours and ours - theirs) or (theirs ^ ours) & _TRAINING):
        problem = f"it was trained on {show(trained_on)}, which is another model than {show(model)}"
        raise CheckpointError(f"{problem}; to use it all the same, remove base_model_name_or_path from {CONFIG_FILE}")
    logger.warning("Adapter %s was trained on %s; the shapes fit.", show(adapter), show(trained_on))


def _words(name: str) -> set[str]:
    """Of the last part of a name or a path, without those that tell its form."""
    last = _FORM.sub("", PurePosixPath(name).name.lower())
    return set(re.findall(r"[a-z0-9]+(?:\.\d\w*)*", last))


def _is_published(name: str) -> bool:
    """A relative path may look like a name on the hub, but seldom states a size as published names do."""
    has_size = any(_SIZE.fullmatch(word) for word in _words(name))
    return has_size and bool(_PUBLISHED.fullmatch(name)) and not os.path.exists(name)  # noqa: PTH110 (it never raises)
