"""One step on one device: encode, run the decoder, sample.

A step is `run`, then `sample`, then `wait`, and only the last waits for the device. The next step may be `run`
before it, and takes the tokens that it awaits from the device's memory.
"""

import dataclasses
import math
import time

import torch
from torch import Tensor

from mirada.core.step import Chunk, Step, StepResult
from mirada.layers.drafts.base import DraftHead
from mirada.layers.model import Model
from mirada.ops.interface import Ops
from mirada.ops.place import PoolId
from mirada.runner import sampler
from mirada.runner.alignment import AlignmentReader
from mirada.runner.buffers import Inputs, StepBuffers
from mirada.runner.drafter import Drafter
from mirada.runner.executor import Launch, LocalExecutor
from mirada.runner.forward import Forward
from mirada.runner.profiling import example_chunk, example_settings
from mirada.scheduler.budgets import Budgets

SCORED_ROWS = 32  # So many prompt tokens are scored at once, since each takes a row of logits.


class Runner(LocalExecutor):
    def __init__(self, ops: Ops, model: Model, budgets: Budgets, head: DraftHead | None = None) -> None:
        super().__init__(ops, model)
        self._decoder = model.decoder
        self._budgets = budgets
        self._caches = [ops.new_cache(kind, budgets.slots_for(kind)) for kind in self._decoder.cache_kinds]
        self._forward = self._new_forward(budgets)
        rows = self._forward.padded(budgets.most_rows)
        sequences = self._forward.padded(budgets.sequences)
        axes = self._decoder.config.position_axes
        self._buffers = StepBuffers(ops, budgets, rows, sequences, axes)
        taps = self._decoder.tap_alignment(rows)
        self._alignment = AlignmentReader(ops, taps) if taps else None
        self._drafter: Drafter | None = None
        if head:
            own = dataclasses.replace(budgets, caches=budgets.caches[:1], drafts=0)  # A head has full attention.
            buffers = StepBuffers(ops, own, sequences, sequences, axes)
            self._drafter = Drafter(ops, head, self._forward, buffers, rows, sequences, own.slots_for(head.cache_kind))
        self._last_samples: dict[int, int] = {}
        self._encoder_seconds = 0.0
        self._waited_until = 0.0

    @torch.inference_mode()
    def warm_up(self, additions: int) -> None:
        """Runs a step of each size that the back end names, so that no request waits for a compiler or a recording.

        `additions` is how many the encoder's output has. Ranks that share layers make the same passes in one order.
        """
        forward = self._forward
        for size in forward.replays.warm_up_sizes:
            rows = min(size, forward.padded(self._budgets.step_tokens))
            inputs = self._buffers.fill([example_chunk(self._budgets, rows, self._decoder.config.vocabulary)], rows, {})
            if self._decoder.adapters.count:
                with forward.adapting([], rows, always=True):
                    self._warm_up_passes(inputs, rows, additions)
            self._warm_up_passes(inputs, rows, additions)
            if self._drafter:
                self._drafter.warm_up(inputs.batch)

    def _warm_up_passes(self, inputs: Inputs, rows: int, additions: int) -> None:
        forward = self._forward
        for count in sorted({0, additions}):
            x = self._decoder.embed(inputs.token_ids)
            hidden = forward.through_layers([x, *(x.clone() for _ in range(count))], inputs.batch)
        if rows <= forward.most_sampled_rows:
            logits = forward.logits(inputs) if forward.gives_logits else self._decoder.logits(hidden).float()
            if logits.numel():  # A stage before the last has none.
                self.ops.sample(logits, self.ops.upload(example_settings(rows)))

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
        for slot, half in launch.step.adapter_loads:
            self._decoder.adapters.load(slot, half)
        if launch.step.chunks:
            self._decode(launch.step.chunks, launch)
            if self._alignment:
                self._alignment.read_queries(launch)

    @torch.inference_mode()
    def sample(self, launch: Launch) -> None:
        if launch.to_sample:
            logits, samples = launch.to_sample
            launch.to_sample = None
            peaks = logits.amax(dim=1)  # The sampler would take NaN for any other number.
            tokens, launch.logprobs = sampler.sample(self.ops, logits, samples)
            launch.tokens_and_peaks = self.ops.download([tokens, peaks])
            self._forward.keep(tokens)

    @torch.inference_mode()
    def wait(self, launch: Launch) -> StepResult:
        result = launch.result
        if launch.tokens_and_peaks:
            tokens, peaks = (values.tolist() for values in launch.tokens_and_peaks())
            self._take_tokens(launch, tokens)
            if not math.isfinite(sum(peaks)):
                self._report_broken(launch, peaks)
        if self._drafter and launch.batch:
            self._drafter.follow(launch.step.chunks, result.chunks, launch.batch, self.encoder.outputs)
        for outcome, scores in launch.prompt_logprobs:
            outcome.prompt_logprobs += scores()
        for deliver in launch.deliveries:
            deliver()
        started = max(launch.started, self._waited_until)  # Steps that overlap share no time.
        self._waited_until = self._decoder_clock()
        result.decoder_seconds = self._waited_until - started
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

    def _new_forward(self, budgets: Budgets) -> Forward:
        return Forward(self.ops, self._decoder, self._caches, budgets)

    def _decoder_clock(self) -> float:
        return time.perf_counter() - self._encoder_seconds

    def _decode(self, chunks: list[Chunk], launch: Launch) -> None:
        forward = self._forward
        adapters = self._decoder.adapters
        rows = sum([len(chunk.token_ids) for chunk in chunks])
        inputs = self._buffers.fill(chunks, forward.padded(rows), self._last_samples)
        for context in launch.step.contexts:
            with adapters.serving_slots([chunk.adapter_slot for chunk in chunks if context.blocks in chunk.tables]):
                forward.store_context(context, self.encoder.outputs, inputs.batch)
            if self._alignment:
                self._alignment.read_keys(context, launch)
        launch.batch = inputs.batch
        samples = [sample for chunk in chunks for sample in chunk.samples]
        # No step is launched past one that has drafts, so each of these sequences has one sample.
        sampled = [chunk.sequence for chunk in chunks if chunk.samples]
        self._last_samples = {sequence: number for number, sequence in enumerate(sampled)}

        only_samples = len(samples) == rows and not any(chunk.placements or chunk.scoring for chunk in chunks)
        sampled_slots = [chunk.adapter_slot for chunk in chunks for _ in chunk.samples]
        if only_samples and forward.gives_logits and not adapters.change_vocabulary(sampled_slots):
            with forward.adapting(chunks, len(inputs.token_ids)):
                logits = forward.logits(inputs)[:rows]
        else:
            needs_all_rows = len(samples) == rows or any(chunk.scoring for chunk in chunks)
            tail = needs_all_rows or not forward.skips_tail(rows)
            with forward.adapting(chunks, len(inputs.token_ids)):
                hidden = forward.hidden(inputs, chunks, self.encoder.outputs, tail)
            self._score_prompts(hidden, launch)
            if not samples:
                return
            hidden = hidden.index_select(0, inputs.sampled_rows[: len(samples)])
            with adapters.serving_slots(sampled_slots):
                if not tail:
                    hidden = forward.through_tail(hidden, inputs, chunks)
                logits = self._decoder.logits(hidden).float()
        launch.to_sample = logits, sampler.Samples(samples, inputs.settings[: len(samples)])

    def _take_tokens(self, launch: Launch, tokens: list[int]) -> None:
        entries = {
            number: entry
            for numbers, scores in launch.logprobs
            for number, entry in zip(numbers, scores(), strict=True)
        }
        first = 0
        for chunk, outcome in zip(launch.step.chunks, launch.result.chunks, strict=True):
            if count := len(chunk.samples):
                end = first + 1
                if count > 1:
                    end += accepted(chunk, tokens[first : first + count - 1])
                outcome.token_ids = tokens[first:end]
                if first in entries:
                    outcome.logprobs = [entries[number] for number in range(first, end)]
                first += count

    def _report_broken(self, launch: Launch, peaks: list[float]) -> None:
        owners = [chunk.sequence for chunk in launch.step.chunks for _ in chunk.samples]
        for sequence, peak in zip(owners, peaks, strict=True):
            if not math.isfinite(peak):
                launch.result.broken[sequence] = sampler.not_finite("the model's output", self.ops.dtype)

    def _score_prompts(self, hidden: Tensor, launch: Launch) -> None:
        row = 0
        for chunk, outcome in zip(launch.step.chunks, launch.result.chunks, strict=True):
            if scoring := chunk.scoring:
                for first in range(0, len(scoring.indices), SCORED_ROWS):
                    ids = scoring.token_ids[first : first + SCORED_ROWS]
                    start = row + scoring.indices[first] - 1 - chunk.start
                    with self._decoder.adapters.serving_slots([chunk.adapter_slot]):
                        logits = self._decoder.logits(hidden[start : start + len(ids)]).float()
                    scores = sampler.score(self.ops, logits, self.ops.upload(torch.tensor(ids)), scoring.alternatives)
                    launch.prompt_logprobs.append((outcome, scores))
            row += len(chunk.token_ids)


def accepted(chunk: Chunk, sampled: list[int]) -> int:
    """How many drafts stand, given the tokens that were sampled in their places.

    This is rejection sampling for a drafter that is certain of its token: the draft is kept with the model's own
    probability for it, and otherwise the model's token, which is then from the rest, takes its place.
    """
    for number, (token, draft, sample) in enumerate(zip(sampled, chunk.drafts, chunk.samples, strict=False)):
        if token != draft or sample.final:
            return number
    return len(sampled)
