"""Documents, which are PDFs and TIFFs of several pages: the sizes of their pages, and each page as a picture."""

import functools
import hashlib
import io
import itertools
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int, show
from mirada.core.config.limits import DEFAULT_LIMITS, Limits
from mirada.core.errors import RequestError
from mirada.core.media import Size
from mirada.core.sampling import MAX_PREDICTION_BYTES
from mirada.media.cancelling import CheckCancelled, never_cancelled
from mirada.media.document.pdf import ask_about
from mirada.media.document.text_layer import running_text
from mirada.media.fetch.sources import Content, Source, open_file, read_source
from mirada.media.image import tiff
from mirada.media.image.file import guarded_pillow, is_image, open_image
from mirada.media.image.item import ImageItem, Picture, ignore_warning
from mirada.media.image.levels import Warn
from mirada.media.image.shape import shape_of

DEFAULT_DPI = 150
MAX_DPI = 1200
MAX_RANGES_LENGTH = 4096

_POINTS_PER_INCH = 72
_HEAD_BYTES = 1024  # Viewers find a PDF's mark anywhere in these.
_PDF_MARK = b"%PDF-"
_PDF_MARK_IN_DATA_URL = ",JVBERi"
_MOST_CHARACTERS = MAX_PREDICTION_BYTES // 4  # None takes more than four bytes, so a page's text always fits.
_PICTURES_PER_PAGE = 4  # A TIFF's page may come with thumbnails and masks.
_RANGE = re.compile(r"\s*(?P<first>[0-9]{1,9})\s*(?P<dash>-\s*(?P<last>[0-9]{1,9})?\s*)?")
_PDF_WARNINGS = {
    "repaired": "the PDF is damaged and was repaired, so parts of it may be missing",
    "xfa": "the PDF is an XFA form, of which only the stand-in pages can be drawn",
    "attachments": "the PDF has files attached to it, which are not read",
    "scaled": "the PDF enlarges pages by a UserUnit, which is not read, so they get fewer pixels than dpi says",
}


