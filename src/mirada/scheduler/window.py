"""The blocks of sliding layers. A sequence holds only those that its next tokens can see.

They are taken a step at a time. That never fails, because each running sequence has reserved the most that it holds
between steps, and a step's worth is kept back for all.
"""

import math
from collections.abc import Callable, Iterable

from mirada.scheduler.blocks import BlockPool
from mirada.scheduler.sequence import Sequence


def blocks_per_sequence(window: int, block_size: int) -> int:
    """Both ends of the window, and the end of the step, may lie inside a block."""
    return math.ceil(window / block_size) + 2


class WindowBlocks:
    def __init__(self, window: int, total: int, block_size: int, step_tokens: int) -> None:
        self.pool, self._window, self._size = BlockPool(total), window, block_size
        self._reservable = total - math.ceil(step_tokens / block_size)

    def has_room(self, sequences: Iterable[Sequence]) -> bool:
        most = blocks_per_sequence(self._window, self._size)
        return sum(min(most, math.ceil(sequence.longest / self._size)) for sequence in sequences) <= self._reservable

    def cover(self, sequence: Sequence, end: int) -> None:
        """Gives it blocks for the tokens before `end`, which are in this step."""
        while len(sequence.window_blocks) * self._size < end:
            sequence.window_blocks.append(self.pool.allocate())

    def slide(self, sequence: Sequence) -> None:
        """Frees what no later token sees, and what held only rejected drafts."""
        while (len(sequence.window_blocks) - 1) * self._size >= sequence.computed:
            self.pool.release(sequence.window_blocks.pop())
        self._release_before(sequence, self._first_seen(sequence.computed))

    def release(self, sequence: Sequence) -> None:
        self._release_before(sequence, len(sequence.window_blocks))
        sequence.window_blocks, sequence.window_start = [], 0

    def publish(self, sequence: Sequence, index: int) -> None:
        if index >= sequence.window_start:
            self.pool.publish(sequence.window_blocks[index], sequence.block_key(index, self._size))

    def skippable(self, sequence: Sequence, most: int) -> int:
        """How many of its next `most` blocks it may skip: the window before the place where it goes on is cached."""
        first, find = sequence.computed // self._size, self._finder(sequence)
        count, after_gap = 0, 0
        for index in range(first, first + most):
            if find(index) is None:
                after_gap = index + 1
            if self._first_seen((index + 1) * self._size) >= after_gap:
                count = index + 1 - first
        return count

    def skip(self, sequence: Sequence, count: int) -> None:
        first, find = sequence.computed // self._size, self._finder(sequence)
        start = self._first_seen((first + count) * self._size)
        found = [block for index in range(max(first, start), first + count) if (block := find(index)) is not None]
        for block in found:
            self.pool.share(block)
        self._release_before(sequence, min(first, start))
        for block in sequence.window_blocks[first:]:
            self.pool.release(block)
        sequence.window_blocks = sequence.window_blocks[:first] + [0] * (count - len(found)) + found
        sequence.window_start = start

    def _finder(self, sequence: Sequence) -> Callable[[int], int | None]:
        return lambda index: self.pool.find(sequence.block_key(index, self._size))

    def _first_seen(self, token: int) -> int:
        return max(0, token + 1 - self._window) // self._size

    def _release_before(self, sequence: Sequence, index: int) -> None:
        for block in sequence.window_blocks[sequence.window_start : index]:
            self.pool.release(block)
        sequence.window_start = max(sequence.window_start, index)
