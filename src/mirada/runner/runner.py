"""One step on one device: encode, run the decoder, sample.

A step is `run`, then `sample`, then `wait`, and only the last waits for the device. The next step may be `run`
before it, and takes the tokens that it awaits from the device's memory.
"""

import functools
import math
import time

import torch
from torch import Tensor

from mirada.core.cache import SlidingCache, context_rows
from mirada.core.step import Chunk, Step, StepResult
from mirada.layers.eagle import DraftHead
from mirada.layers.model import Model
from mirada.ops.interface import Ops
from mirada.ops.place import PoolId
from mirada.runner import sampler
from mirada.runner.buffers import Inputs, StepBuffers
from mirada.runner.drafter import Drafter
from mirada.runner.executor import Launch, LocalExecutor
from mirada.runner.forward import Forward
from mirada.scheduler.budgets import Budgets

SCORED_ROWS = 32  # prompt tokens scored at once; each takes a row of logits


class Runner(LocalExecutor):
    def __init__(
        self, ops: Ops, model: Model, budgets: Budgets, context: int, eager: bool, head: DraftHead | None = None
    ) -> None:
        super().__init__(ops, model)
        self._decoder = model.decoder
        kinds, size = self._decoder.cache_kinds, budgets.block_size
        counts = [(budgets.window_blocks if isinstance(kind, SlidingCache) else 0) or budgets.blocks for kind in kinds]
        self._caches = [ops.new_cache(kind, count * size) for kind, count in zip(kinds, counts, strict=True)]
        blocks = max(budgets.context_blocks, min(budgets.blocks, math.ceil(context / size)))
        self._forward = self._new_forward(budgets, eager)
        rows, sequences = map(self._forward.padded, (budgets.step_tokens, budgets.sequences))
        axes = self._decoder.config.position_axes
        buffers = functools.partial(StepBuffers, ops, sequences=sequences, blocks=blocks, block_size=size, axes=axes)
        self._buffers = buffers(rows, sliding=budgets.window > 0, context=context_rows(kinds), drafts=budgets.drafts)
        slots = budgets.blocks * size
        self._drafter = head and Drafter(ops, head, self._forward, buffers(sequences), rows, sequences, slots)
        self._last_draws: dict[int, int] = {}
        self._encoder_seconds = self._waited_until = 0.0

    def run(self, step: Step) -> Launch:
        launch = Launch.of(step)
        self.encode(launch)
        self._encoder_seconds += launch.result.encoder_seconds
        self.draft(step)
        self.compute(launch)
        return launch

    @torch.inference_mode()
    def draft(self, step: Step) -> None:
        if self._drafter:
            self._drafter.draft(step)

    @torch.inference_mode()
    def compute(self, launch: Launch) -> None:
        """All up to the logits."""
        launch.started = self._decoder_clock()
        if launch.step.chunks:
            self._decode(launch.step.chunks, launch)

    @torch.inference_mode()
    def sample(self, launch: Launch) -> None:
        if launch.to_sample:
            tokens, launch.logprobs = sampler.sample(self.ops, *launch.to_sample)
            launch.to_sample, launch.tokens = None, self.ops.download([tokens])
            self._forward.keep(tokens)

    @torch.inference_mode()
    def wait(self, launch: Launch) -> StepResult:
        result = launch.result
        tokens, first = launch.tokens()[0].tolist() if launch.tokens else [], 0
        entries = {n: entry for numbers, scores in launch.logprobs for n, entry in zip(numbers, scores(), strict=True)}
        for chunk, outcome in zip(launch.step.chunks, result.chunks, strict=True):
            if chunk.draw:
                end = first + 1 + (accepted(chunk, tokens[first : first + len(chunk.later)]) if chunk.later else 0)
                outcome.token_ids = tokens[first:end]
                outcome.logprobs = [entries[number] for number in range(first, end)] if first in entries else []
                first += 1 + len(chunk.later)
        if self._drafter and launch.batch:
            self._drafter.follow(launch.step.chunks, result.chunks, launch.batch, self.encoder.outputs)
        for outcome, scores in launch.prompt_logprobs:
            outcome.prompt_logprobs += scores()
        started, self._waited_until = max(launch.started, self._waited_until), self._decoder_clock()
        result.decoder_seconds = self._waited_until - started  # steps that overlap share no time
        return result

    def count_experts(self, counting: bool) -> None:
        self._forward.paused = counting
        for pool in self._decoder.pools.values():
            pool.counting = counting

    @torch.inference_mode()
    def take_expert_loads(self) -> dict[PoolId, list[int]]:
        loads = {name: pool.load[:-1].tolist() for name, pool in self._decoder.pools.items()}
        for pool in self._decoder.pools.values():
            pool.load.zero_()
        return loads

    def _new_forward(self, budgets: Budgets, eager: bool) -> Forward:
        return Forward(self.ops, self._decoder, self._caches, budgets, eager)

    def _decoder_clock(self) -> float:
        return time.perf_counter() - self._encoder_seconds

    def _decode(self, chunks: list[Chunk], launch: Launch) -> None:
        rows = sum([len(chunk.token_ids) for chunk in chunks])
        inputs = self._buffers.fill(chunks, self._forward.padded(rows), self._last_draws)
        for context in launch.step.contexts:
            self._forward.store_context(context, self.encoder.outputs, inputs.batch)
        launch.batch, draws = inputs.batch, [draw for chunk in chunks for draw in chunk.draws]
        # No step is launched past one that has drafts.
        self._last_draws = {sequence: n for n, sequence in enumerate(c.sequence for c in chunks if c.draw)}
        if self._forward.replays_whole(chunks):
            logits = self._forward.logits(inputs)[:rows]
        else:
            hidden = self._forward.hidden(inputs, chunks, self.encoder.outputs)
            self._score_prompts(hidden, launch)
            if not draws:
                return
            logits = self._decoder.logits(_drawn(hidden, inputs, len(draws))).float()
        launch.to_sample = logits, sampler.Draws(draws, inputs.settings[: len(draws)])

    def _score_prompts(self, hidden: Tensor, launch: Launch) -> None:
        row = 0
        for chunk, outcome in zip(launch.step.chunks, launch.result.chunks, strict=True):
            for first in range(0, len(chunk.scored), SCORED_ROWS) if chunk.scored else ():
                ids, start = chunk.scored_ids[first : first + SCORED_ROWS], row + chunk.scored[first] - 1 - chunk.start
                logits = self._decoder.logits(hidden[start : start + len(ids)]).float()
                scores = sampler.score(self.ops, logits, self.ops.upload(torch.tensor(ids)), chunk.alternatives)
                launch.prompt_logprobs.append((outcome, scores))
            row += len(chunk.token_ids)


def accepted(chunk: Chunk, drawn: list[int]) -> int:
    """How many drafts stand, given the tokens that were drawn in their places.

    This is rejection sampling for a drafter that is certain of its token: the draft is kept with the model's own
    probability for it, and otherwise the model's draw, which is then from the rest, takes its place.
    """
    checks = zip(drawn, chunk.drafts, chunk.draws, strict=False)
    return next((n for n, (token, draft, draw) in enumerate(checks) if token != draft or draw.final), len(drawn))


def _drawn(hidden: Tensor, inputs: Inputs, draws: int) -> Tensor:
    return hidden if draws == hidden.shape[0] else hidden.index_select(0, inputs.drawn_rows[:draws])
