"""What is remembered of media, so that a known item is neither decoded nor encoded again."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.core.lru import Lru
from mirada.core.media import AudioProbe, Encoded, ImageProbe, Unit, VideoProbe
from mirada.media.document import DocumentProbe
from mirada.prompt.disk import DiskCache

Probe = ImageProbe | VideoProbe | AudioProbe


@dataclass(frozen=True)
class Record:
    """What an item came to under one plan, without its pixels."""

    keys: npt.NDArray[np.uint8]
    """[units, 32]"""
    tokens: npt.NDArray[np.int64]
    """[units]"""
    dropped: npt.NDArray[np.int64]
    """The item's tokens that pruning takes out."""

    @classmethod
    def of(cls, units: Sequence[Unit], dropped: npt.NDArray[np.int64]) -> "Record":
        keys = np.frombuffer(b"".join(unit.key for unit in units), np.uint8).reshape(len(units), -1)
        return cls(keys, np.array([unit.tokens for unit in units], np.int64), dropped)


class MediaCache:
    """Safe to use from many threads. Any lookup may miss."""

    def __init__(self, capacity: int = 0, disk: DiskCache | None = None) -> None:
        self.enabled = bool(capacity or disk)
        self._disk = disk
        self.pixels: Lru[Sequence[Unit]] = Lru(capacity // 2, entries=64)
        self.uuids: Lru[Any] = Lru(capacity * 3 // 8, entries=4096)
        self.answers: Lru[Sequence[bool]] = Lru(capacity // 64, entries=4096)
        self.documents: Lru[DocumentProbe] = Lru(capacity // 64, entries=4096)
        self._probes: Lru[Probe] = Lru(capacity // 32, entries=4096)
        self._records: Lru[Record] = Lru(capacity // 16, entries=4096)
        self.in_memory: Callable[[bytes], Encoded | None] = lambda key: None
        """Finds a unit's output among those that the engine holds."""

    def probe(self, digest: Hashable) -> Probe | None:
        return self._probes.get(digest)

    def put_probe(self, digest: Hashable, probe: Probe) -> None:
        self._probes.put(digest, probe, probe.times.nbytes if isinstance(probe, VideoProbe) else 0)

    def record(self, key: bytes) -> Record | None:
        if (record := self._records.get(key)) or not self._disk:
            return record
        arrays = self._disk.get(key)
        return Record(**arrays) if arrays else None

    def put_record(self, key: bytes, record: Record) -> None:
        self._records.put(key, record, sum(array.nbytes for array in vars(record).values()))
        if self._disk:
            self._disk.put(key, vars(record))

    def output(self, key: bytes) -> Encoded | None:
        if (encoded := self.in_memory(key)) or not self._disk:
            return encoded
        if not (arrays := self._disk.get(key)):
            return None
        embeddings, *additions = np.array(arrays["parts"])  # a copy, since torch wants a writable array
        return Encoded(embeddings, tuple(additions))

    def put_output(self, key: bytes, parts: npt.NDArray[np.float32]) -> None:
        """On disk, from [parts, tokens, width]. The engine keeps its own in memory."""
        if self._disk:
            self._disk.put(key, {"parts": parts})

    def clear(self) -> None:
        """What is on disk stays."""
        for cache in (self.pixels, self.uuids, self.answers, self.documents, self._probes, self._records):
            cache.clear()
