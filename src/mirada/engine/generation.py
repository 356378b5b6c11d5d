"""The task of generating text."""

import functools
import random
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import cast

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.outputs import CompletionOutput, RequestOutput
from mirada.core.prompt import Prompt
from mirada.core.sampling import SamplingParams
from mirada.core.structured import StructuredOutputsParams
from mirada.engine.engine import Engine
from mirada.engine.request import EngineTask, Request
from mirada.output.answer import AnswerBuilder
from mirada.output.completion import Completion
from mirada.output.grammar.compiler import Grammar
from mirada.output.grammar.guide import Guide, ThinkingState
from mirada.scheduler.ngram_ban import NgramBan
from mirada.scheduler.prediction import PredictedText, Prediction
from mirada.scheduler.sequence import Constraint, Sequence

PROMPT_TAIL_TOKENS = 64
"""So much of a prompt's end is read to see whether it leaves the model inside a thought."""


class GenerateTask(EngineTask[RequestOutput]):
    compiling: Future[Grammar] | None = None

    def __init__(
        self,
        engine: Engine,
        params: SamplingParams | None = None,
        *,
        new_constraint: Callable[[], Constraint | None] | None = None,
        compact: bool = False,
        aligns: bool = False,
    ) -> None:
        """Checks a copy of the parameters against the engine's model, and starts compiling their grammar.

        `new_constraint` gives each answer rules of the client's own, in place of a grammar. See `Completion` for
        `compact`. With `aligns`, a finished answer of a model that has alignment heads is an `AlignedOutput`.
        """
        self.params = _checked_params(engine, params)
        if isinstance(self.params.structured_outputs, StructuredOutputsParams):
            self.compiling = engine.grammars.compile(self.params.structured_outputs)
        self._new_constraint = new_constraint
        self._compact = compact
        self._aligns = aligns
        # The step loop holds its requests' tasks. If one held the engine, dropping the engine would not close it.
        self._tokenizer = engine.tokenizer
        self._replies = engine.replies
        self._vocabulary_size = engine.layout.vocabulary_size
        self._longest_prompt = engine.prompts.capacity.prompt
        self._model_end_tokens = engine.defaults.end_tokens

    def new_answers(
        self, request: Request[RequestOutput], sequence_ids: Iterator[int], seeds: random.Random
    ) -> list[AnswerBuilder]:
        params = self.params
        prompt = request.prompt
        seed = seeds.getrandbits(64) if params.seed is None else params.seed
        # The last token of an answer is never computed, so it needs no room in the KV cache.
        room = self._longest_prompt + 1 - len(prompt.token_ids)
        max_tokens = min(room, params.max_tokens or room)
        ngram_size = (params.extra_args or {}).get("no_repeat_ngram_size", 0)
        answers: list[AnswerBuilder] = []
        for index in range(params.n):
            sequence = Sequence(
                id=next(sequence_ids),
                prompt=prompt,
                params=params if index == 0 else self._params_of_later_answers,
                random=random.Random(f"{seed}/{index}"),
                priority=request.priority,
                end_tokens=self._end_tokens,
                bad_words=self._bad_words,
                constraint=self._constraint_for(prompt),
                prediction=Prediction(self._predicted_text) if params.prediction is not None else None,
                ngram_ban=NgramBan(ngram_size) if ngram_size > 0 else None,
                aligns=self._aligns,
            )
            answers.append(Completion(index, sequence, self._tokenizer, max_tokens, self._compact))
        return answers

    def output(self, request: Request[RequestOutput]) -> RequestOutput:
        completions = cast("list[Completion]", request.answers)
        finished = request.finished
        prompt_logprobs = None
        if self.params.prompt_logprobs is not None:
            prompt_logprobs = completions[0].prompt_logprobs.snapshot()
        return RequestOutput(
            request_id=request.id,
            prompt=request.prompt.text,
            prompt_token_ids=request.prompt.token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=[completion.output() for completion in completions],
            finished=finished,
            num_cached_tokens=request.cached_tokens,
            media=request.media_report(),
            timings=request.final_timings if finished else {},
        )

    def aborted_output(self, request_id: str) -> RequestOutput:
        answers = [CompletionOutput(index, "", [], finish_reason="abort") for index in range(self.params.n)]
        return RequestOutput(request_id, None, [], None, answers, finished=True)

    @functools.cached_property
    def _params_of_later_answers(self) -> SamplingParams:
        """Only the first answer scores the prompt."""
        return self.params.clone(prompt_logprobs=None)

    @functools.cached_property
    def _end_tokens(self) -> frozenset[int]:
        return self._model_end_tokens.union(self.params.stop_token_ids or ())

    @functools.cached_property
    def _bad_words(self) -> tuple[list[int], ...]:
        """The tokens of each spelling of each bad word."""
        words = []
        for word in self.params.bad_words or ():
            for spelling in _spellings(word):
                tokens = self._tokenizer.encode(spelling, add_special_tokens=False)
                if tokens and tokens[-1] < self._vocabulary_size:
                    words.append(tokens)
        return tuple(words)

    @functools.cached_property
    def _predicted_text(self) -> PredictedText:
        return PredictedText(self.params.prediction or "", self._tokenizer, self._vocabulary_size)

    def _constraint_for(self, prompt: Prompt) -> Constraint | None:
        if self._new_constraint:
            return self._new_constraint()
        if self.compiling is None:
            return None
        stops = frozenset(self.params.stop_token_ids or ()) if self.params.ignore_eos else self._end_tokens
        return Guide(self.compiling.result(), stops, self._thinking_after(prompt))

    def _thinking_after(self, prompt: Prompt) -> ThinkingState:
        spellings = map(self._tokenizer.token_bytes, prompt.token_ids[-PROMPT_TAIL_TOKENS:])
        tail = b"".join(spellings).decode(errors="replace")
        if self._replies.starts_thinking(tail):
            return "begun"
        return "possible" if self._replies.may_think(tail) else "no"


def _checked_params(engine: Engine, params: SamplingParams | None) -> SamplingParams:
    if engine.layout.embeds:
        problem = f"{engine.checkpoint.name} cannot generate: it is an embedding model"
        raise RequestError(f"{problem}; use embed, or /v1/embeddings", "model")
    if params is None:
        return engine.defaults.sampling_params()
    check.that(isinstance(params, SamplingParams), "sampling_params", "a SamplingParams", params)
    params = params.clone()
    vocabulary_size = engine.layout.vocabulary_size
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        highest = max(getattr(params, name) or [0])
        check.that(highest < vocabulary_size, name, f"token ids below {vocabulary_size}", highest)
    return params


def _spellings(word: str) -> set[str]:
    """A word has other tokens after a space than at the start of a line."""
    bare = word.lstrip()
    return {word, bare, " " + bare} if bare else {word}
