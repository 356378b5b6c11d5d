"""Named arrays on disk, under a key. The format is in docs/reference/formats.md; changing it needs a new VERSION."""

import contextlib
import hashlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import safetensors.numpy

from mirada.core.checks import show
from mirada.core.errors import SettingError

logger = logging.getLogger(__name__)

VERSION = 1
_MAGIC = b"mirada-cache-%d\n" % VERSION
_CHECKSUM_BYTES = 32
# This matches the entries, and the temporary files that a killed writer leaves.
_NAMES = "[0-9a-f]" * 64 + "*"
_ABANDONED_SECONDS = 600  # A younger temporary file may still be another process's.

Arrays = Mapping[str, npt.NDArray[Any]]


class DiskCache:
    """Safe for many threads and processes. A fault is a miss, or an entry that is not written."""

    def __init__(self, folder: str, capacity: int) -> None:
        try:
            self._folder = Path(folder).expanduser().absolute() / f"v{VERSION}"
            self._folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError, RuntimeError) as error:
            raise SettingError(f"cache_dir {show(folder)} cannot be used: {error}") from None
        self._capacity = capacity
        self._allowance = 0
        """The bytes that may be written before the folder is measured again."""
        self._lock = threading.Lock()
        self._is_full = False
        self._has_warned = False
        self.identity = b""
        """The encoder's identity. It sets this engine's entries apart from those of other weights or arithmetic."""

    def get(self, key: bytes) -> Arrays | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                header = file.read(len(_MAGIC) + _CHECKSUM_BYTES)
                payload = file.read()
            if header != _header(path, payload):
                return None
            arrays: Arrays = safetensors.numpy.load(payload)
        except (OSError, safetensors.SafetensorError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # Eviction goes by this time.
        return arrays

    def put(self, key: bytes, arrays: Arrays) -> None:
        path = self._path(key)
        payload = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
        content = _header(path, payload) + payload
        if len(content) > self._capacity:
            return
        temporary = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            if not self._reserve(len(content)):
                raise OSError("it is full of files that cannot be removed")
            self._folder.mkdir(parents=True, exist_ok=True)  # The user may have cleared the cache meanwhile.
            temporary.write_bytes(content)
            temporary.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                temporary.unlink()
            if not self._has_warned:
                self._has_warned = True
                logger.warning("cache_dir cannot be written to: %s", error)

    def _path(self, key: bytes) -> Path:
        return self._folder / hashlib.sha256(self.identity + key).hexdigest()

    def _reserve(self, size: int) -> bool:
        """Frees a twentieth beyond what is needed, and looks again once that is used: others may be writing too."""
        with self._lock:
            if size > self._allowance:
                wanted = min(self._capacity, size + self._capacity // 20)
                lacking = self._evict(wanted)
                self._is_full = wanted - lacking < size
                # A full folder keeps the whole allowance, so that it is not measured again for every entry.
                self._allowance = wanted if self._is_full else wanted - lacking
            self._allowance -= size
            return not self._is_full

    def _evict(self, wanted: int) -> int:
        """Removes the least recently used files until `wanted` bytes are free. Gives the bytes still lacking."""
        files = []
        for path in self._folder.glob(_NAMES):
            with contextlib.suppress(OSError):
                status = path.stat()
                if not path.suffix or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    files.append((status.st_mtime_ns, status.st_size, path))
        lacking = sum(size for _, size, _ in files) + wanted - self._capacity
        for _, size, path in sorted(files):
            if lacking <= 0:
                break
            with contextlib.suppress(OSError):  # It may be another user's.
                path.unlink(missing_ok=True)
                lacking -= size
        return max(0, lacking)


def _header(path: Path, payload: bytes) -> bytes:
    """The checksum covers the file's name, so an entry under another's name is a miss."""
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(payload)
    return _MAGIC + checksum.digest()
