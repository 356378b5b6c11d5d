"""Open: gets the file behind a path, a URL or bytes. What the user has decoded already needs no opening."""

import dataclasses
from pathlib import Path
from typing import Any

from mirada.core.errors import RequestError
from mirada.media.fetch.sources import Content, content_of, is_source, read_source
from mirada.media.fetch.stamp import Stamp
from mirada.prompt.media.context import MediaContext

HASHED_BYTES = 16 << 20
"""A larger video or recording on disk stays there, and is known by its stamp instead of a hash."""


class MediaFile:
    """An item's file. It is fetched when it is first needed, and again after `release`."""

    def __init__(self, origin: Any, context: MediaContext, in_place: bool, fetched: bytes | None = None) -> None:
        """`origin` is a `Source`, or a uuid's `Stamp`. With `in_place`, a large local file is not read into memory."""
        self._origin = origin
        self._context = context
        self._in_place = in_place
        self._held: bytes | Stamp | None = fetched

    @property
    def nbytes(self) -> int:
        return len(self._held) if isinstance(self._held, bytes) else 0

    def fetch(self) -> bytes | Stamp:
        """The file's bytes, or the stamp of one that stays on disk."""
        if self._held is None:
            with self._context.timings.stage("fetch_time"):
                self._held = self._read()
        return self._held

    def content(self) -> Content:
        """The file in the form that `mirada.media` opens."""
        held = self.fetch()
        return held.path if isinstance(held, Stamp) else held

    def release(self) -> None:
        self._held = None
        self._context.downloads.reset()  # A request releases all its files together.

    def check_unchanged(self) -> None:
        if isinstance(self._held, Stamp) and not self._held.holds():
            raise RequestError("the file was changed or removed while it was being read")

    def _read(self) -> bytes | Stamp:
        if isinstance(self._origin, Stamp):
            return self._origin
        limits = self._context.limits
        if not self._in_place:
            return read_source(self._origin, limits, self._context.downloads)
        content = content_of(self._origin, limits, self._context.downloads)
        if not isinstance(content, Path):
            return content
        stamp = Stamp.of(content)
        if stamp.size > HASHED_BYTES:
            return stamp
        # The file may have grown since it was measured, so the read has a bound of its own.
        return read_source(content, dataclasses.replace(limits, bytes=2 * HASHED_BYTES))


def open_content(modality: str, data: Any, context: MediaContext, fetched: bytes | None = None) -> Any:
    """A `MediaFile`, or `data` itself if it is a picture, an array, or frames or samples with their metadata."""
    if is_source(data) or isinstance(data, Stamp):
        return MediaFile(data, context, in_place=modality != "image", fetched=fetched)
    return data
