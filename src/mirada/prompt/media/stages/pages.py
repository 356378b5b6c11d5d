"""Open, probe and decode for a document, each of whose pages becomes an image item."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from mirada.core.errors import RequestError
from mirada.core.media import ImageProbe
from mirada.media.document.item import DEFAULT_DPI, Document, chosen_pages, is_document
from mirada.media.fetch.sources import is_source, read_source
from mirada.media.image.item import Picture
from mirada.prompt.media.context import MediaContext
from mirada.prompt.media.items import MediaInput, naming
from mirada.prompt.media.options import DOCUMENT_KEYS, MediaOptions, document_options
from mirada.prompt.media.stages.readers import Fingerprint, ImageReader
from mirada.prompt.media.uuids import data_of

_PROBE_BYTES_PER_PAGE = 200


class DocumentFile:
    """What the pages of one document share."""

    def __init__(self, origin: Any, data: bytes, context: MediaContext) -> None:
        """`origin` is where `data` came from. It is a `Document` if several requests share one, as in a batch job."""
        self._origin = origin
        self._context = context
        self._is_shared = isinstance(origin, Document)
        document = origin if self._is_shared else Document(data, context.limits, context.check_cancelled)
        self._document: Document | None = document
        self.nbytes = 0 if self._is_shared else len(data)  # Whoever shares a document accounts for its memory.
        with context.timings.stage("hashing_time"):
            self.digest = document.digest
        key = self.digest, context.salt
        with context.timings.stage("media_decode_time"):
            self.probe = context.cache.documents.get(key) or document.probe()
        context.cache.documents.put(key, self.probe, _PROBE_BYTES_PER_PAGE * len(self.probe.pages))

    def release(self) -> None:
        if not self._is_shared:
            self._document = None
        self._context.downloads.reset()

    def document(self) -> Document:
        if self._document is None:
            data = _fetch(self._origin, self._context)
            document = Document(data, self._context.limits, self._context.check_cancelled)
            if document.digest != self.digest:
                raise RequestError("the file was changed while it was being read")
            self._document = document
        return self._document


class PageReader(ImageReader):
    """A page is known by its document's content, its number and its size, so a known page is not drawn again."""

    def __init__(
        self, file: DocumentFile, probe: ImageProbe, dpi: float, page_count: int, context: MediaContext
    ) -> None:
        """`page_count` is how many of the document's pages the prompt uses."""
        assert probe.page is not None
        self._document_file = file
        self._page_probe = probe
        self._page = probe.page
        self._dpi = dpi
        self._page_count = page_count
        super().__init__(None, context)

    def decode(self) -> Picture:
        document = self._document_file.document()
        try:
            with self._decoding():
                return document.draw(self._document_file.probe, self._page, self._dpi, self.warnings.append)
        except RequestError as error:
            raise RequestError(f"page {self._page}: {error}") from None

    @property
    def nbytes(self) -> int:
        return self._document_file.nbytes // self._page_count

    def release_file(self) -> None:
        self._document_file.release()

    def snapshot(self) -> bytes:
        return self._document_file.document().data

    def _read_probe(self) -> ImageProbe:
        return self._page_probe

    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(("page", self._page, self._page_probe.size), self._document_file.digest)


def with_pages(media: Sequence[MediaInput], options: MediaOptions, context: MediaContext) -> list[MediaInput]:
    """Replaces each document by an input for each of its pages. They all have its name, and a `PageReader` as data."""
    inputs: list[MediaInput] = []
    for given in media:
        if given.modality == "image":
            with naming(given.name):
                inputs += _pages_or_itself(given, options, context)
        else:
            inputs.append(given)
        context.limits.check("items", len(inputs), f"the prompt has at least {len(inputs)} media items")
    return inputs


def _pages_or_itself(given: MediaInput, options: MediaOptions, context: MediaContext) -> list[MediaInput]:
    origin = data_of(given, context)
    if not (is_source(origin) or isinstance(origin, Document)):
        return [given]
    data = _fetch(origin, context)
    uuid = None if given.data is None else given.uuid  # A uuid that came alone is bound already.
    image_options = {key: value for key, value in given.options.items() if key not in DOCUMENT_KEYS}
    asked = document_options({key: given.options[key] for key in DOCUMENT_KEYS if key in given.options})
    with context.timings.stage("media_decode_time"):
        has_pages = is_document(data, context.limits)
    if has_pages:
        asked = {**options.document, **asked}
    elif not asked:
        return [dataclasses.replace(given, data=origin, options=image_options, uuid=uuid, fetched=data)]
    first, *others = _page_readers(DocumentFile(origin, data, context), asked, context)
    inputs = [MediaInput("image", first, given.name, image_options, uuid)]
    return inputs + [MediaInput("image", page, given.name, image_options) for page in others]


def _page_readers(file: DocumentFile, asked: Mapping[str, Any], context: MediaContext) -> list[PageReader]:
    """`asked` may hold `pages` and `dpi`."""
    document = file.probe
    dpi = asked.get("dpi", DEFAULT_DPI)
    warnings = document.warnings
    if "dpi" in asked and not document.is_pdf:
        warnings += ("dpi applies only to a PDF, so this page keeps its own pixels",)

    sizes = {page: document.size(page, dpi) for page in chosen_pages(asked.get("pages"), len(document.pages))}
    at_dpi = f" at {dpi:g} dpi" if document.is_pdf else ""
    for page, (width, height) in sizes.items():
        context.limits.check("pixels", width * height, f"page {page} is {width}x{height}{at_dpi}")
    pixels = sum(width * height for width, height in sizes.values())
    context.limits.check("document_pixels", pixels, f"the {len(sizes)} pages have {pixels} pixels{at_dpi}")

    readers = []
    for page, size in sizes.items():
        probe = ImageProbe(size, warnings + document.pages[page - 1].warnings, page)
        readers.append(PageReader(file, probe, dpi, len(sizes), context))
    return readers


def _fetch(origin: Any, context: MediaContext) -> bytes:
    if isinstance(origin, Document):
        return origin.data
    with context.timings.stage("fetch_time"):
        return read_source(origin, context.limits, context.downloads)
