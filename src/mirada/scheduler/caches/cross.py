"""Cross-attention keeps the keys and values of a prompt's context: the encoder's output, which all its tokens see.

They are written once, before the sequence's first chunk. They are freed with the sequence and never shared, since
making them again costs a tenth of encoding.
"""

import math
from dataclasses import dataclass

from mirada.core.media import Unit
from mirada.core.step import Context, Step
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.base import CacheGroup, CacheKind, CacheMemory
from mirada.scheduler.sequence import Sequence


@dataclass(frozen=True)
class CrossCache(CacheKind):
    context_rows: int

    follows_tokens = False

    @property
    def group_name(self) -> str:
        return "cross"

    @property
    def encoder_rows(self) -> int:
        return self.context_rows

    def table_length(self, tokens: int, block_size: int) -> int:
        return math.ceil(self.context_rows / block_size)

    def pool_blocks(self, memory: CacheMemory, budgets: Budgets) -> int:
        """It takes as many contexts as fit, if each of their sequences has half the most tokens."""
        context_blocks = self.table_length(budgets.max_model_len, budgets.block_size)
        token_blocks = math.ceil(budgets.max_model_len / 2 / budgets.block_size)
        fitting = memory.total // (context_blocks * memory.own_block + token_blocks * memory.other_block)
        return context_blocks * max(1, min(fitting, budgets.sequences))

    def new_group(self, index: int, blocks: int, budgets: Budgets) -> CacheGroup:
        return CrossGroup(index, blocks, budgets, self.table_length(budgets.max_model_len, budgets.block_size))


class CrossGroup(CacheGroup):
    def __init__(self, index: int, blocks: int, budgets: Budgets, context_blocks: int) -> None:
        super().__init__(index, blocks, budgets)
        self._context_blocks = context_blocks
        self._unwritten: dict[int, Unit] = {}
        """By sequence, the contexts that no step has been told to write yet."""

    def find_prefix(self, sequence: Sequence, keys: list[bytes]) -> int:
        """Nothing here depends on the tokens, so any prefix will do."""
        return len(keys)

    def reuse_prefix(self, sequence: Sequence, keys: list[bytes]) -> None:
        pass

    def commit(self, sequence: Sequence, keys: list[bytes]) -> None:
        pass

    def can_admit(self, sequence: Sequence, keys: list[bytes]) -> bool:
        return self._context_blocks <= self.pool.available

    def admit(self, sequence: Sequence) -> None:
        sequence.tables[self.index] = self.pool.allocate(self._context_blocks)
        if sequence.prompt.context:
            self._unwritten[sequence.id] = sequence.prompt.context

    def reserve(self, sequence: Sequence, end: int) -> int:
        return end

    def free(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.tables[self.index]))
        self._unwritten.pop(sequence.id, None)

    def units_needed(self, sequence: Sequence) -> list[Unit]:
        return [self._unwritten[sequence.id]] if sequence.id in self._unwritten else []

    def prepare(self, sequence: Sequence, step: Step) -> None:
        if unit := self._unwritten.pop(sequence.id, None):
            step.contexts.append(Context(unit, sequence.tables[self.index]))
