"""Decides what each step computes.

A sequence gets blocks for all its tokens when it is admitted, so a prompt never stalls half-way. Only
decoding asks for more, and when there are none the last sequence in rank gives its blocks up and waits.

A step may be scheduled before the tokens of the one before it are in. Steps run in the order in which they
were scheduled, and only the latest may be taken back.
"""

import bisect
import math
from operator import attrgetter

from mirada.core.media import Unit
from mirada.core.step import AWAITED, Chunk, ChunkResult, Context, Step, StepResult
from mirada.scheduler.blocks import BlockPool
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.drafting import MOST_ROWS, Drafting
from mirada.scheduler.encoder import EncoderAccounts
from mirada.scheduler.sequence import Sequence
from mirada.scheduler.window import WindowBlocks

_RANK = attrgetter("rank")


class Scheduler:
    def __init__(self, budgets: Budgets, drafting: Drafting | None = None) -> None:
        self.budgets, self.drafting = budgets, drafting
        self._peeks = bool(drafting and drafting.needs_every_token)
        self.pool = BlockPool(budgets.blocks)
        sliding = budgets.window, budgets.window_blocks, budgets.block_size, budgets.step_tokens
        self.windows = WindowBlocks(*sliding) if budgets.window else None
        self.encoder = EncoderAccounts(budgets.encoder_step_tokens, budgets.encoder_cache_bytes)
        self.waiting: list[Sequence] = []  # both in order of rank
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._by_id: dict[int, Sequence] = {}
        self._latest: tuple[Step, list[Sequence]] = Step(), []  # with the prompts, even those that it had no room for

    def add(self, sequence: Sequence) -> None:
        """The caller sees to it that the sequence, alone, never outgrows the cache."""
        self._by_id[sequence.id] = sequence
        bisect.insort(self.waiting, sequence, key=_RANK)

    def remove(self, sequence: Sequence) -> None:
        """It has finished, failed or been aborted. Steps run in order, so its blocks are free at once."""
        del self._by_id[sequence.id]
        for queue in (self.running, self.waiting):
            index = bisect.bisect_left(queue, sequence.rank, key=_RANK)
            if queue[index : index + 1] == [sequence]:
                del queue[index]
        self._release(sequence)
        if self.drafting:
            self.drafting.forget(sequence)

    @property
    def needs_tokens(self) -> bool:
        """Whether a step's tokens must be in before the next is scheduled."""
        return self._peeks or bool(self.drafting and self.drafting.least_chance(len(self.running)))

    def forget_prefixes(self) -> None:
        self.pool.forget_all()
        if self.windows:
            self.windows.pool.forget_all()

    def schedule(self) -> Step:
        if self.windows:
            for sequence in self.running:
                self.windows.slide(sequence)
        self._grow()
        self._admit()
        step, room = Step(), self.budgets.step_tokens
        streams, prompts = self._ready()
        self._latest = step, prompts
        # Decoding goes first, so that a long prompt does not pause the streams that came after it.
        if streams:
            step.chunks = [self._take(sequence, 1) for sequence in streams]
            room = min(room - len(streams), self.budgets.tokens_beside_streams)
            if self.drafting and not prompts:  # beside a prompt, a step has no arithmetic to spare
                self._add_drafts(self.drafting, step, streams)
        ahead: dict[Sequence, list[Unit]] = {}
        for sequence in prompts:
            self._skip_cached(sequence)
            ahead[sequence] = self._units_ahead(sequence)
            if room and self.encoder.has(ahead[sequence]):
                if unit := sequence.awaited_context:
                    step.contexts.append(Context(unit, sequence.context_blocks))
                    sequence.has_context = True
                step.chunks.append(self._take(sequence, room))
                room -= len(step.chunks[-1].token_ids)
        wanted: dict[bytes, Unit] = {}
        for unit in (unit for sequence in prompts for unit in ahead[sequence]):  # the encoder goes by rank
            if unit.key not in wanted or not unit.encoded:  # one request may hold an output that another lacks
                wanted[unit.key] = unit
        step.encode, step.evict = self.encoder.plan(wanted)
        for sequence in prompts if step.encode else ():
            for key in {unit.key for unit in ahead[sequence] if not unit.encoded}:
                step.waiting.setdefault(key, []).append(sequence.id)
        return step

    def restrict(self, step: Step) -> None:
        """Completes the step's draws, once the step before it has been passed to `advance`."""
        for chunk in step.chunks:
            if chunk.draw and (sequence := self._by_id.get(chunk.sequence)):
                sequence.restrict(chunk)

    def advance(self, step: Step, outcomes: list[ChunkResult]) -> None:
        """Takes in a step's tokens, except those of sequences that were removed meanwhile."""
        size = self.budgets.block_size
        for chunk, outcome in zip(step.chunks, outcomes, strict=True):
            if outcome.token_ids and (sequence := self._by_id.get(chunk.sequence)):
                sequence.advance(outcome)
                first, known = chunk.end - len(chunk.later), min(len(sequence.tokens), sequence.computed)
                if known // size > first // size:  # accepted drafts, or the awaited token, filled a block
                    self._publish(sequence, first, known)
                if self.drafting:
                    self.drafting.observe(sequence, len(chunk.later), len(outcome.token_ids) - 1)

    def is_latest(self, step: Step) -> bool:
        return step is self._latest[0]

    def take_back(self, step: Step) -> Sequence | None:
        """The latest step could not run, and all before it are in. Returns the sequence that asked the most of it.

        Streams lose nothing. Prompts start again, since they may share blocks that this step was to write.
        """
        chunks = {self._by_id[chunk.sequence]: chunk for chunk in step.chunks if chunk.sequence in self._by_id}
        for sequence, chunk in chunks.items():
            sequence.put_back(chunk)
        self.forget_prefixes()
        for sequence in set(self._latest[1]).intersection(self.running):
            self._preempt(sequence)
        return max(chunks, key=lambda sequence: (len(chunks[sequence].token_ids), sequence.rank), default=None)

    def update_encoder(self, result: StepResult) -> list[tuple[Sequence, str]]:
        """Before the next `schedule`. Returns the sequences whose media could not be encoded, with the reasons."""
        self.encoder.update(result)
        failures = []
        for sequence in self.running if result.failed else ():
            reasons = [result.failed[unit.key] for unit in self._units_ahead(sequence) if unit.key in result.failed]
            failures += [(sequence, reason) for reason in reasons[:1]]
        return failures

    def _ready(self) -> tuple[list[Sequence], list[Sequence]]:
        """Those that may decode in this step, and those that have more to compute."""
        streams: list[Sequence] = []
        prompts: list[Sequence] = []
        for sequence in self.running:
            if sequence.length < sequence.longest:
                (streams if sequence.is_decoding else prompts).append(sequence)
        if (batches := self.budgets.batches) == 1:
            return streams, prompts
        share = math.ceil(len(streams) / batches)  # so that every stage has a batch to work on
        return [s for s in streams if not s.awaits_token][:share], [s for s in prompts if not s.awaits_token]

    def _add_drafts(self, drafting: Drafting, step: Step, streams: list[Sequence]) -> None:
        """Drafts take only spare blocks, and pre-empt nobody."""
        room, size = min(self.budgets.step_tokens, MOST_ROWS) - len(streams), self.budgets.block_size
        step.least_chance = drafting.least_chance(len(streams)) or 0
        for sequence, chunk in zip(streams, step.chunks, strict=True) if step.least_chance else ():
            if chunk.token_ids[-1] == AWAITED:
                continue
            spare = (len(sequence.blocks) + self.pool.available) * size - chunk.end
            most = min(room, spare, sequence.longest - sequence.length)
            if most > 0 and (drafts := drafting.propose(sequence, step.least_chance)[:most]):
                sequence.add_drafts(chunk, drafts)
                room -= len(drafts)
                while len(sequence.blocks) * size < chunk.end:
                    sequence.blocks.append(self.pool.allocate())
                if self.windows:
                    self.windows.cover(sequence, chunk.end)

    def _grow(self) -> None:
        size = self.budgets.block_size
        for sequence in [sequence for sequence in self.running if len(sequence.blocks) * size < sequence.length]:
            while sequence.blocks and len(sequence.blocks) < self._blocks_for(sequence):
                if self.pool.available:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    self._preempt(self.running[-1])

    def _admit(self) -> None:
        """Strictly in order of rank, so that small requests cannot starve a large one."""
        while self.waiting:
            sequence = self.waiting[0]
            if self._fits(sequence):
                del self.waiting[0]
                self._skip_cached(sequence)
                missing = self._blocks_for(sequence) - len(sequence.blocks)
                sequence.blocks += [self.pool.allocate() for _ in range(missing)]
                sequence.context_blocks = [self.pool.allocate() for _ in range(self.budgets.context_blocks)]
                bisect.insort(self.running, sequence, key=_RANK)
            elif self.running and self.running[-1].priority > sequence.priority:
                self._preempt(self.running[-1])
            else:
                return

    def _fits(self, sequence: Sequence) -> bool:
        # With more sequences than a step has tokens, those that decode could leave none for a prompt, for ever.
        if len(self.running) >= min(self.budgets.sequences, self.budgets.step_tokens):
            return False
        if self.windows and not self.windows.has_room([*self.running, sequence]):
            return False
        shared = sum(map(self.pool.is_owned, self._cached_blocks(sequence)))
        return self._blocks_for(sequence) + self.budgets.context_blocks - shared <= self.pool.available

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._release(sequence)
        sequence.was_preempted |= sequence.computed > sequence.cached_tokens
        sequence.computed = 0
        if not sequence.was_preempted:
            sequence.cached_tokens = 0
        bisect.insort(self.waiting, sequence, key=_RANK)
        self.preemptions += 1

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        """The cached blocks that continue the sequence from the block that it has reached."""
        size = self.budgets.block_size
        found: list[int] = []
        for index in range(sequence.computed // size, sequence.skippable // size if self.budgets.prefix_caching else 0):
            if (block := self.pool.find(sequence.block_key(index, size))) is None:
                break
            found.append(block)
        return found[: self.windows.skippable(sequence, len(found))] if self.windows else found

    def _skip_cached(self, sequence: Sequence) -> None:
        """Looked for before every chunk, so that requests that arrive together share their prefix too."""
        if not (found := self._cached_blocks(sequence)):
            return
        if self.windows:
            self.windows.skip(sequence, len(found))
        first = sequence.computed // self.budgets.block_size
        last = first + len(found)
        for block in found:
            self.pool.share(block)
        for block in sequence.blocks[first:last]:
            self.pool.release(block)
        sequence.blocks[first:last] = found
        if not sequence.was_preempted:
            sequence.cached_tokens += last * self.budgets.block_size - sequence.computed
        sequence.computed = last * self.budgets.block_size

    def _units_ahead(self, sequence: Sequence) -> list[Unit]:
        if unit := sequence.awaited_context:
            return [unit]
        end = sequence.computed + self.budgets.step_tokens + self._peeks
        return [placement.unit for placement in sequence.prompt.placed_between(sequence.computed, end)]

    def _take(self, sequence: Sequence, most: int) -> Chunk:
        chunk, size = sequence.take(most, self._peeks), self.budgets.block_size
        if self.windows:
            self.windows.cover(sequence, chunk.end)
        known = sequence.computed - (chunk.token_ids[-1] == AWAITED)
        # A layer stores the KV of all rows before any row attends, so this very step can already share the blocks.
        if known // size > chunk.start // size:
            self._publish(sequence, chunk.start, known)
        return chunk

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        """The blocks that these tokens fill."""
        size = self.budgets.block_size
        for index in range(start // size, end // size if self.budgets.prefix_caching else 0):
            self.pool.publish(sequence.blocks[index], sequence.block_key(index, size))
            if self.windows:
                self.windows.publish(sequence, index)

    def _blocks_for(self, sequence: Sequence) -> int:
        stored = min(sequence.length, sequence.longest - 1) if self.budgets.blocks else 0
        return math.ceil(stored / self.budgets.block_size)

    def _release(self, sequence: Sequence) -> None:
        # In reverse, so that the tail is evicted before the prefix that it needs.
        for block in reversed(sequence.blocks + sequence.context_blocks):
            self.pool.release(block)
        sequence.blocks, sequence.context_blocks, sequence.has_context = [], [], False
        if self.windows:
            self.windows.release(sequence)
