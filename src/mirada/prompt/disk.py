"""Named arrays on disk, under a key. docs/media.md describes the format; changing it needs a new VERSION."""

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
_NAMES = "[0-9a-f]" * 64 + "*"  # entries, and the temporary files that a killed writer leaves
_ABANDONED_SECONDS = 600  # a younger temporary file may still be another process's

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
        self._room = 0  # what may be written before the folder is measured again
        self._lock = threading.Lock()
        self._full = self._warned = False
        self.identity = b""
        """Of the encoder: it sets this engine's entries apart from those of other weights or arithmetic."""

    def get(self, key: bytes) -> Arrays | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                head, payload = file.read(len(_MAGIC) + 32), file.read()
            if head != _head(path, payload):
                return None
            arrays: Arrays = safetensors.numpy.load(payload)
        except (OSError, safetensors.SafetensorError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return arrays

    def put(self, key: bytes, arrays: Arrays) -> None:
        path = self._path(key)
        payload = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
        content, temporary = _head(path, payload) + payload, path.with_suffix(f".{secrets.token_hex(8)}")
        if len(content) > self._capacity:
            return
        try:
            if not self._make_room(len(content)):
                raise OSError("it is full of files that cannot be removed")
            self._folder.mkdir(parents=True, exist_ok=True)  # the user may have cleared the cache meanwhile
            temporary.write_bytes(content)
            temporary.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                temporary.unlink()
            if not self._warned:
                self._warned = True
                logger.warning("cache_dir cannot be written to: %s", error)

    def _path(self, key: bytes) -> Path:
        return self._folder / hashlib.sha256(self.identity + key).hexdigest()

    def _make_room(self, size: int) -> bool:
        """Frees a twentieth beyond what is needed, and looks again once that is used: others may be writing too."""
        with self._lock:
            if size > self._room:
                self._room = min(self._capacity, size + self._capacity // 20)
                entries = []
                for path in self._folder.glob(_NAMES):
                    with contextlib.suppress(OSError):
                        status = path.stat()
                        if not path.suffix or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                            entries.append((status.st_mtime_ns, status.st_size, path))
                excess = sum(length for _, length, _ in entries) + self._room - self._capacity
                for _, length, path in sorted(entries):
                    if excess <= 0:
                        break
                    with contextlib.suppress(OSError):  # it may be another user's
                        path.unlink(missing_ok=True)
                        excess -= length
                self._full = excess > self._room - size
                self._room -= 0 if self._full else max(0, excess)
            self._room -= size
            return not self._full


def _head(path: Path, payload: bytes) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(payload)
    return _MAGIC + checksum.digest()
