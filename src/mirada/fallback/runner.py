"""Runs steps on transformers' own language model: each sequence has its own cache, and they take turns."""

import functools
import time
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.core.errors import RequestError
from mirada.core.step import AWAITED, Chunk, ChunkResult, PromptScoring, Step, StepResult
from mirada.core.utils.machine import free_memory
from mirada.fallback.builder import ProcessedPrompt
from mirada.fallback.checkpoint import cause_of
from mirada.fallback.model import FallbackModel
from mirada.fallback.stepping import Continuation
from mirada.ops.interface import Ops
from mirada.runner import sampler
from mirada.runner.executor import Launch, LocalExecutor
from mirada.runner.runner import SCORED_ROWS
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.base import CacheGroup
from mirada.scheduler.caches.full import FullCache, FullGroup
from mirada.scheduler.sequence import Sequence


@dataclass
class _Running:
    prompt: ProcessedPrompt
    continuation: Continuation | None = None
    last_token: int = AWAITED


@dataclass(frozen=True)
class ForeignCache(FullCache):
    """Its blocks hold nothing. They count the memory of transformers' caches, so that the scheduler can bound it."""

    running: dict[int, _Running] = field(default_factory=dict, compare=False)
    """By sequence. The scheduler adds and drops the entries, and the runner computes in them."""

    def new_group(self, index: int, blocks: int, budgets: Budgets) -> CacheGroup:
        return _ForeignGroup(index, blocks, budgets, self.running)


class _ForeignGroup(FullGroup):
    updates_in_place = True

    def __init__(self, index: int, blocks: int, budgets: Budgets, running: dict[int, _Running]) -> None:
        super().__init__(index, blocks, budgets)
        self._running = running

    def admit(self, sequence: Sequence) -> None:
        super().admit(sequence)
        assert isinstance(sequence.prompt, ProcessedPrompt)
        self._running[sequence.id] = _Running(sequence.prompt)

    def free(self, sequence: Sequence) -> None:
        super().free(sequence)
        del self._running[sequence.id]


class TransformersRunner(LocalExecutor):
    """Whatever transformers raises for a sequence fails only that request."""

    def __init__(self, ops: Ops, model: FallbackModel, cache: ForeignCache, vocabulary: int) -> None:
        super().__init__(ops, model)
        self._model = model
        self._running = cache.running
        self._vocabulary = vocabulary
        self._logits: dict[int, Tensor] = {}
        """By sequence, those that the step's `sample` is to choose from."""

    def run(self, step: Step) -> Launch:
        launch = Launch.of(step)
        self.encode(launch)
        self.compute(launch)
        return launch

    @torch.inference_mode()
    def compute(self, launch: Launch) -> None:
        started = time.perf_counter()
        self._logits = {}
        for chunk, outcome in zip(launch.step.chunks, launch.result.chunks, strict=True):
            chunk.keep_drafts([])  # Not every cache of transformers can take a wrong draft back.
            try:
                logits = self._advance(chunk, outcome)
            except Exception as error:
                launch.result.broken[chunk.sequence] = f"the model fails on this prompt: {cause_of(error)}"
                continue
            if not logits.amax().isfinite():
                launch.result.broken[chunk.sequence] = sampler.not_finite("the model's output", self.ops.dtype)
            elif chunk.samples:
                self._logits[chunk.sequence] = logits
        launch.result.decoder_seconds = time.perf_counter() - started

    @torch.inference_mode()
    def sample(self, launch: Launch) -> None:
        for chunk, outcome in zip(launch.step.chunks, launch.result.chunks, strict=True):
            logits = self._logits.pop(chunk.sequence, None)
            if logits is None or chunk.sequence not in self._running:
                continue
            settings = torch.tensor([sampler.settings_of(chunk.samples[0])], dtype=torch.float64)
            tokens, scored = sampler.sample(self.ops, logits, sampler.Samples(chunk.samples, self.ops.upload(settings)))
            outcome.token_ids = tokens.tolist()
            outcome.logprobs = [entry for _, scores in scored for entry in scores()]
            self._running[chunk.sequence].last_token = outcome.token_ids[0]

    def wait(self, launch: Launch) -> StepResult:
        return launch.result

    def _advance(self, chunk: Chunk, outcome: ChunkResult) -> Tensor:
        """[1, vocabulary], after the chunk's last token."""
        running = self._running[chunk.sequence]
        tokens = chunk.token_ids
        if running.continuation is None:
            running.continuation = Continuation(self._model.transformers)
            logits = self._prefill(running.continuation, running.prompt, chunk, outcome)
            # After a pre-emption, the answer so far follows. It is computed again as it was, a token at a time.
            tokens = tokens[len(running.prompt.token_ids) :]
        for token in tokens:
            logits = running.continuation.step(running.last_token if token == AWAITED else token)
        return self._padded(logits[-1:])

    def _prefill(
        self, continuation: Continuation, prompt: ProcessedPrompt, chunk: Chunk, outcome: ChunkResult
    ) -> Tensor:
        if chunk.scoring:
            self._check_room_for_logits(len(prompt.token_ids))
        put_media = functools.partial(self._model.put_media, chunk=chunk, outputs=self.outputs)
        with self._model.transformers.listening(put_media), self._model.kernels():
            logits = continuation.prefill(prompt.tensors, all_logits=chunk.scoring is not None)
        if chunk.scoring:
            if len(logits) != len(prompt.token_ids):
                raise ValueError("prompt_logprobs needs logits for each token of the prompt, which this model lacks")
            self._score(logits, chunk.scoring, outcome)
        return logits

    def _check_room_for_logits(self, tokens: int) -> None:
        """The model gives those of a whole prompt at once, and may copy them twice as it scales them."""
        free = self.ops.memory.read()[1] if self.ops.memory else free_memory()
        most = free // (3 * 4 * self._vocabulary)
        if tokens > most:
            raise RequestError(f"the free memory allows prompt_logprobs for {most} tokens, and the prompt has {tokens}")

    def _score(self, logits: Tensor, scoring: PromptScoring, outcome: ChunkResult) -> None:
        """`logits` is [prompt tokens, vocabulary]."""
        for first in range(0, len(scoring.indices), SCORED_ROWS):
            ids = scoring.token_ids[first : first + SCORED_ROWS]
            start = scoring.indices[first] - 1
            rows = self._padded(logits[start : start + len(ids)])
            scores = sampler.score(self.ops, rows, self.ops.upload(torch.tensor(ids)), scoring.alternatives)
            outcome.prompt_logprobs += scores()

    def _padded(self, logits: Tensor) -> Tensor:
        """A copy, with columns for the media tokens that lie beyond the model's own vocabulary."""
        return F.pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)
