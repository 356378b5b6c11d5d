"""Converts whole documents: their pages run as one batch, and come back in order."""

import contextlib
import io
import logging
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.utils.extras import require_extra
from mirada.engine.engine import Engine
from mirada.media.document.item import Document, chosen_pages
from mirada.media.fetch.folders import DOCUMENTS, files_in
from mirada.media.fetch.sources import is_source, read_source
from mirada.media.image.item import ImageItem
from mirada.tasks.coroutines import in_order
from mirada.tasks.documents.converter import ConversionOptions, PageConverter
from mirada.tasks.documents.formats import WRITERS
from mirada.tasks.documents.records import ConvertedDocument, ConvertedPage

HELD_BYTES = 256 << 20
"""So much of the files that have been checked stays in memory. The others are read again in their turn."""

logger = logging.getLogger(__name__)


class PageOf(NamedTuple):
    index_of_document: int
    document: Document
    number: int


def open_document(source: Any, limits: Limits) -> Document:
    """From a path, URL or bytes, or from a PIL image or an array."""
    if not is_source(source):
        file = io.BytesIO()
        ImageItem(source, limits).decode().save(file, "BMP")
        source = file.getvalue()
    document = Document(read_source(source, limits), limits)
    document.probe()
    return document


def name_of(source: Any) -> str:
    """The file's name, for a title. A URL may hold a password or a key, so it gives none."""
    path = _path_of(source)
    return path.name.encode(errors="replace").decode() if path else "document"


def is_folder(source: Any, limits: Limits) -> bool:
    """One outside `allowed_local_media_path` passes for a file, which is then refused."""
    path = _path_of(source)
    if path is None or not os.path.isdir(path):  # noqa: PTH112 (it never raises)
        return False
    return limits.folder is None or (bool(limits.folder) and path.resolve().is_relative_to(limits.folder))


def _path_of(source: Any) -> Path | None:
    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and source and ":" not in source[:8])
    return Path(os.path.expanduser(source)) if is_path else None  # noqa: PTH111 (it never raises)


def _documents_in(folder: str | os.PathLike[str]) -> list[Path]:
    """In the order of their paths, as the command takes them."""
    name = show(os.fspath(folder))
    files = sorted(files_in(Path(folder).expanduser()))
    documents = [Path(file) for file in files if DOCUMENTS.has(file) or file.endswith(os.sep)]
    if not documents:
        raise RequestError(f"{name} has no {DOCUMENTS.described}")
    if left_out := len(files) - len(documents):
        logger.warning("Warning: %s: left out %d files that are not named as %s", name, left_out, DOCUMENTS.name)
    return documents


async def pages_in_order(
    converter: PageConverter, pages: Iterable[PageOf], on_page: Callable[[], None]
) -> AsyncGenerator[tuple[PageOf, ConvertedPage], None]:
    """`on_page` is called as soon as any page is done."""

    async def convert(page: PageOf) -> ConvertedPage:
        converted = await converter.convert(page.document, page.number)
        on_page()
        return converted

    async with contextlib.aclosing(in_order(convert, pages, converter.pages_at_once)) as results:
        async for result in results:
            yield result


class DocumentBatch:
    def __init__(
        self, engine: Engine, sources: Sequence[Any], format: str, pages: Any, options: ConversionOptions
    ) -> None:
        """Raises for a file that does not open, before any page runs."""
        require_extra("documents", "converting documents")
        check.that(format in list(WRITERS), "format", "markdown, html or json", format)
        self._converter = PageConverter(engine, options)
        self._limits = engine.settings.limits
        self._sources: list[Any] = []
        for source in sources:
            self._sources += _documents_in(source) if is_folder(source, self._limits) else [source]
        self._writer = WRITERS[format]
        self._held: dict[int, Document] = {}
        self._numbers: list[list[int]] = []
        held_bytes = 0
        for index, source in enumerate(self._sources):
            try:
                document = open_document(source, self._limits)
                self._numbers.append(chosen_pages(pages, len(document.probe().pages)))
            except RequestError as error:
                path = _path_of(source)
                name = show(str(path)) if path else f"document {index}"
                raise RequestError(f"{name}: {error}" if len(self._sources) > 1 else str(error)) from None
            held_bytes += len(document.data)
            if index == 0 or held_bytes < HELD_BYTES:
                self._held[index] = document
        self.page_count = sum(map(len, self._numbers))

    async def run(self, on_page: Callable[[], None]) -> list[ConvertedDocument]:
        converted: list[list[ConvertedPage]] = [[] for _ in self._sources]
        async for asked, page in pages_in_order(self._converter, self._pages(), on_page):
            converted[asked.index_of_document].append(page)
            if page.error:
                name = show(name_of(self._sources[asked.index_of_document]))
                logger.warning("Warning: %s: %s", name, page.notices[0])
        return [
            ConvertedDocument("".join(self._writer.pieces(pages, name_of(source))), pages, _path_of(source))
            for source, pages in zip(self._sources, converted, strict=True)
        ]

    def _pages(self) -> Iterator[PageOf]:
        for index, source in enumerate(self._sources):
            document = self._held.pop(index, None) or open_document(source, self._limits)
            yield from (PageOf(index, document, number) for number in self._numbers[index])
