"""Full attention keeps the keys and values of every token.

A sequence gets blocks for its whole prompt when it is admitted, so a prefill never stalls half-way.
"""

import math
from dataclasses import dataclass

from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.base import CacheGroup, CacheKind, CacheMemory
from mirada.scheduler.sequence import Sequence

MOST_SLOTS = 2**31 - 1  # A slot is a 32-bit index.


@dataclass(frozen=True)
class FullCache(CacheKind):
    @property
    def group_name(self) -> str:
        return "full"

    def pool_blocks(self, memory: CacheMemory, budgets: Budgets) -> int:
        """It takes all that the other groups have left. Without any layers its blocks cost nothing."""
        if memory.own_block:
            blocks = memory.total // memory.own_block
        else:
            blocks = budgets.sequences * self.table_length(budgets.max_model_len, budgets.block_size)
        return min(blocks, MOST_SLOTS // budgets.block_size)

    def new_group(self, index: int, blocks: int, budgets: Budgets) -> CacheGroup:
        return FullGroup(index, blocks, budgets)


class FullGroup(CacheGroup):
    def find_prefix(self, sequence: Sequence, keys: list[bytes]) -> int:
        for index in range(sequence.computed // self.block_size, len(keys)):
            if not self.pool.is_cached(keys[index]):
                return index
        return len(keys)

    def reuse_prefix(self, sequence: Sequence, keys: list[bytes]) -> None:
        table = sequence.tables[self.index]
        first = sequence.computed // self.block_size
        cached = self.pool.share(keys[first:])
        self.pool.release(table[first : len(keys)])
        table[first : len(keys)] = cached

    def commit(self, sequence: Sequence, keys: list[bytes]) -> None:
        # A layer stores the KV of all rows before any row attends, so even the step that writes a block can share it.
        first = sequence.committed_blocks
        self.pool.publish(sequence.tables[self.index][first : len(keys)], keys[first:])

    def can_admit(self, sequence: Sequence, keys: list[bytes]) -> bool:
        blocks = math.ceil(_stored_tokens(sequence) / self.block_size)
        return blocks - self.pool.count_owned(keys) <= self.pool.available

    def admit(self, sequence: Sequence) -> None:
        self._extend_table(sequence, _stored_tokens(sequence))

    def reserve(self, sequence: Sequence, end: int) -> int:
        return self._extend_table(sequence, end)

    def free(self, sequence: Sequence) -> None:
        # They go in reverse, so that the tail is evicted before the prefix that it needs.
        self.pool.release(reversed(sequence.tables[self.index]))


def _stored_tokens(sequence: Sequence) -> int:
    """The very last token of a sequence is never computed."""
    return min(sequence.length, sequence.max_length - 1)