class PageProbe(NamedTuple):
    location: int
    """A PDF page's index, or the offset of a TIFF page's directory. 0 for any other image."""
    size: tuple[float, float] | None
    """In points for a PDF, else in pixels. None if the page is damaged."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class DocumentProbe:
    pages: tuple[PageProbe, ...]
    is_pdf: bool
    warnings: tuple[str, ...] = ()

    def size(self, page: int, dpi: float) -> Size:
        """In pixels. Pages count from 1."""
        size = self.pages[page - 1].size
        if size is None or not all(0 < side < 1e9 for side in size):
            raise RequestError(f"page {page} is damaged or missing")
        width, height = size
        if self.is_pdf:
            width = width * dpi / _POINTS_PER_INCH
            height = height * dpi / _POINTS_PER_INCH
        return Size(max(1, round(width)), max(1, round(height)))


class Document:
    """Any other image passes for a document of one page. Several threads may share one."""

    def __init__(
        self, data: bytes, limits: Limits = DEFAULT_LIMITS, check_cancelled: CheckCancelled = never_cancelled
    ) -> None:
        self.data = data
        self._limits = limits
        self._check_cancelled = check_cancelled
        self._copy = io.BytesIO(data)  # It shares the bytes until it is written to.
        self._copy_in_use = threading.Lock()
        self._probe: DocumentProbe | None = None

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    def probe(self) -> DocumentProbe:
        """Draws nothing."""
        if self._probe is None:
            self._probe = self._measure()
        return self._probe

    def draw(self, probe: DocumentProbe, page: int, dpi: float, warn: Warn = ignore_warning) -> Picture:
        """`warn` is told what only drawing shows."""
        location = probe.pages[page - 1].location
        size = probe.size(page, dpi)
        if not probe.is_pdf:
            with self._copy_in_use:
                # Seeking to the page would read all those before it. This way the file is copied once.
                data = tiff.starting_at(self._copy, location) if location else self.data
                return ImageItem(data, self._limits).decode(warn)
        answer, pixels = self._ask_pdf_worker({"page": location, "size": size})
        fonts = answer["missing_fonts"]
        if fonts:
            warn(
                f"some text is missing or garbled: the PDF does not embed the font {show(', '.join(fonts))}, "
                "and no installed font can stand in for it"
            )
        return Image.frombytes("RGB", size, pixels, "raw", "BGRX")

    def text_layer(self, page: int) -> str:
        """The page's own text, for `SamplingParams.prediction`. Pages count from 1.

        It is empty for a picture or a bare scan, and for a page that cannot be read: drawing that one says why.
        """
        probe = self.probe()
        if not probe.is_pdf:
            return ""
        try:
            answer, _ = self._ask_pdf_worker({"text": probe.pages[page - 1].location, "most": _MOST_CHARACTERS})
        except RequestError:
            self._check_cancelled()
            return ""
        return running_text(answer["text"])

    def _measure(self) -> DocumentProbe:
        limits = self._limits
        if _is_pdf(self.data, limits):
            answer, _ = self._ask_pdf_worker({"most": limits.pages})
            limits.check("pages", answer["count"], f"the PDF has {answer['count']} pages")
            pages = tuple(PageProbe(index, size) for index, size in enumerate(answer["sizes"]))
            warnings = tuple(text for name, text in _PDF_WARNINGS.items() if answer[name])
            return DocumentProbe(pages, is_pdf=True, warnings=warnings)
        pages = tuple(itertools.islice(_tiff_pages(self.data, limits), limits.pages + 1))
        if pages:
            limits.check("pages", len(pages), f"the TIFF has at least {len(pages)} pages")
            return DocumentProbe(pages, is_pdf=False)
        image = ImageItem(self.data, limits).probe
        return DocumentProbe((PageProbe(0, image.size),), is_pdf=False, warnings=image.warnings)

    def _ask_pdf_worker(self, question: dict[str, Any]) -> tuple[dict[str, Any], memoryview]:
        return ask_about(self.data, self.digest, question, self._limits, self._check_cancelled)


def page_count(data: Source, limits: Limits = DEFAULT_LIMITS) -> int:
    """Refuses a document that does not open, or has too many pages."""
    return len(Document(read_source(data, limits), limits).probe().pages)


def is_document(content: Content, limits: Limits) -> bool:
    """A TIFF is one if it has a page besides its first picture, which may be a thumbnail."""
    if _is_pdf(content, limits):
        return True
    head = _head(content, limits)
    return any(tiff.starting_at(io.BytesIO(head), page.location) != head for page in _tiff_pages(content, limits))


def looks_like_pdf(source: object) -> bool:
    """A guess that reads nothing, for choosing a thread."""
    if isinstance(source, bytes):
        return _PDF_MARK in source[:_HEAD_BYTES]
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    return name[-4:].lower() == ".pdf" or _PDF_MARK_IN_DATA_URL in name[:_HEAD_BYTES]


def page_ranges(pages: Any) -> list[tuple[int, int | None]]:
    """The first and last page of each, from "2-5,7,9-", a number, or a list of those. None is the document's end."""
    listed = pages if isinstance(pages, list | tuple) else [pages]
    wanted = "page numbers from 1 and rising ranges, as in '2-5,7,9-'"
    check.that(all(isinstance(one, str) or (is_int(one) and abs(one) < 1e9) for one in listed), "pages", wanted, pages)
    text = ",".join(map(str, listed))
    check.that(len(text) <= MAX_RANGES_LENGTH, "pages", f"at most {MAX_RANGES_LENGTH} characters long", len(text))
    ranges: list[tuple[int, int | None]] = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        check.that(match, "pages", wanted, pages)
        assert match
        first = int(match["first"])
        last = int(match["last"] or first)
        check.that(1 <= first <= last, "pages", wanted, pages)
        is_open = match["dash"] and not match["last"]
        ranges.append((first, None if is_open else last))
    return ranges


def chosen_pages(pages: Any, count: int) -> list[int]:
    """In the order in which they are first named. None is all, and a range stops at the document's end."""
    chosen: dict[int, None] = {}
    for first, last in page_ranges("1-" if pages is None else pages):
        check.that(first <= count, "pages", f"within the document's {count} page(s)", pages)
        chosen |= dict.fromkeys(range(first, min(last or count, count) + 1))
    return list(chosen)


def _head(content: Content, limits: Limits) -> bytes:
    with open_file(content, limits) as file:
        return file.read(_HEAD_BYTES)


def _is_pdf(content: Content, limits: Limits) -> bool:
    at = _head(content, limits).find(_PDF_MARK)
    return at == 0 or (at > 0 and not is_image(content, limits))


def _tiff_pages(content: Content, limits: Limits) -> Iterator[PageProbe]:
    """It gives none for another format. A page that cannot be read is the last."""
    if not _head(content, limits).startswith(tiff.MARKS):
        return
    with open_file(content, limits) as file:
        image: Any = open_image(file, limits)
        for index in range(_PICTURES_PER_PAGE * (limits.pages + 1)):
            try:
                with guarded_pillow(limits):
                    try:
                        image.seek(index)
                    except EOFError:
                        return
            except RequestError:
                if image.tell() != index or image.is_page:
                    yield PageProbe(0, None)
                    return
            if image.is_page:
                shape = shape_of(image)
                yield PageProbe(image.tag_v2.offset, shape.size, shape.warnings)
    most = _PICTURES_PER_PAGE * limits.pages
    raise RequestError(f"the TIFF has more than {most} pictures (the setting media_limits.pages)")
