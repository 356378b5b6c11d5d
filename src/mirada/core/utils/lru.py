"""A cache that is bounded in bytes, for use from many threads."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Lru(Generic[V]):
    def __init__(self, capacity: int, entries: int) -> None:
        """The bound on entries covers what tiny ones cost besides their stated size."""
        self._capacity = capacity
        self._max_entries = entries
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()
        self.bytes = 0

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: V, size: int) -> None:
        """A value that is too large to keep still replaces the old one."""
        with self._lock:
            self._remove(key)
            if size < self._capacity:
                self._entries[key] = value, size
                self.bytes += size
            while self.bytes > self._capacity or len(self._entries) > self._max_entries:
                self._remove(next(iter(self._entries)))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.bytes = 0

    def _remove(self, key: Hashable) -> None:
        if key in self._entries:
            self.bytes -= self._entries.pop(key)[1]
