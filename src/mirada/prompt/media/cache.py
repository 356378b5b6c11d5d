"""What is remembered of media, so that a known item is neither decoded nor encoded again."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.core.media import AudioProbe, Encoded, ImageProbe, Unit, VideoProbe
from mirada.core.utils.lru import Lru
from mirada.media.document.item import DocumentProbe
from mirada.prompt.media.disk import DiskCache

Probe = ImageProbe | VideoProbe | AudioProbe


@dataclass(frozen=True)
class UnitRecord:
    """What an item came to under one plan, without its pixels."""

    keys: npt.NDArray[np.uint8]
    """[units, 32]"""
    tokens: npt.NDArray[np.int64]
    """[units]"""
    dropped: npt.NDArray[np.int64]
    """[dropped tokens]: the indices, among the item's tokens, of those that pruning takes out."""


class MediaCache:
    """Safe to use from many threads. Any lookup may miss."""

    def __init__(self, capacity: int = 0, disk: DiskCache | None = None) -> None:
        self.enabled = bool(capacity or disk)
        self.stores_keys = disk is not None
        """If so, digests must stay as the disk cache's format has them."""
        self._disk = disk
        self.pixels: Lru[Sequence[Unit]] = Lru(capacity // 2, entries=64)
        """By a record's key, its units with their pixels, for when the encoder's output has been evicted."""
        self.uuids: Lru[Any] = Lru(capacity * 3 // 8, entries=4096)
        """The content that each uuid stands for."""
        self.answers: Lru[Sequence[bool]] = Lru(capacity // 64, entries=4096)
        """The answers to what a layout has asked about a video's frames."""
        self.documents: Lru[DocumentProbe] = Lru(capacity // 64, entries=4096)
        self._probes: Lru[Probe] = Lru(capacity // 32, entries=4096)
        self._records: Lru[UnitRecord] = Lru(capacity // 16, entries=4096)
        self.in_memory: Callable[[bytes], Encoded | None] = lambda key: None
        """Finds a unit's output among those that the engine holds."""

    def probe(self, digest: Hashable) -> Probe | None:
        return self._probes.get(digest)

    def put_probe(self, digest: Hashable, probe: Probe) -> None:
        nbytes = probe.times.nbytes if isinstance(probe, VideoProbe) else 0
        self._probes.put(digest, probe, nbytes)

    def record(self, key: bytes) -> UnitRecord | None:
        record = self._records.get(key)
        if record or not self._disk:
            return record
        arrays = self._disk.get(key)
        return UnitRecord(**arrays) if arrays else None

    def put_units(self, key: bytes, units: Sequence[Unit], dropped: npt.NDArray[np.int64]) -> None:
        """Keeps an item's record, and in memory also its pixels. `dropped` is as in `UnitRecord`."""
        record = UnitRecord(
            keys=np.frombuffer(b"".join(unit.key for unit in units), np.uint8).reshape(len(units), -1),
            tokens=np.array([unit.tokens for unit in units], np.int64),
            dropped=dropped,
        )
        self._records.put(key, record, sum(array.nbytes for array in vars(record).values()))
        if self._disk:
            self._disk.put(key, vars(record))
        self.pixels.put(key, units, sum(unit.nbytes for unit in units))

    def output(self, key: bytes) -> Encoded | None:
        """The encoder's output for the unit with that key."""
        encoded = self.in_memory(key)
        if encoded or not self._disk:
            return encoded
        arrays = self._disk.get(key)
        if not arrays:
            return None
        embeddings, *additions = np.array(arrays["parts"])  # This copies, since torch wants a writable array.
        return Encoded(embeddings, tuple(additions))

    def put_output(self, key: bytes, parts: npt.NDArray[np.float32]) -> None:
        """Writes a unit's output, [parts, tokens, width], to disk. The engine keeps its own copy in memory."""
        if self._disk:
            self._disk.put(key, {"parts": parts})

    def clear(self) -> None:
        """What is on disk stays."""
        for cache in (self.pixels, self.uuids, self.answers, self.documents, self._probes, self._records):
            cache.clear()
