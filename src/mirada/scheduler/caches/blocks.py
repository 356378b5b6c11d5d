"""Who owns each block of a cache group, and which blocks can be found again by their content."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._ref_counts: dict[int, int] = {}
        self._touched = 0
        """The blocks from this one on have never been used, so on a CPU they take no memory yet."""
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """Blocks that are cached and have no owner, the least recently used first."""
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.total - len(self._ref_counts)

    def is_cached(self, key: bytes) -> bool:
        return key in self._by_key

    def count_owned(self, keys: Iterable[bytes]) -> int:
        """How many of these cached blocks have an owner, so that sharing them takes nothing from `available`."""
        return len([key for key in keys if self._by_key[key] in self._ref_counts])

    def allocate(self, count: int) -> list[int]:
        """Memory that is already touched goes first, and cached blocks last."""
        blocks = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        untouched = min(count - len(blocks), self.total - self._touched)
        blocks += range(self._touched, self._touched + untouched)
        self._touched += untouched
        for _ in range(count - len(blocks)):
            block, _ = self._evictable.popitem(last=False)
            del self._by_key[self._key_of.pop(block)]
            blocks.append(block)
        self._ref_counts.update(dict.fromkeys(blocks, 1))
        return blocks

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks with these keys, which get one more owner."""
        blocks = [self._by_key[key] for key in keys]
        for block in blocks:
            self._evictable.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        """Those that are cached will be evicted in this order."""
        for block in blocks:
            if owners := self._ref_counts.pop(block) - 1:
                self._ref_counts[block] = owners
            elif block in self._key_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def publish(self, blocks: Iterable[int], keys: Iterable[bytes]) -> None:
        """Makes each full block findable, unless one with the same content already is."""
        for block, key in zip(blocks, keys, strict=True):
            if key not in self._by_key:
                self._by_key[key] = block
                self._key_of[block] = key

    def forget(self, key: bytes) -> None:
        """If this block is cached, it can no longer be found, and is empty as soon as it has no owner."""
        block = self._by_key.pop(key, None)
        if block is None:
            return
        del self._key_of[block]
        if block in self._evictable:
            del self._evictable[block]
            self._empty.append(block)

    def forget_all(self) -> None:
        self._empty += self._evictable
        self._evictable.clear()
        self._by_key.clear()
        self._key_of.clear()
