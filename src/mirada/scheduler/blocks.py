"""Who owns each block of the KV cache, and which blocks can be found again by their content."""

from collections import Counter, OrderedDict


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._owners: Counter[int] = Counter()
        self._next_untouched = 0
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unowned, least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.total - len(self._owners)

    def is_owned(self, block: int) -> bool:
        return block in self._owners

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def allocate(self) -> int:
        """Memory that is already touched goes first, and cached blocks last."""
        if self._empty:
            block = self._empty.pop()
        elif self._next_untouched < self.total:
            block = self._next_untouched
            self._next_untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(block)]
        self._owners[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._owners[block] += 1

    def release(self, block: int) -> None:
        self._owners[block] -= 1
        if self._owners[block] == 0:
            del self._owners[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Makes a full block findable, unless one with the same content already is."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[block] = block, key

    def forget_all(self) -> None:
        self._empty += self._idle
        for table in (self._idle, self._by_key, self._key_of):
            table.clear()
