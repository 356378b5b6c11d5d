"""What a kind of cache consists of: the record that a layer declares, and the group that manages its blocks.

Layers whose records have the same `group_name` form a group. They share one pool of blocks, and one table of blocks
for each sequence. A new kind is a file in this folder with a subclass of each; nothing else has to know of it.

What a block holds is up to the kind. For attention it is the keys and values of `block_size` tokens. For a recurrence
it is one state, and the table names the states that a chunk reads and writes.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mirada.core.media import Unit
from mirada.core.step import Step
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.blocks import BlockPool
from mirada.scheduler.sequence import Sequence


class CacheMemory(NamedTuple):
    """The memory from which a group takes its share, in bytes."""

    total: int
    own_block: int
    """What one block takes in all the layers of the group."""
    other_block: int
    """What one block takes in all the other layers that have yet to get their share."""


@dataclass(frozen=True)
class CacheKind(ABC):
    """What one layer keeps between steps."""

    heads: int
    head_dim: int

    follows_tokens: ClassVar[bool] = True
    """Whether entry i of a table is the block of the sequence's ith `block_size` tokens, so that each row has a slot.
    If not, the table reaches the layer as the group wrote it."""

    @property
    @abstractmethod
    def group_name(self) -> str: ...

    @property
    def encoder_rows(self) -> int:
        """The rows of encoder output that the layer attends to, if it does so in place of the sequence's tokens."""
        return 0

    def slots_per_block(self, block_size: int) -> int:
        """The back end allocates and measures a cache in slots."""
        return block_size

    def table_length(self, tokens: int, block_size: int) -> int:
        """The entries in the table of a sequence with so many tokens."""
        return math.ceil(tokens / block_size)

    def example_table(self, tokens: int, block_size: int) -> list[int]:
        """That of a made-up prompt in the first blocks."""
        return list(range(self.table_length(tokens, block_size)))

    def spare_blocks(self, budgets: Budgets) -> int:
        """The blocks that the group can put to use besides those in the tables of running sequences."""
        return 0

    @abstractmethod
    def pool_blocks(self, memory: CacheMemory, budgets: Budgets) -> int:
        """How many blocks the group takes. With 0 there is no group, and its layers are stored as full ones."""

    @abstractmethod
    def new_group(self, index: int, blocks: int, budgets: Budgets) -> "CacheGroup": ...


class CacheGroup(ABC):
    """Manages one pool, and the table `sequence.tables[index]` of each running sequence.

    A sequence is admitted once every group can take it. Each of its chunks is then reserved before it is scheduled, and
    its blocks are committed as they fill. It is freed when it ends or is pre-empted.

    `keys` are always those of a sequence's full blocks, from its first block on.
    """

    updates_in_place: ClassVar[bool] = False
    """Whether a chunk overwrites what it starts from, so that it cannot be run again after a step that failed."""

    def __init__(self, index: int, blocks: int, budgets: Budgets) -> None:
        self.index = index
        self.pool = BlockPool(blocks)
        self.block_size = budgets.block_size

    # ---- The prefix cache

    @abstractmethod
    def find_prefix(self, sequence: Sequence, keys: list[bytes]) -> int:
        """The most of these blocks after which the sequence could go on, given what it has and what is cached."""

    @abstractmethod
    def reuse_prefix(self, sequence: Sequence, keys: list[bytes]) -> None:
        """Takes from the cache what the sequence needs in order to go on after these blocks, which were found."""

    @abstractmethod
    def commit(self, sequence: Sequence, keys: list[bytes]) -> None:
        """Lets others find the blocks from `sequence.committed_blocks` on. A step may still be writing them."""

    def forget_prefixes(self) -> None:
        self.pool.forget_all()

    # ---- Memory

    @abstractmethod
    def can_admit(self, sequence: Sequence, keys: list[bytes]) -> bool:
        """Whether the sequence can be prefilled to its end, if it reuses these blocks."""

    @abstractmethod
    def admit(self, sequence: Sequence) -> None:
        """Sets aside what `can_admit` has promised. It is called after `reuse_prefix`."""

    @abstractmethod
    def reserve(self, sequence: Sequence, end: int) -> int:
        """Makes room for this step's chunk of the sequence to end at token `end`, and returns where it must end.

        That may be earlier: a prefill is then cut there, drafts are dropped, and a stream pre-empts another sequence.
        A stream is asked again for its drafts, and may sit the step out after all.
        """

    @abstractmethod
    def free(self, sequence: Sequence) -> None: ...

    def trim(self, running: list[Sequence]) -> None:  # noqa: B027
        """Before each step: frees what these sequences no longer need, now that they have reached `computed`."""

    # ---- For a cache that is filled from the encoder

    def units_needed(self, sequence: Sequence) -> list[Unit]:
        """What must be encoded before the sequence's next prefill chunk."""
        return []

    def prepare(self, sequence: Sequence, step: Step) -> None:  # noqa: B027
        """Adds to the step what must be written before its prefill chunk of this sequence runs."""

    # ---- For a table that follows the tokens

    def _extend_table(self, sequence: Sequence, end: int) -> int:
        """Adds blocks for the tokens before `end` as long as there are any, and returns how far they reach."""
        table = sequence.tables[self.index]
        if len(table) * self.block_size >= end:
            return end
        missing = math.ceil(end / self.block_size) - len(table)
        table += self.pool.allocate(min(missing, self.pool.available))
        return min(end, len(table) * self.block_size)
