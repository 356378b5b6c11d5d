"""The task of embedding a prompt. Its one answer has a vector and no tokens."""

import random
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.outputs import EmbeddingOutput, EmbeddingRequestOutput
from mirada.core.prompt import Floats
from mirada.core.sampling import SamplingParams
from mirada.core.step import ChunkResult
from mirada.engine.request import EngineTask, Request
from mirada.families.base import Layout
from mirada.families.embedding import EmbeddingLayout
from mirada.output.answer import AnswerBuilder
from mirada.prompt.embedding import TRUNCATE
from mirada.prompt.media.options import present
from mirada.scheduler.sequence import Sequence

# The scheduler asks every sequence how it samples, although nothing is sampled for an embedding.
_UNUSED_PARAMS = SamplingParams(max_tokens=1)
_UNUSED_RANDOM = random.Random(0)


class _VectorBuilder(AnswerBuilder):
    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence)
        self.vector: Floats | None = None

    def add(self, result: ChunkResult) -> int:
        self.vector = result.embedding
        self.finish("stop")
        return 0


class EmbedTask(EngineTask[EmbeddingRequestOutput]):
    def __init__(self, layout: Layout, model_name: str) -> None:
        """Raises unless the model embeds."""
        if not isinstance(layout, EmbeddingLayout):
            problem = f"{model_name} cannot embed: it is not an embedding model, and generates text"
            raise RequestError(problem, "model")
        self.layout = layout

    def truncation(self, truncate_prompt_tokens: Any, tokenization_kwargs: Mapping[str, Any] | None) -> Any:
        """The most tokens to keep of a text, from any of vLLM's ways to say so."""
        options = present("tokenization_kwargs", tokenization_kwargs)
        check.names("key of tokenization_kwargs", options, (TRUNCATE, "truncation", "max_length", "padding"))
        # Padding is the model's, and may only be confirmed.
        if self.layout.pads:
            padding = options.get("padding", "max_length")
            check.that(padding == "max_length", "padding", "'max_length', as this model was trained", padding)
        if truncate_prompt_tokens is not None:
            return truncate_prompt_tokens
        if TRUNCATE in options:
            return options[TRUNCATE]
        if options.get("truncation") in (None, False, "do_not_truncate"):
            return None
        return options.get("max_length", -1)

    def new_answers(
        self, request: Request[EmbeddingRequestOutput], sequence_ids: Iterator[int], seeds: random.Random
    ) -> list[AnswerBuilder]:
        sequence = Sequence(next(sequence_ids), request.prompt, _UNUSED_PARAMS, _UNUSED_RANDOM, request.priority)
        sequence.max_length = len(sequence.tokens) + 1
        return [_VectorBuilder(sequence)]

    def output(self, request: Request[EmbeddingRequestOutput]) -> EmbeddingRequestOutput | RequestError:
        vector = cast("_VectorBuilder", request.answers[0]).vector
        if vector is None:
            return self.aborted_output(request.id)
        # On a GPU, this is the first time that the values are in main memory, where they can be checked.
        if not np.isfinite(vector).all():
            return RequestError("the encoder's output is not finite")
        return EmbeddingRequestOutput(
            request_id=request.id,
            outputs=EmbeddingOutput(vector.tolist()),
            prompt_token_ids=request.prompt.token_ids,
            media=request.media_report(),
            timings=request.final_timings,
        )

    def aborted_output(self, request_id: str) -> RequestError:
        return RequestError("the request was aborted before it had an embedding")
