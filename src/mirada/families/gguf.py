"""Opens a model's checkpoint, which for a GGUF file needs to know its family."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.checkpoint.formats.gguf.conversion import Conversion
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.location import hint_for_repository, locate
from mirada.core.checks import show
from mirada.core.errors import CheckpointError

CONVERSIONS = {
    "llama": "smolvlm.gguf:SmolVlmConversion",
    "qwen2": "qwen2.gguf:Qwen2Conversion",
    "qwen2vl": "qwen2_vl.gguf:Qwen2VlConversion",
    "qwen3": "qwen3.gguf:Qwen3Conversion",
    "qwen3moe": "qwen3.gguf:Qwen3Conversion",
    "qwen3vl": "qwen3_vl.gguf:Qwen3VlConversion",
    "qwen3vlmoe": "qwen3_vl.gguf:Qwen3VlConversion",
    "qwen35": "qwen3_5.gguf:Qwen35Conversion",
    "qwen35moe": "qwen3_5.gguf:Qwen35Conversion",
    "gemma3": "gemma3.gguf:Gemma3Conversion",
    "gemma3n": "gemma3n.gguf:Gemma3nConversion",
    "gemma4": "gemma4.gguf:Gemma4Conversion",
}
"""By a file's `general.architecture`. SmolVLM's file is a Llama's, and is read as one where it has no mmproj."""


def open_checkpoint(
    name: str,
    revision: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    tokenizer: str | None = None,
    offline: bool = False,
) -> Checkpoint:
    """For a GGUF file, `tokenizer` names the model that it was made from."""
    path = locate(name, revision, offline)
    if path is None:
        checkpoint = Checkpoint(name, revision, overrides, offline)
        if checkpoint.from_hub and not checkpoint.config.values:
            hint_for_repository(name, revision)
        return checkpoint
    model = GgufFile(path)
    conversion = _conversion_of(model)
    original = Checkpoint(tokenizer, offline=offline) if tokenizer else None
    return GgufCheckpoint(name, model, conversion, original, overrides)


def _conversion_of(model: GgufFile) -> type[Conversion]:
    if model.architecture == "clip":
        raise CheckpointError(f"{model.name} is an mmproj; name the model's own file, and this is found beside it")
    kind = model.metadata.get("general.type", "model")
    if kind != "model":
        raise CheckpointError(f"{model.name} holds {show(kind)}, and is not a model")
    if model.architecture not in CONVERSIONS:
        problem = f"{model.name} has the architecture {show(model.architecture)}, which is not read from GGUF"
        raise CheckpointError(f"{problem}; these are: {', '.join(CONVERSIONS)}")
    if any("hadamard" in key for key in model.metadata.values):
        raise CheckpointError(f"{model.name} has its weights folded with a Hadamard matrix, which is not supported")
    conversion: type[Conversion] = pkgutil.resolve_name(f"mirada.families.{CONVERSIONS[model.architecture]}")
    return conversion
