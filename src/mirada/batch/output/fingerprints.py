"""Tells whether an item's files still have the content that was answered.

A fingerprint has a word for each file: a hash of its content, `@`, and a hash of its size, inode and times. The second
spares reading a file that nobody has touched. The first keeps the rows of files that were only touched or copied.
"""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Iterator
from typing import Any

from mirada.batch.file_cache import stamp_of
from mirada.batch.records import Item
from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media.fetch.sources import open_file
from mirada.media.fetch.stamp import Stamp

REMEMBERED_FILES = 1024
_UNKNOWN = "none"  # This stands for a URL, or a file that cannot be read.
_DIGITS = 16
_MEDIA_KEYS = ("url", "path", "image", "video", "audio", "file", "image_url", "video_url", "audio_url", "file_url")


class _HashedFile:
    """Read at most once, however many rows and threads ask."""

    def __init__(self, stamp: Stamp, limits: Limits) -> None:
        self._path = stamp.path
        self._limits = limits
        self._lock = threading.Lock()
        self._digest = ""
        facts = repr((stamp.size, stamp.inode, stamp.times)).encode()
        self.mark = hashlib.sha256(facts).hexdigest()[:_DIGITS] if stamp.settled else ""

    def digest(self) -> str:
        with self._lock, contextlib.suppress(RequestError, OSError):
            if not self._digest:
                with open_file(self._path, self._limits) as file:
                    self._digest = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]  # type: ignore[call-overload]
        return self._digest


class Fingerprints:
    """Safe to use from many threads."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._known = functools.lru_cache(REMEMBERED_FILES)(lambda stamp: _HashedFile(stamp, limits))

    def take(self, item: Item) -> str:
        """The fingerprint is empty if the item has no file on this machine."""
        files = [self._find(item, source) for source in sources_of(item)]
        words = [f"{file.digest()}@{file.mark}" if file and file.digest() else _UNKNOWN for file in files]
        return " ".join(words) if set(words) - {_UNKNOWN} else ""

    def changed(self, item: Item, fingerprint: str) -> list[str]:
        """The sources that have another content now. One that is gone does not make its answer wrong."""
        changed = []
        for source, word in zip(sources_of(item), fingerprint.split(), strict=False):
            digest, _, mark = word.partition("@")
            file = None if word == _UNKNOWN else self._find(item, source)
            if file and not (mark and mark == file.mark) and file.digest() not in ("", digest):
                changed.append(source)
        return changed

    def _find(self, item: Item, source: str) -> _HashedFile | None:
        if item.request and not self._limits.folder:  # A whole request may read files only where it is allowed to.
            return None
        stamp = stamp_of(source, self._limits)
        if stamp is None:
            return None
        with self._lock:
            return self._known(stamp)


def sources_of(item: Item) -> list[str]:
    """An item's paths and URLs, including those inside a request's body."""
    return list(_named_in(item.request["body"]) if item.request else item.sources)


def _named_in(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name in sorted(value):  # The order of the keys is no part of what a line asks.
            yield from _named_in(value[name], name)
    elif isinstance(value, list):
        for inner in value:
            yield from _named_in(inner, key)
    elif isinstance(value, str) and key in _MEDIA_KEYS:
        yield value
