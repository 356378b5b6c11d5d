"""Sliding-window attention keeps only the latest tokens. A block is freed once the window has passed it.

Blocks are taken a step at a time. That never fails, because each running sequence has been promised the most that it
holds between steps, and a step's worth is kept back for all.
"""

import math
from dataclasses import dataclass

from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.base import CacheGroup, CacheKind, CacheMemory
from mirada.scheduler.sequence import Sequence


def blocks_per_sequence(window: int, block_size: int) -> int:
    """Both ends of the window, and the end of the step, may lie inside a block."""
    return math.ceil(window / block_size) + 2


def _blocks_per_step(budgets: Budgets) -> int:
    return math.ceil(budgets.most_rows / budgets.block_size)


@dataclass(frozen=True)
class SlidingCache(CacheKind):
    window: int
    """The tokens that a row sees, its own included."""

    @property
    def group_name(self) -> str:
        return f"sliding {self.window}"

    def pool_blocks(self, memory: CacheMemory, budgets: Budgets) -> int:
        """It takes none unless a pool of its own leaves more for the other layers."""
        as_full_layers = memory.total // (memory.own_block + memory.other_block)
        per_sequence = blocks_per_sequence(self.window, budgets.block_size)
        least = per_sequence + _blocks_per_step(budgets)
        if self.window >= budgets.max_model_len or least >= as_full_layers:
            return 0
        most = budgets.sequences * per_sequence + _blocks_per_step(budgets)
        return min(most, max(least, as_full_layers // 2))

    def new_group(self, index: int, blocks: int, budgets: Budgets) -> CacheGroup:
        return SlidingGroup(index, blocks, budgets, self.window)


class SlidingGroup(CacheGroup):
    def __init__(self, index: int, blocks: int, budgets: Budgets, window: int) -> None:
        super().__init__(index, blocks, budgets)
        self._window = window
        self._unpromised = blocks - _blocks_per_step(budgets)
        self._first_held: dict[int, int] = {}
        """By sequence. The entries of its table before this one are stale."""

    def held_blocks(self, sequence: Sequence) -> list[int]:
        return sequence.tables[self.index][self._first_held[sequence.id] :]

    def find_prefix(self, sequence: Sequence, keys: list[bytes]) -> int:
        """Only the window before the place where the sequence goes on has to be cached."""
        found = sequence.computed // self.block_size
        after_gap = 0
        for index in range(found, len(keys)):
            if not self.pool.is_cached(keys[index]):
                after_gap = index + 1
            if self._first_visible((index + 1) * self.block_size) >= after_gap:
                found = index + 1
        return found

    def reuse_prefix(self, sequence: Sequence, keys: list[bytes]) -> None:
        table = sequence.tables[self.index]
        first = sequence.computed // self.block_size
        visible = self._first_visible(len(keys) * self.block_size)
        cached = self.pool.share(keys[max(first, visible) :])
        self._release_before(sequence, min(first, visible))
        self.pool.release(table[first:])
        stale = [0] * (len(keys) - first - len(cached))
        table[first:] = stale + cached
        self._first_held[sequence.id] = visible

    def commit(self, sequence: Sequence, keys: list[bytes]) -> None:
        first = max(sequence.committed_blocks, self._first_held[sequence.id])
        self.pool.publish(sequence.tables[self.index][first : len(keys)], keys[first:])

    def can_admit(self, sequence: Sequence, keys: list[bytes]) -> bool:
        return self._most_held(sequence) <= self._unpromised

    def admit(self, sequence: Sequence) -> None:
        self._unpromised -= self._most_held(sequence)
        self._first_held.setdefault(sequence.id, 0)

    def reserve(self, sequence: Sequence, end: int) -> int:
        return self._extend_table(sequence, end)

    def free(self, sequence: Sequence) -> None:
        self.pool.release(self.held_blocks(sequence))
        del self._first_held[sequence.id]
        self._unpromised += self._most_held(sequence)

    def trim(self, running: list[Sequence]) -> None:
        for sequence in running:
            table = sequence.tables[self.index]
            while (len(table) - 1) * self.block_size >= sequence.computed:  # The block held only rejected drafts.
                self.pool.release([table.pop()])
            self._release_before(sequence, self._first_visible(sequence.computed))

    def _most_held(self, sequence: Sequence) -> int:
        return min(blocks_per_sequence(self._window, self.block_size), math.ceil(sequence.max_length / self.block_size))

    def _first_visible(self, token: int) -> int:
        """The index of the first block that this token sees."""
        return max(0, token + 1 - self._window) // self.block_size

    def _release_before(self, sequence: Sequence, index: int) -> None:
        first = self._first_held.get(sequence.id, 0)
        if first < index:
            self.pool.release(sequence.tables[self.index][first:index])
            self._first_held[sequence.id] = index
