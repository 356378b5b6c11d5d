"""An inference and serving engine for models that see and hear."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mirada.core.adapters import LoRARequest
    from mirada.core.config.engine_args import EngineArgs
    from mirada.core.errors import EngineStoppedError, MiradaError, RequestError
    from mirada.core.outputs import CompletionOutput, EmbeddingOutput, EmbeddingRequestOutput, Logprob, RequestOutput
    from mirada.core.sampling import SamplingParams
    from mirada.core.structured import RepetitionDetectionParams, StructuredOutputsParams
    from mirada.tasks.async_llm import AsyncLLM
    from mirada.tasks.documents.records import ConvertedDocument, ConvertedPage
    from mirada.tasks.llm import LLM
    from mirada.tasks.transcription.records import Segment, Transcription, Word

__version__: str

# The public names. Every module is private.
__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ConvertedDocument",
    "ConvertedPage",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineStoppedError",
    "LoRARequest",
    "Logprob",
    "MiradaError",
    "RepetitionDetectionParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Segment",
    "StructuredOutputsParams",
    "Transcription",
    "Word",
]

_HOMES = {
    "LLM": "tasks.llm",
    "AsyncLLM": "tasks.async_llm",
    "EngineArgs": "core.config.engine_args",
    "LoRARequest": "core.adapters",
    "SamplingParams": "core.sampling",
    **dict.fromkeys(("EngineStoppedError", "MiradaError", "RequestError"), "core.errors"),
    **dict.fromkeys(("CompletionOutput", "Logprob", "RequestOutput"), "core.outputs"),
    **dict.fromkeys(("EmbeddingOutput", "EmbeddingRequestOutput"), "core.outputs"),
    **dict.fromkeys(("RepetitionDetectionParams", "StructuredOutputsParams"), "core.structured"),
    **dict.fromkeys(("ConvertedDocument", "ConvertedPage"), "tasks.documents.records"),
    **dict.fromkeys(("Segment", "Transcription", "Word"), "tasks.transcription.records"),
}


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("mirada")
    except metadata.PackageNotFoundError:  # run from a clone, without installing
        return "0+unknown"


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # or a type checker would pass any misspelt name

    def __getattr__(name: str) -> Any:
        """Imports on first use, since the engine brings in torch."""
        if name == "__version__":
            return _version()
        if name not in _HOMES:
            raise AttributeError(f"module 'mirada' has no attribute {name!r}")
        return getattr(importlib.import_module(f"mirada.{_HOMES[name]}"), name)
