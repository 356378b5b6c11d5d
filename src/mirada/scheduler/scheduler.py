"""Decides what each step computes.

A sequence waits until the caches have room for its whole prompt. It is then prefilled, in as many chunks as the steps
need, and becomes a stream, which decodes a token in each step. When a stream needs a block and there is none, the last
sequence in rank is pre-empted: it gives its blocks up, waits again, and is later prefilled with its answer so far.

A step goes through `schedule`, `restrict` and `advance`. The next may be scheduled before its tokens are in. Steps run
in the order in which they were scheduled, and only the latest may be taken back.
"""

import bisect
import math
from operator import attrgetter

from mirada.core.media import Unit
from mirada.core.step import AWAITED, Chunk, ChunkResult, Step, StepResult
from mirada.scheduler.adapters import AdapterQueue
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.manager import CacheManager
from mirada.scheduler.drafting import MOST_ROWS, SURER_THAN_DRAFTING, Drafting, most_samples, predicted_drafts
from mirada.scheduler.encoder import EncoderCacheManager
from mirada.scheduler.restrictions import restrict_samples
from mirada.scheduler.sequence import Sequence

_RANK = attrgetter("rank")


class Scheduler:
    def __init__(self, budgets: Budgets, drafting: Drafting | None = None, adapter_slots: int = 0) -> None:
        self.budgets = budgets
        self.drafting = drafting
        self.caches = CacheManager(budgets)
        self.encoder = EncoderCacheManager(budgets.encoder_step_tokens, budgets.encoder_cache_bytes)
        self._adapters = AdapterQueue(adapter_slots)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        """Both are in order of rank."""
        self.preemptions = 0
        self._by_id: dict[int, Sequence] = {}
        self._predicted: set[Sequence] = set()
        """Those that have a prediction. While there are none, steps spend nothing on looking for them."""
        self._lookahead = 1 if drafting and drafting.needs_every_token else 0
        self._latest_step = Step()
        self._latest_prefills: list[Sequence] = []
        self._latest_has_predicted = False

    def add(self, sequence: Sequence) -> None:
        """The caller sees to it that the sequence, alone, never outgrows the cache."""
        self._by_id[sequence.id] = sequence
        if sequence.prediction:
            self._predicted.add(sequence)
        bisect.insort(self.waiting, sequence, key=_RANK)

    def remove(self, sequence: Sequence) -> None:
        """It has finished, failed or been aborted. Steps run in order, so its blocks are free at once."""
        del self._by_id[sequence.id]
        self._predicted.discard(sequence)
        if sequence in self.running:
            self.running.remove(sequence)
            self.caches.free(sequence)
        else:
            del self.waiting[bisect.bisect_left(self.waiting, sequence.rank, key=_RANK)]
        if self.drafting:
            self.drafting.forget(sequence)

    def forget_prefixes(self) -> None:
        self.caches.forget_prefixes()

    @property
    def needs_tokens(self) -> bool:
        """Whether a step's tokens must be in before the next is scheduled."""
        if self._latest_has_predicted or (self._predicted and any(map(_expects_drafts, self.running))):
            return True
        if not self.drafting:
            return False
        return self.drafting.needs_every_token or self.drafting.least_chance(len(self.running)) is not None

    # ---- Making a step

    def schedule(self) -> Step:
        # In a pipeline, steps are scheduled while an earlier one is still checking drafts.
        self.caches.trim([one for one in self.running if not one.has_open_drafts] if self._predicted else self.running)
        self._reserve_for_streams()
        self._admit()
        streams, prefills = self._ready()

        # Streams go first, so that a long prompt does not pause those that came after it.
        step = Step([sequence.decode_chunk() for sequence in streams])
        token_budget = self.budgets.step_tokens - len(streams)
        if streams:
            token_budget = min(token_budget, self.budgets.tokens_beside_streams)
        units = self._add_prefills(step, prefills, token_budget)
        self._latest_has_predicted = False
        if self._predicted and streams:
            self._add_predicted(step, streams, SURER_THAN_DRAFTING if self.drafting and not prefills else 0)
        # Beside a prefill, a step has no arithmetic to spare for guesses that are less sure.
        if self.drafting and streams and not prefills:
            self._add_drafts(step, streams, self.drafting)
        self.encoder.plan(step, units)
        self._adapters.assign(step, self._by_id, self.running)

        self._latest_step = step
        self._latest_prefills = prefills
        return step

    def _reserve_for_streams(self) -> None:
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            decodes = sequence.is_decoding and sequence.length < sequence.max_length and not sequence.has_open_drafts
            if decodes and self.caches.reserve(sequence, sequence.length) < sequence.length:
                self._preempt(self.running[-1])
            else:
                index += 1

    def _admit(self) -> None:
        """It goes in order of rank, so that small requests cannot starve a large one. Only a sequence that waits for a
        slot for its adapter is passed."""
        for sequence in self._adapters.candidates(self.waiting, self.running):
            while obstacle := self._adapters.obstacle(sequence, self.running):
                self._preempt(obstacle)
            if sequence.has_open_drafts or not self._admit_one(sequence):
                return

    def _admit_one(self, sequence: Sequence) -> bool:
        # With more sequences than a step has tokens, the streams could leave none for a prefill, for ever.
        most_running = min(self.budgets.sequences, self.budgets.step_tokens)
        while not (len(self.running) < most_running and self.caches.admit(sequence)):
            if not (self.running and self.running[-1].priority > sequence.priority):
                return False
            self._preempt(self.running[-1])
        del self.waiting[bisect.bisect_left(self.waiting, sequence.rank, key=_RANK)]
        bisect.insort(self.running, sequence, key=_RANK)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.caches.free(sequence)
        sequence.preempt()
        bisect.insort(self.waiting, sequence, key=_RANK)
        self.preemptions += 1

    def _ready(self) -> tuple[list[Sequence], list[Sequence]]:
        """The streams and the prefills that may have a chunk in this step."""
        unfinished = [sequence for sequence in self.running if sequence.length < sequence.max_length]
        streams = [sequence for sequence in unfinished if sequence.is_decoding]
        prefills = [sequence for sequence in unfinished if not sequence.is_decoding]
        if self.budgets.batches > 1:
            # The streams are dealt out, so that every stage of the pipeline has a batch to work on.
            batch_size = math.ceil(len(streams) / self.budgets.batches)
            streams = [sequence for sequence in streams if not sequence.awaits_token][:batch_size]
            prefills = [sequence for sequence in prefills if not sequence.awaits_token]
        return streams, prefills

    def _add_prefills(self, step: Step, prefills: list[Sequence], token_budget: int) -> dict[int, list[Unit]]:
        """Adds a chunk for each that has its media encoded. Returns, by sequence, the units that are needed soon."""
        units: dict[int, list[Unit]] = {}
        for sequence in prefills:
            # This comes before every chunk, so that requests that arrive together share their prefix too.
            self.caches.skip_cached(sequence)
            units[sequence.id] = self._units_ahead(sequence)
            if token_budget <= 0 or not self.encoder.has(units[sequence.id]):
                continue
            end = self.caches.reserve(sequence, _chunk_end(sequence, token_budget))
            if span := sequence.prompt.span_across(end):
                end = span.start
            if end > sequence.computed:
                token_budget -= end - sequence.computed
                self.caches.prepare(sequence, step)
                step.chunks.append(sequence.prefill_chunk(end, self._lookahead))
                self.caches.commit(sequence)
        return units

    def _units_ahead(self, sequence: Sequence) -> list[Unit]:
        """Those that its next chunk needs, if that fills a whole step."""
        end = _chunk_end(sequence, self.budgets.step_tokens) + self._lookahead
        placements = sequence.prompt.placed_between(sequence.computed, end)
        return self.caches.units_needed(sequence) + [placement.unit for placement in placements]

    def _add_predicted(self, step: Step, streams: list[Sequence], least_first: float) -> None:
        budgets = self.budgets
        rows = sum(len(chunk.token_ids) for chunk in step.chunks)
        token_budget = min(budgets.step_tokens - rows, most_samples(budgets) - len(step.chunks))
        if not self._predicted.issuperset(streams):
            # The other streams wait no longer for these rows than they would for a prompt's.
            token_budget = min(token_budget, budgets.tokens_beside_streams + len(streams) - rows)
        pairs = zip(streams, step.chunks, strict=False)
        chunks = {sequence: chunk for sequence, chunk in pairs if chunk.token_ids[-1] != AWAITED}
        chosen = predicted_drafts(chunks, rows, budgets.balanced_rows, token_budget, least_first)
        for sequence, drafts in chosen.items():
            if self._append_drafts(sequence, chunks[sequence], drafts):
                chunks[sequence].is_predicted = True
                self._latest_has_predicted = True

    def _add_drafts(self, step: Step, streams: list[Sequence], drafting: Drafting) -> None:
        least_chance = drafting.least_chance(len(streams))
        if least_chance is None:
            return
        step.least_chance = least_chance
        token_budget = min(self.budgets.step_tokens, MOST_ROWS, most_samples(self.budgets))
        token_budget -= sum(len(chunk.token_ids) for chunk in step.chunks)
        for sequence, chunk in zip(streams, step.chunks, strict=True):
            most = min(token_budget, sequence.max_length - sequence.length)
            if most <= 0 or chunk.token_ids[-1] == AWAITED or chunk.is_predicted:
                continue
            if drafts := drafting.propose(sequence, least_chance)[:most]:
                token_budget -= self._append_drafts(sequence, chunk, drafts)

    def _append_drafts(self, sequence: Sequence, chunk: Chunk, drafts: list[int]) -> int:
        """Returns how many found room. Drafts take only spare blocks, and pre-empt nobody."""
        count = self.caches.reserve(sequence, chunk.end + len(drafts)) - chunk.end
        sequence.add_drafts(chunk, drafts[:count])
        return count

    # ---- Following a step. Sequences that were removed meanwhile are passed over.

    def update_encoder(self, result: StepResult) -> list[tuple[Sequence, str]]:
        """Comes before the next `schedule`. Returns the sequences whose media could not be encoded, and why."""
        self.encoder.update(result)
        if not result.failed:
            return []
        failures = []
        for sequence in self.running:
            reasons = [result.failed[unit.key] for unit in self._units_ahead(sequence) if unit.key in result.failed]
            if reasons:
                failures.append((sequence, reasons[0]))
        return failures

    def restrict(self, step: Step) -> None:
        """Completes the step's samples, once the step before it has been passed to `advance`."""
        for chunk in step.chunks:
            if chunk.samples and (sequence := self._by_id.get(chunk.sequence)):
                restrict_samples(sequence, chunk)

    def advance(self, step: Step, results: list[ChunkResult]) -> None:
        """Takes in the step's tokens."""
        for chunk, result in zip(step.chunks, results, strict=True):
            if result.token_ids and (sequence := self._by_id.get(chunk.sequence)):
                sequence.append(result.token_ids)
                self.caches.commit(sequence)
                if self.drafting and not chunk.is_predicted:
                    self.drafting.observe(sequence, chunk.num_drafts, len(result.token_ids) - 1)

    def is_latest(self, step: Step) -> bool:
        return step is self._latest_step

    def take_back(self, step: Step) -> Sequence | None:
        """The latest step could not run, and all before it are in. Returns the sequence that asked the most of it.

        Prefills start again, since they may share blocks that this step was to write. Streams lose nothing, unless
        the step may have overwritten what they started from.
        """
        rows: dict[Sequence, int] = {}
        for chunk in step.chunks:
            if sequence := self._by_id.get(chunk.sequence):
                sequence.put_back(chunk)
                rows[sequence] = len(chunk.token_ids)
        self.caches.forget_prefixes()
        self._adapters.forget()
        spoilt = list(rows) if self.caches.updates_in_place else []
        for sequence in self._latest_prefills + spoilt:
            if sequence in self.running:
                self._preempt(sequence)
        return max(rows, key=lambda sequence: (rows[sequence], sequence.rank), default=None)


def _expects_drafts(sequence: Sequence) -> bool:
    return sequence.is_decoding and sequence.prediction is not None and sequence.prediction.is_of_use


def _chunk_end(sequence: Sequence, token_budget: int) -> int:
    """A token of a span needs the keys and values of all the later ones, so a chunk goes on to the span's end."""
    end = min(sequence.length, sequence.computed + token_budget)
    span = sequence.prompt.span_across(end)
    return span.stop if span else end
