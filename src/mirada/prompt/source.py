"""Where an item's pixels come from. A file that was seen before is recognised by its content, and not opened."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import MediaPlan
from mirada.core.timings import Timings
from mirada.media.image import ImageItem, Picture
from mirada.media.sources import content_of, is_source, read_source
from mirada.media.stamp import Stamp
from mirada.media.urls import Downloads
from mirada.media.video import ProbeChanged, VideoItem, open_video
from mirada.prompt.cache import MediaCache, Probe

HASHED_BYTES = 16 << 20  # a larger video on disk stays there, and is known by its stamp instead

# Pillow reads an opened file on first use, and that is not safe if two prompts hold the same image.
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Reading:
    """What all the items of one request share."""

    limits: Limits
    cache: MediaCache
    timings: Timings
    salt: str | None
    go_on: Callable[[], None]
    """Raises once nobody wants the request any more."""

    @functools.cached_property
    def downloads(self) -> Downloads:
        return Downloads(self.go_on)


class Source:
    """Holds no decoded pixels of a file: a prompt may have thousands."""

    def __init__(self, modality: str, origin: Any, reading: Reading) -> None:
        self._modality, self._origin, self._reading = modality, origin, reading
        self._is_file = is_source(origin) or isinstance(origin, Stamp)
        self._content: Any = None if self._is_file else origin
        self._opened: ImageItem | VideoItem | None = None
        self._digest: bytes | None = None
        digest = self.digest() if self._is_file else None
        with reading.timings.stage("cache_lookup_time"):
            known = reading.cache.probe(digest) if digest else None
        self.probe: Probe = known or self._open().probe
        self.is_sound = known is not None
        """Whether it is known to decode."""

    @property
    def nbytes(self) -> int:
        """About what the item's content takes in memory."""
        if self._is_file:
            return len(self._content) if isinstance(self._content, bytes) else 0
        return 4 * self.probe.size.width * self.probe.size.height * len(getattr(self.probe, "times", [0]))

    def shed(self) -> None:
        """Lets go of what was fetched, to fetch it again when it is needed."""
        if self._is_file:
            self._content = self._opened = self._digest = None
            self._reading.downloads.nbytes = self._reading.downloads.seconds = 0  # a request sheds all its items

    def snapshot(self) -> Any:
        """An origin with today's content, whatever the user does later to what they gave."""
        if self._is_file:
            return self._fetched()
        return self._decoded().copy() if self._modality == "image" else copy.deepcopy(self._origin)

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
        if self._modality == "image" and not self.is_sound:
            self._decoded()

    def pictures(self, plan: MediaPlan) -> Iterator[Picture]:
        """Raises `ProbeChanged`, with `probe` corrected, if the content is not as it was planned."""
        opened = self._open()
        try:
            if not _alike(opened.probe, self.probe):
                raise ProbeChanged
            if isinstance(opened, ImageItem):
                yield self._decoded()
                return
            for frame in self._reading.timings.each("media_decode_time", opened.frames(plan.timestamps or ())):
                self._reading.go_on()
                yield frame
        finally:
            self.probe = opened.probe

    def remember(self) -> None:
        """Once the item has decoded, or its units were found."""
        if isinstance(self._content, Stamp) and not self._content.holds():
            raise RequestError("the file was changed or removed while it was being read")
        if self._is_file and self._digest:
            self._reading.cache.put_probe(self._digest, self.probe)

    def _fetched(self) -> Any:
        if self._content is None:
            with self._reading.timings.stage("fetch_time"):
                self._content = self._origin if isinstance(self._origin, Stamp) else self._fetch()
        return self._content

    def _fetch(self) -> bytes | Stamp:
        read = content_of if self._modality == "video" else read_source
        content = read(self._origin, self._reading.limits, self._reading.downloads)
        if not isinstance(content, Path):
            return content
        stamp = Stamp.of(content)
        if stamp.size > HASHED_BYTES:
            return stamp
        return read_source(content, dataclasses.replace(self._reading.limits, bytes=2 * HASHED_BYTES))  # it may grow

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        self._reading.go_on()
        shared = isinstance(self._origin, Picture)
        with self._reading.timings.stage("media_decode_time"), _LOADING if shared else contextlib.nullcontext():
            yield

    def _open(self) -> ImageItem | VideoItem:
        if self._opened is None:
            content, read = self._fetched(), open_video if self._modality == "video" else ImageItem
            with self._decoding():
                self._opened = read(content.path if isinstance(content, Stamp) else content, self._reading.limits)
        return self._opened

    def _decoded(self) -> Picture:
        opened = self._open()
        assert isinstance(opened, ImageItem)
        with self._decoding():
            return opened.decode()

    def _identity(self) -> tuple[object, bytes] | None:
        if self._is_file:
            content = self._fetched()
            return ("file", content) if isinstance(content, bytes) else (content, b"") if content.settled else None
        if self._modality == "image":
            picture = self._decoded()
            return picture.size, picture.tobytes()
        return None


def _alike(one: Probe, other: Probe) -> bool:
    return all(np.array_equal(value, getattr(other, name)) for name, value in vars(one).items())
