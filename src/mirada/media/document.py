"""Documents, which are PDFs and TIFFs of several pages: the sizes of their pages, and each page as a picture."""

import functools
import hashlib
import io
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int, show
from mirada.core.errors import RequestError
from mirada.core.limits import DEFAULT_LIMITS, Limits
from mirada.core.media import Size
from mirada.media import tiff
from mirada.media.image import ImageItem, Picture, unheard
from mirada.media.image_file import is_image, open_image, reading
from mirada.media.image_levels import Warn
from mirada.media.image_shape import shape_of
from mirada.media.pdf import ask_about
from mirada.media.sources import Content, Source, open_file, read_source

DEFAULT_DPI = 150
MAX_DPI = 1200
MAX_RANGES_LENGTH = 4096

_POINTS_PER_INCH = 72
_HEAD_BYTES = 1024  # viewers find a PDF's mark anywhere in these
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(-\s*([0-9]{1,9})?\s*)?")
_PDF_WARNINGS = {
    "repaired": "the PDF is damaged and was repaired, so parts of it may be missing",
    "xfa": "the PDF is an XFA form, of which only the stand-in pages can be drawn",
    "attachments": "the PDF has files attached to it, which are not read",
    "scaled": "the PDF enlarges pages by a UserUnit, which is not read, so they get fewer pixels than dpi says",
}


class Sheet(NamedTuple):
    place: int
    """A PDF page's index, or the offset of a TIFF page's directory. 0 for any other image."""
    size: tuple[float, float] | None
    """In points for a PDF, else in pixels. None if the page is damaged."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class DocumentProbe:
    sheets: tuple[Sheet, ...]
    is_pdf: bool
    warnings: tuple[str, ...] = ()

    def size(self, page: int, dpi: float) -> Size:
        """In pixels. Pages count from 1."""
        if (size := self.sheets[page - 1].size) is None or not all(0 < side < 1e9 for side in size):
            raise RequestError(f"page {page} is damaged or missing")
        return Size(*(max(1, round(side * dpi / _POINTS_PER_INCH if self.is_pdf else side)) for side in size))


class Document:
    """Any other image passes for a document of one page. Several threads may share one."""

    def __init__(self, data: bytes, limits: Limits = DEFAULT_LIMITS, go_on: Callable[[], None] = lambda: None) -> None:
        self.data, self._limits, self._go_on = data, limits, go_on
        self._copy = io.BytesIO(data)  # shares the bytes until it is written to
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

    def draw(self, probe: DocumentProbe, page: int, dpi: float, warn: Warn = unheard) -> Picture:
        """`warn` is told what only drawing shows."""
        place, size = probe.sheets[page - 1].place, probe.size(page, dpi)
        if not probe.is_pdf:
            with self._copy_in_use:
                # Seeking to the page would read all those before it. This way the file is copied once.
                return ImageItem(tiff.starting_at(self._copy, place) if place else self.data, self._limits).decode(warn)
        found, pixels = ask_about(self.data, self.digest, {"page": place, "size": size}, self._limits, self._go_on)
        if fonts := found["missing_fonts"]:
            warn(
                f"some text is missing or garbled: the PDF does not embed the font {show(', '.join(fonts))}, "
                "and no installed font can stand in for it"
            )
        return Image.frombytes("RGB", size, pixels, "raw", "BGRX")

    def _measure(self) -> DocumentProbe:
        limits = self._limits
        if _is_pdf(self.data, limits):
            found, _ = ask_about(self.data, self.digest, {"most": limits.pages}, limits, self._go_on)
            limits.check("pages", found["count"], f"the PDF has {found['count']} pages")
            warnings = tuple(text for name, text in _PDF_WARNINGS.items() if found[name])
            return DocumentProbe(tuple(itertools.starmap(Sheet, enumerate(found["sizes"]))), True, warnings)
        if sheets := tuple(itertools.islice(_tiff_sheets(self.data, limits), limits.pages + 1)):
            limits.check("pages", len(sheets), f"the TIFF has at least {len(sheets)} pages")
            return DocumentProbe(sheets, False)
        image = ImageItem(self.data, limits).probe
        return DocumentProbe((Sheet(0, image.size),), False, image.warnings)


def page_count(data: Source, limits: Limits = DEFAULT_LIMITS) -> int:
    """Refuses a document that does not open, or has too many pages."""
    return len(Document(read_source(data, limits), limits).probe().sheets)


def is_document(content: Content, limits: Limits) -> bool:
    """A TIFF is one if it has a page besides its first picture, which may be a thumbnail."""
    if _is_pdf(content, limits):
        return True
    head = _head(content, limits)
    return any(tiff.starting_at(io.BytesIO(head), sheet.place) != head for sheet in _tiff_sheets(content, limits))


def looks_like_pdf(source: object) -> bool:
    """A guess that reads nothing, for choosing a thread."""
    if isinstance(source, bytes):
        return b"%PDF-" in source[:_HEAD_BYTES]
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    return name[-4:].lower() == ".pdf" or ",JVBERi" in name[:_HEAD_BYTES]  # the mark in base64


def page_ranges(pages: Any) -> list[tuple[int, int | None]]:
    """The first and last page of each, from "2-5,7,9-", a number, or a list of those. None is the document's end."""
    listed = pages if isinstance(pages, list | tuple) else [pages]
    wanted = "page numbers from 1 and rising ranges, as in '2-5,7,9-'"
    check.that(all(isinstance(one, str) or (is_int(one) and abs(one) < 1e9) for one in listed), "pages", wanted, pages)
    text, ranges = ",".join(map(str, listed)), []
    check.that(len(text) <= MAX_RANGES_LENGTH, "pages", f"at most {MAX_RANGES_LENGTH} characters long", len(text))
    for match in map(_RANGE.fullmatch, text.split(",")):
        check.that(match and 1 <= int(match[1]) <= int(match[3] or match[1]), "pages", wanted, pages)
        assert match
        ranges.append((int(match[1]), None if match[2] and not match[3] else int(match[3] or match[1])))
    return ranges


def chosen_pages(pages: Any, count: int) -> list[int]:
    """In the order in which they are first named. None is all, and a range stops at the document's end."""
    ranges = [(first, min(last or count, count)) for first, last in page_ranges("1-" if pages is None else pages)]
    check.that(all(first <= count for first, _ in ranges), "pages", f"within the document's {count} page(s)", pages)
    return list(dict.fromkeys(page for first, last in ranges for page in range(first, last + 1)))


def _head(content: Content, limits: Limits) -> bytes:
    with open_file(content, limits) as file:
        return file.read(_HEAD_BYTES)


def _is_pdf(content: Content, limits: Limits) -> bool:
    at = _head(content, limits).find(b"%PDF-")
    return at == 0 or (at > 0 and not is_image(content, limits))


def _tiff_sheets(content: Content, limits: Limits) -> Iterator[Sheet]:
    """None for another format. A page that cannot be read is the last."""
    if not _head(content, limits).startswith(tiff.MARKS):
        return
    with open_file(content, limits) as file:
        image: Any = open_image(file, limits)
        for place in range(4 * limits.pages + 4):
            try:
                with reading(limits):
                    try:
                        image.seek(place)
                    except EOFError:
                        return
            except RequestError:
                if image.tell() != place or image.is_page:
                    yield Sheet(0, None)
                    return
            if image.is_page:
                shape = shape_of(image)
                yield Sheet(image.tag_v2.offset, shape.size, shape.warnings)
    raise RequestError(f"the TIFF has more than {4 * limits.pages} pictures (the setting media_limits.pages)")
