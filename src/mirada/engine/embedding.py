"""An embedding goes through the step loop as a request's one answer, which has a vector and no tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.outputs import CompletionOutput, EmbeddingOutput, EmbeddingRequestOutput, RequestOutput
from mirada.core.prompt import Floats
from mirada.core.sampling import SamplingParams
from mirada.core.step import ChunkResult
from mirada.engine.completion import Completion
from mirada.families.base import Layout
from mirada.families.embedding import EmbeddingLayout
from mirada.prompt.embedding import TRUNCATE
from mirada.prompt.options import present

EMBED = SamplingParams(max_tokens=1, seed=0)
"""Stands where a request has its parameters, and says that it is for an embedding."""


@dataclass
class _Embedded(CompletionOutput):
    vector: Floats | None = None


class Embedding(Completion):
    _vector: Floats | None = None

    def add(self, result: ChunkResult) -> int:
        self._vector, self.finish_reason = result.embedding, "stop"
        return 0

    def output(self) -> CompletionOutput:
        return _Embedded(0, "", [], finish_reason=self.finish_reason, vector=self._vector)


def as_embedding(output: RequestOutput) -> EmbeddingRequestOutput:
    [answer] = output.outputs
    if not isinstance(answer, _Embedded) or answer.vector is None:
        raise RequestError("the request was aborted before it had an embedding")
    if not np.isfinite(answer.vector).all():  # on a GPU, nobody has looked yet
        raise RequestError("the encoder's output is not finite")
    vector = EmbeddingOutput(answer.vector.tolist())
    return EmbeddingRequestOutput(output.request_id, vector, output.prompt_token_ids, output.media, output.timings)


def embedding_layout(layout: Layout, name: str) -> EmbeddingLayout:
    if not isinstance(layout, EmbeddingLayout):
        raise RequestError(f"{name} cannot embed: it is not an embedding model, and generates text", "model")
    return layout


def truncation(layout: EmbeddingLayout, given: Any, tokenization_kwargs: Mapping[str, Any] | None) -> Any:
    """`truncate_prompt_tokens`, in any of vLLM's spellings. Padding is the model's, and may only be confirmed."""
    options = present("tokenization_kwargs", tokenization_kwargs)
    check.names("key of tokenization_kwargs", options, (TRUNCATE, "truncation", "max_length", "padding"))
    harmless = not layout.pads or options.get("padding", "max_length") == "max_length"
    check.that(harmless, "padding", "'max_length', as this model was trained", options.get("padding"))
    cuts = options.get("truncation") not in (None, False, "do_not_truncate")
    return options.get(TRUNCATE, options.get("max_length", -1) if cuts else None) if given is None else given
