"""All of a model's cache groups as one. What the scheduler asks is granted only as far as every group agrees."""

from mirada.core.media import Unit
from mirada.core.step import Step
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.sequence import Sequence


class CacheManager:
    """`CacheGroup` says what the methods that are passed on mean."""

    def __init__(self, budgets: Budgets) -> None:
        self.groups = [kind.new_group(index, blocks, budgets) for index, (kind, blocks) in enumerate(budgets.caches)]
        self._block_size = budgets.block_size
        self._prefix_caching = budgets.prefix_caching
        self.updates_in_place = any(group.updates_in_place for group in self.groups)

    @property
    def usage(self) -> float:
        """The share of blocks that are in use, in the fullest pool."""
        return max((1 - group.pool.available / group.pool.total for group in self.groups), default=0)

    def has_prefix(self, key: bytes) -> bool:
        """Whether any group has cached the block with this key. It may be called from any thread."""
        return any(group.pool.is_cached(key) for group in self.groups)

    def admit(self, sequence: Sequence) -> bool:
        """Gives a waiting sequence its cached prefix and room for the rest of its prompt, if all that fits."""
        keys = self._find_prefix(sequence)
        if not all(group.can_admit(sequence, keys) for group in self.groups):
            return False
        sequence.tables = [[] for _ in self.groups]
        self._reuse_prefix(sequence, keys)
        for group in self.groups:
            group.admit(sequence)
        return True

    def skip_cached(self, sequence: Sequence) -> None:
        """Moves a running sequence past the tokens that others have computed since it last looked."""
        self._reuse_prefix(sequence, self._find_prefix(sequence))

    def reserve(self, sequence: Sequence, end: int) -> int:
        for group in self.groups:
            end = group.reserve(sequence, end)
        return end

    def commit(self, sequence: Sequence) -> None:
        """Puts the sequence's new full blocks into the prefix cache, once all their tokens are known."""
        if not self._prefix_caching or sequence.computed // self._block_size <= sequence.committed_blocks:
            return
        full_blocks = min(sequence.computed, len(sequence.tokens)) // self._block_size
        if full_blocks > sequence.committed_blocks:
            keys = sequence.block_keys(full_blocks, self._block_size)
            for group in self.groups:
                group.commit(sequence, keys)
            sequence.committed_blocks = full_blocks

    def free(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.free(sequence)
        sequence.tables = []

    def trim(self, running: list[Sequence]) -> None:
        for group in self.groups:
            group.trim(running)

    def units_needed(self, sequence: Sequence) -> list[Unit]:
        return [unit for group in self.groups for unit in group.units_needed(sequence)]

    def prepare(self, sequence: Sequence, step: Step) -> None:
        for group in self.groups:
            group.prepare(sequence, step)

    def forget_prefixes(self) -> None:
        for group in self.groups:
            group.forget_prefixes()

    def _find_prefix(self, sequence: Sequence) -> list[bytes]:
        """The keys of the longest prefix that every group can go on from, or none if that saves nothing."""
        if not self._prefix_caching:
            return []
        keys = sequence.block_keys(sequence.skippable // self._block_size, self._block_size)
        # A group that can go on from a prefix may be unable to from a shorter one, so all are asked until they agree.
        while len(keys) > sequence.computed // self._block_size:
            proposed = len(keys)
            for group in self.groups:
                keys = keys[: group.find_prefix(sequence, keys)]
            if len(keys) == proposed:
                return keys
        return []

    def _reuse_prefix(self, sequence: Sequence, keys: list[bytes]) -> None:
        if not keys:
            return
        for group in self.groups:
            group.reuse_prefix(sequence, keys)
        sequence.skip_to(len(keys) * self._block_size)
        sequence.committed_blocks = len(keys)
