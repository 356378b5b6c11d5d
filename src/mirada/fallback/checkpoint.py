"""Finds the class that transformers has for a checkpoint. No code that comes with a checkpoint is ever run."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError, MiradaError
from mirada.families.registry import architectures_of, unsupported
from mirada.ops.memory import is_shortage

logger = logging.getLogger(__name__)

_GENERATING_CLASSES = (
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)
# These keys of a config can name code, in the checkpoint or on the hub.
_NAMING_CODE = ("auto_map", "attn_implementation", "experts_implementation", "custom_pipelines")
_LONGEST_CAUSE = 300


def model_class_of(checkpoint: Checkpoint) -> Any:
    model_type = checkpoint.config.get("model_type")
    named = architectures_of(checkpoint)
    for classes in _GENERATING_CLASSES:
        name = classes.get(model_type) if isinstance(model_type, str) else None
        if name and (name in named or named == [model_type]):
            with refusing(checkpoint, "its class cannot be imported"):
                return getattr(transformers, name)
    why = f"transformers {transformers.__version__} has no class of that name that generates text"
    if "auto_map" in checkpoint.config:
        why += " (a checkpoint's own code is never run)"
    raise unsupported(checkpoint, why)


def read_config(checkpoint: Checkpoint, model_class: Any) -> Any:
    """transformers' form of config.json, with `hf_overrides` laid over it."""
    if "quantization_config" in checkpoint.config:
        raise refusal(checkpoint, "it is quantised, and such weights are read only for a native family")
    with refusing(checkpoint, "its config.json cannot be read"):
        config = model_class.config_class.from_dict(_cleaned(checkpoint.config.values))
    if config.is_encoder_decoder:
        raise refusal(checkpoint, "it is an encoder-decoder, whose answer does not continue its prompt")
    return config


def _cleaned(values: Any) -> Any:
    """JSON values as a config takes them, without the keys that could name code."""
    if isinstance(values, list):
        return [_cleaned(value) for value in values]
    if isinstance(values, dict) and values.keys() == {"__float__"}:
        return float(values["__float__"])  # This is how transformers writes an infinity.
    if isinstance(values, dict):
        kept = (key for key in values if not any(word in str(key) for word in _NAMING_CODE))
        return {key: _cleaned(values[key]) for key in kept}
    return values


def refusal(checkpoint: Checkpoint, problem: str) -> CheckpointError:
    return CheckpointError(f"{checkpoint.name} cannot run through transformers: {problem}")


@contextlib.contextmanager
def refusing(checkpoint: Checkpoint, problem: str) -> Iterator[None]:
    """Whatever transformers raises within becomes a refusal of one line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MiradaError) or is_shortage(error):
            raise
        raise refusal(checkpoint, f"{problem}: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    """One line. The traceback goes to the debug log."""
    logger.debug("transformers raised an error", exc_info=error)
    message = " ".join(str(error).split())[:_LONGEST_CAUSE]
    return message if isinstance(error, MiradaError) else f"{type(error).__name__}: {message}"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and advice, which are for those who call it themselves."""
    library: Any = transformers.logging
    verbosity = library.get_verbosity()
    previous_hook = library.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    if not logger.isEnabledFor(logging.DEBUG):
        library.set_verbosity(logging.CRITICAL)
    try:
        yield
    finally:
        library.set_verbosity(verbosity)
        library.set_tqdm_hook(previous_hook)
