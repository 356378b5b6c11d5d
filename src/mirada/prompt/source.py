"""Where an item's pixels come from. A file that was seen before is recognised by its content, and not opened."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import MediaPlan
from mirada.core.timings import Timings
from mirada.media.image import ImageItem, Picture
from mirada.media.sources import content_of, is_source, read_source
from mirada.media.video import VideoItem, open_video
from mirada.prompt.cache import MediaCache, Probe

HASHED_BYTES = 16 << 20  # a larger file on disk is known by its place, size and times instead
SETTLED_SECONDS = 2.0  # a file that is younger may change again without its times showing it

# Pillow reads an opened file on first use, and that is not safe if two prompts hold the same image.
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Reading:
    """What all the items of one request share."""

    limits: Limits
    cache: MediaCache
    timings: Timings
    salt: str | None


class Source:
    def __init__(self, modality: str, data: Any, reading: Reading) -> None:
        self._modality, self._reading = modality, reading
        self._opened: ImageItem | VideoItem | None = None
        self._picture: Picture | None = None
        self._digest: bytes | None = None
        self._is_file = is_source(data)
        if self._is_file:
            with reading.timings.stage("fetch_time"):
                data = (content_of if modality == "video" else read_source)(data, reading.limits)
        self.data = data
        digest = self.digest() if self._is_file else None
        with reading.timings.stage("cache_lookup_time"):
            self._known = reading.cache.probe(digest) if digest else None
        if self._known is None:
            self._open()

    @property
    def probe(self) -> Probe:
        return self._known if self._known and not self._opened else self._open().probe

    @property
    def nbytes(self) -> int:
        """About what the item holds in memory."""
        if self._is_file:
            return len(self.data) if isinstance(self.data, bytes) else 0
        return 4 * self.probe.size.width * self.probe.size.height * len(getattr(self.probe, "times", [0]))

    def digest(self) -> bytes | None:
        """Equal for equal content. None where that cannot be told for less than processing it would cost."""
        if self._digest is None and self._reading.cache.enabled:
            with self._reading.timings.stage("hashing_time"):
                if content := self._identity():
                    digest = hashlib.sha256(repr((self._modality, self._reading.salt, content[0])).encode())
                    digest.update(content[1])
                    self._digest = digest.digest()
        return self._digest

    def check(self) -> None:
        """Finds the damage that an image's header does not show. A video's only changes its plan."""
        if self._modality == "image" and not self._known:
            self._decoded()

    def open(self) -> bool:
        """Whether the probe still stands: one that was remembered may have been corrected by decoding."""
        unopened = self._opened is None
        self._open()
        return not unopened

    def pictures(self, plan: MediaPlan) -> Iterable[Picture]:
        opened = self._open()
        if isinstance(opened, ImageItem):
            return [self._decoded()]
        return self._reading.timings.each("media_decode_time", opened.frames(plan.timestamps or ()))

    def remember(self) -> None:
        """Once the item has decoded."""
        if self._is_file and self._digest:
            self._reading.cache.put_probe(self._digest, self.probe)

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        shared = isinstance(self.data, Picture)
        with self._reading.timings.stage("media_decode_time"), _LOADING if shared else contextlib.nullcontext():
            yield

    def _open(self) -> ImageItem | VideoItem:
        if self._opened is None:
            with self._decoding():
                self._opened = (open_video if self._modality == "video" else ImageItem)(self.data, self._reading.limits)
        return self._opened

    def _decoded(self) -> Picture:
        if self._picture is None and isinstance(opened := self._open(), ImageItem):
            with self._decoding():
                self._picture = opened.decode()
        assert self._picture is not None
        return self._picture

    def _identity(self) -> tuple[object, bytes] | None:
        if not self._is_file:
            return (self._decoded().size, self._decoded().tobytes()) if self._modality == "image" else None
        if not isinstance(self.data, Path):
            return "file", self.data
        try:
            status = self.data.stat()
            if status.st_size <= HASHED_BYTES:
                return "file", self.data.read_bytes()
        except OSError as error:
            raise RequestError(f"cannot read the file: {error.strerror}") from None
        if time.time() - status.st_ctime < SETTLED_SECONDS:
            return None
        return (str(self.data), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns), b""
