"""Opens the files of items, so that a document is read once for all the rows that it gives."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from mirada.batch.flow import MemoryBudget
from mirada.core.config.limits import DEFAULT_LIMITS, Limits
from mirada.core.errors import RequestError
from mirada.core.utils.lru import Lru
from mirada.media.document.item import Document
from mirada.media.fetch.local_files import find_in_place
from mirada.media.fetch.sources import Content, read_source
from mirada.media.fetch.stamp import Stamp
from mirada.media.fetch.urls import is_web_url, show_source
from mirada.media.fetch.waiting import WaitingPool
from mirada.media.identify import identify

KEPT_BYTES = 128 << 20  # This bounds the documents that no item is using. The latest is kept whatever its size.
KEPT_DOCUMENTS = 256

File = tuple[str, Content | Document]
"""A file's modality, or "file" for a document, and its content."""
T = TypeVar("T")


@dataclasses.dataclass
class _SharedFiles:
    """The files of all the items under way that have the same sources."""

    opening: asyncio.Task[list[File]]
    reservation: contextlib.AsyncExitStack
    users: int = 0


class FileCache:
    def __init__(self, limits: Limits = DEFAULT_LIMITS) -> None:
        self.limits = limits
        self._kept: Lru[Document] = Lru(KEPT_BYTES, KEPT_DOCUMENTS)
        self._shared: dict[Hashable, _SharedFiles] = {}
        self._memory = MemoryBudget()
        self._downloads = WaitingPool()

    def open(self, sources: Sequence[str]) -> list[File]:
        keys = [self._key(source) for source in sources]
        return self._read(sources, keys, self._identify(sources, keys))

    @contextlib.asynccontextmanager
    async def opened(self, sources: Sequence[str]) -> AsyncIterator[list[File]]:
        """Like `open`, but it waits for memory, and items that are under way together share what is read."""
        if not sources:
            yield []
            return
        keys = tuple(self._key(source) for source in sources)
        if keys not in self._shared:
            reservation = contextlib.AsyncExitStack()
            self._shared[keys] = _SharedFiles(
                asyncio.create_task(self._open_within(reservation, sources, keys)), reservation
            )
        shared = self._shared[keys]
        shared.users += 1
        try:
            yield await asyncio.shield(shared.opening)
        finally:
            shared.users -= 1
            if not shared.users:
                del self._shared[keys]
                shared.opening.cancel()
                await shared.reservation.aclose()

    async def in_thread(self, work: Callable[[], T], sources: Sequence[str]) -> T:
        """Downloads have threads of their own, so that URLs that stall hold up no file."""
        pool = self._downloads if any(map(is_web_url, sources)) else None
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def _open_within(
        self, reservation: contextlib.AsyncExitStack, sources: Sequence[str], keys: Sequence[Hashable]
    ) -> list[File]:
        files = await self.in_thread(lambda: self._identify(sources, keys), sources)
        documents = [content for kind, content in files if kind == "file"]
        if not documents:
            return files
        await reservation.enter_async_context(self._memory.holding(sum(map(size_of, documents))))
        return await asyncio.to_thread(self._read, sources, keys, files)

    def _key(self, source: str) -> Hashable:
        """A file that has changed is another one."""
        return stamp_of(source, self.limits) or source

    def _identify(self, sources: Sequence[str], keys: Sequence[Hashable]) -> list[File]:
        """Reads the start of each file, and fetches URLs."""
        files: list[File] = []
        for source, key in zip(sources, keys, strict=True):
            document = self._kept.get(key)
            files.append(("file", document) if document else identify(source, self.limits, check=False))
        return files

    def _read(self, sources: Sequence[str], keys: Sequence[Hashable], files: Sequence[File]) -> list[File]:
        opened: list[File] = []
        for source, key, (kind, content) in zip(sources, keys, files, strict=True):
            if kind == "file" and not isinstance(content, Document):
                with naming_file(show_source(source), len(sources)):
                    content = Document(read_source(content, self.limits), self.limits)
                    # Both are remembered. Left to the rows, they would be worked out in each of their threads.
                    content.probe()
                    _ = content.digest
                self._kept.put(key, content, min(len(content.data), KEPT_BYTES - 1))
            opened.append((kind, content))
        return opened


def stamp_of(source: str, limits: Limits) -> Stamp | None:
    """Returns None for anything but a regular file on this machine."""
    if is_web_url(source) or source[:5].lower() == "data:":
        return None
    path = find_in_place(source, limits)
    if path is None and limits.folder is None and os.path.isfile(source):  # noqa: PTH113 (it never raises)
        path = Path(source)  # The file is empty.
    try:
        return Stamp.of(path) if path else None
    except RequestError:
        return None


def size_of(content: Content | Document) -> int:
    if isinstance(content, Document):
        return len(content.data)
    return len(content) if isinstance(content, bytes) else content.stat().st_size


@contextlib.contextmanager
def naming_file(file: str, among: int) -> Iterator[None]:
    """A refusal names the file if its item has several."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{file}: {error}" if among > 1 else str(error)) from None
