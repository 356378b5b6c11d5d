"""Makes an image item of each page of a document, wherever an image was given."""

from collections.abc import Iterator, Sequence
from typing import Any

from mirada.core.errors import RequestError
from mirada.core.media import ImageProbe
from mirada.media.document import DEFAULT_DPI, Document, chosen_pages, is_document
from mirada.media.image import Picture
from mirada.media.sources import read_source
from mirada.prompt.options import DOCUMENT_KEYS, Options, document_options
from mirada.prompt.source import Reading, Source


class _File:
    """What the pages of one document share."""

    def __init__(self, origin: Any, data: bytes, reading: Reading) -> None:
        self._origin, self._reading = origin, reading
        self._shared = isinstance(origin, Document)
        document = origin if self._shared else Document(data, reading.limits, reading.go_on)
        self._document: Document | None = document
        with reading.timings.stage("hashing_time"):
            self.digest = document.digest
        self.nbytes = 0 if self._shared else len(data)  # whoever shares a document accounts for its memory
        key = self.digest, reading.salt
        with reading.timings.stage("media_decode_time"):
            self.probe = reading.cache.documents.get(key) or document.probe()
        reading.cache.documents.put(key, self.probe, 200 * len(self.probe.sheets))

    def shed(self) -> None:
        if not self._shared:
            self._document = None
        self._reading.downloads.nbytes = self._reading.downloads.seconds = 0

    def document(self) -> Document:
        if self._document is None:
            document = Document(fetch(self._origin, self._reading), self._reading.limits, self._reading.go_on)
            if document.digest != self.digest:
                raise RequestError("the file was changed while it was being read")
            self._document = document
        return self._document


class Page(Source):
    """Known by its document's content, its number and its size, so that a known page is not drawn again."""

    def __init__(self, file: _File, probe: ImageProbe, page: int, dpi: float, among: int, reading: Reading) -> None:
        self._file, self._planned, self._page, self._dpi, self._among = file, probe, page, dpi, among
        super().__init__("image", None, reading)

    @property
    def nbytes(self) -> int:
        return self._file.nbytes // self._among

    def shed(self) -> None:
        self._file.shed()

    def snapshot(self) -> bytes:
        return self._file.document().data

    def pictures(self, times: Sequence[float]) -> Iterator[Picture]:
        yield self._decoded()

    def _probed(self) -> ImageProbe:
        return self._planned

    def _decoded(self) -> Picture:
        document = self._file.document()
        try:
            with self._decoding():
                return document.draw(self._file.probe, self._page, self._dpi, self.found.append)
        except RequestError as error:
            raise RequestError(f"page {self._page}: {error}") from None

    def _identity(self) -> tuple[object, bytes]:
        return ("page", self._page, self._planned.size), self._file.digest


def fetch(origin: Any, reading: Reading) -> bytes:
    if isinstance(origin, Document):
        return origin.data
    with reading.timings.stage("fetch_time"):
        return read_source(origin, reading.limits, reading.downloads)


def pages_of(origin: Any, data: bytes, own: dict[str, Any], options: Options, reading: Reading) -> list[Page]:
    """None for a plain image. Takes `pages` and `dpi` out of `own`, the part's options."""
    limits, asked = reading.limits, document_options({key: own.pop(key) for key in DOCUMENT_KEYS if key in own})
    with reading.timings.stage("media_decode_time"):
        if is_document(data, limits):
            asked = {**options.document, **asked}
        elif not asked:
            return []
    file, dpi = _File(origin, data, reading), asked.get("dpi", DEFAULT_DPI)
    warnings = file.probe.warnings
    if "dpi" in asked and not file.probe.is_pdf:
        warnings += ("dpi applies only to a PDF, so this page keeps its own pixels",)
    sizes = {page: file.probe.size(page, dpi) for page in chosen_pages(asked.get("pages"), len(file.probe.sheets))}
    at = f" at {dpi:g} dpi" * file.probe.is_pdf
    for page, (width, height) in sizes.items():
        limits.check("pixels", width * height, f"page {page} is {width}x{height}{at}")
    pixels = sum(width * height for width, height in sizes.values())
    limits.check("document_pixels", pixels, f"the {len(sizes)} pages have {pixels} pixels{at}")
    sheets = file.probe.sheets
    probes = {page: ImageProbe(size, warnings + sheets[page - 1].warnings, page) for page, size in sizes.items()}
    return [Page(file, probe, page, dpi, len(probes), reading) for page, probe in probes.items()]
