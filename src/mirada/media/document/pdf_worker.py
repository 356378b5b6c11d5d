"""The process that reads and draws PDFs. It runs as a script, and imports nothing of Mirada's.

A question is a line of JSON, followed by the file if it is a new one. An answer is a line of JSON, then any pixels.
"""

import contextlib
import ctypes
import importlib.util
import io
import json
import math
import os
import re
import resource
import select
import sys
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

_FONT_FOLDERS = (
    *("/usr/share/fonts", "/usr/share/X11/fonts", "/usr/local/share/fonts", "~/.fonts", "~/.local/share/fonts"),
    *("/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts"),
)
_CJK_PACKAGE = "noto_cjk_sans_jp_regular"
_CJK_FONT = b"Noto Sans CJK JP"  # It has Chinese, Korean, Greek and Cyrillic too.
_CJK_CHARSETS = (
    raw.FXFONT_SHIFTJIS_CHARSET,
    raw.FXFONT_HANGEUL_CHARSET,
    raw.FXFONT_GB2312_CHARSET,
    raw.FXFONT_CHINESEBIG5_CHARSET,
)
_STAND_INS = (_CJK_FONT, b"DejaVu Sans Book", b"Liberation Sans", b"Arial Unicode MS", b"FreeSerif")
_STANDARD_FONT = re.compile(r"(Helvetica|Times|Courier)(-\w+)?|Symbol|ZapfDingbats")
_USER_UNIT = re.compile(rb"/UserUnit\s+(\d+\.?\d*)")  # PDFium neither applies it nor tells of it.
_SAMPLED_CHARACTERS = 100
_NO_CHARACTER = "\uffff"
_STRAY_BLANKS = (9, 10, 13)  # Programs leave tabs and line ends in their text, which no encoding defines.


class _Fonts(pdfium.PdfSysfontBase):  # type: ignore[misc]
    """Chooses a font for each that a file does not embed. The methods in capitals are PDFium's."""

    asked = False
    """Whether the open file has needed any."""
    stand_in: int | None = None
    """If set, it is the choice for all."""

    def __init__(self) -> None:
        # The package is only a font file, so it is found and not imported.
        package = importlib.util.find_spec(_CJK_PACKAGE)
        folders = list(_FONT_FOLDERS)
        if package and package.submodule_search_locations:
            folders += package.submodule_search_locations
        names = [os.fsencode(os.path.expanduser(folder)) for folder in folders]  # noqa: PTH111
        self._folders = (ctypes.c_char_p * (len(names) + 1))(*names)  # PDFium keeps the pointer.
        pointer = ctypes.cast(self._folders, ctypes.POINTER(ctypes.POINTER(ctypes.c_char)))
        raw.FPDF_DestroyLibrary()
        raw.FPDF_InitLibraryWithConfig(raw.FPDF_LIBRARY_CONFIG(version=2, m_pUserFontPaths=pointer))
        super().__init__()
        self.setup()

    def choices(self) -> Iterator[int | None]:
        """No stand-in, and then each that is installed. PDFium knows them only once it has been asked for a font."""
        yield None
        yield from filter(None, map(self._named, _STAND_INS))

    def _named(self, name: bytes) -> int | None:
        handle: int | None = self.default.GetFont(self.default, name)
        return handle

    def MapFont(self, info: Any, weight: int, italic: int, charset: int, *more: Any) -> int | None:
        self.asked = True
        handle = self.stand_in or super().MapFont(info, weight, italic, charset, *more)
        return handle or (self._named(_CJK_FONT) if charset in _CJK_CHARSETS else None)


class _OpenPdf:
    """It is opened once for each stand-in that is tried, since PDFium keeps the fonts that it has chosen for it."""

    def __init__(self, data: bytes, fonts: _Fonts) -> None:
        self.data = data
        self.fonts = fonts
        self._documents: dict[int | None, Any] = {}
        fonts.asked = False

    def document(self, stand_in: int | None = None) -> Any:
        self.fonts.stand_in = stand_in
        if stand_in not in self._documents:
            self._documents[stand_in] = pdfium.PdfDocument(self.data)
            self._documents[stand_in].init_forms()
        return self._documents[stand_in]

    def close(self) -> None:
        for document in self._documents.values():
            document.close()


def _serve(idle_seconds: float) -> None:
    fonts = _Fonts()
    file = _OpenPdf(b"", fonts)
    questions = sys.stdin.buffer
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that a library prints may pass for an answer.
    _set_limit(resource.RLIMIT_CORE, 0)
    while select.select([questions], [], [], idle_seconds)[0]:
        line = questions.readline()
        if not line:
            break
        asked = json.loads(line)
        pixels = b""
        _set_limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + asked["seconds"]))
        _set_limit(resource.RLIMIT_AS, asked["memory"])
        try:
            if asked["length"]:
                file.close()
                del file  # The two must never be in memory together.
                file = _OpenPdf(questions.read(asked["length"]), fonts)
            if "page" in asked:
                answer, pixels = _draw(file, asked["page"], *asked["size"])
            elif "text" in asked:
                answer = _extract_text(file, asked["text"], asked["most"])
            else:
                answer = _measure(file, asked["most"])
        except pdfium.PdfiumError as error:
            known = {pdfium.raw.FPDF_ERR_PASSWORD: "password", pdfium.raw.FPDF_ERR_SECURITY: "security"}
            answer = {"fault": known.get(error.err_code, "damage")}
        line = json.dumps(answer).encode() + b"\n"
        answers.write((len(line) + len(pixels)).to_bytes(8) + line)
        answers.write(pixels)
        answers.flush()
        del pixels


def _set_limit(kind: int, amount: int) -> None:
    # The amount may be above a hard limit, which then holds. macOS takes no limit on the address space.
    with contextlib.suppress(ValueError, OverflowError):
        resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1]))


def _measure(file: _OpenPdf, most: int) -> dict[str, Any]:
    document = file.document()
    count = len(document)
    return {
        "count": count,
        "sizes": [_page_size(document, index) for index in range(count)] if count <= most else [],
        "repaired": not raw.FPDF_DocumentHasValidCrossReferenceTable(document),
        "xfa": document.get_formtype() == raw.FORMTYPE_XFA_FULL,
        "attachments": document.count_attachments(),
        "scaled": any(float(unit) > 1 for unit in _USER_UNIT.findall(file.data)),
    }


def _page_size(document: Any, index: int) -> tuple[float, float] | None:
    """In points. None if the page is damaged."""
    size = raw.FS_SIZEF()
    return (size.width, size.height) if raw.FPDF_GetPageSizeByIndexF(document, index, size) else None


def _extract_text(file: _OpenPdf, index: int, most: int) -> dict[str, Any]:
    """At most so many characters, visible or not, since a scan's recognised text is drawn invisibly."""
    with contextlib.closing(file.document()[index]) as page:
        rotation = page.get_rotation()
        # PDFium orders text as it is shown, so it would reverse the lines of a page that lies on its side.
        page.set_rotation(_upright_rotation(page))
        try:
            with contextlib.closing(page.get_textpage()) as text:
                return {"text": text.get_text_range(count=min(most, text.count_chars()))}
        finally:
            page.set_rotation(rotation)


def _upright_rotation(page: Any) -> int:
    """The clockwise turn, in degrees, that makes most of the page's text upright."""
    with contextlib.closing(page.get_textpage()) as text:
        count = text.count_chars()
        angles = [raw.FPDFText_GetCharAngle(text, index) for index in range(0, count, 1 + count // _SAMPLED_CHARACTERS)]
    turns = Counter(-90 * round(math.degrees(angle) / 90) % 360 for angle in angles)
    return max(turns, key=turns.__getitem__, default=0)


def _draw(file: _OpenPdf, index: int, width: int, height: int) -> tuple[dict[str, Any], Any]:
    """`PdfPage.render` takes a scale, and its rounding could differ from the plan's size."""
    bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx)
    fewest: dict[str, int] | None = None
    for stand_in in file.fonts.choices():
        document = file.document(stand_in)
        with contextlib.closing(document[index]) as page:
            lost = _lost_characters(page) if file.fonts.asked else {}
            if fewest is None or sum(lost.values()) < sum(fewest.values()):
                fewest = lost
                bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
                drawing = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT
                raw.FPDF_RenderPageBitmap(*drawing)
                if document.formenv:
                    raw.FPDF_FFLDraw(document.formenv, *drawing)
        if not fewest:
            break
    return {"missing_fonts": list(fewest or ())}, bitmap.buffer


def _lost_characters(page: Any) -> dict[str, int]:
    """By the name of each font that is not embedded, how many different characters of the page it cannot draw."""
    used: dict[int | None, tuple[Any, set[int | None]]] = {}
    with contextlib.closing(page.get_textpage()) as text:
        for index in range(text.count_chars()):
            code = raw.FPDFText_GetUnicode(text, index)
            # Where the file does not say which character a glyph is, only its own font would draw the right one.
            if raw.FPDFText_HasUnicodeMapError(text, index) and code not in _STRAY_BLANKS:
                code = None
            elif not _may_be_missing(code):
                continue
            run = raw.FPDFText_GetTextObject(text, index)
            if run and raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE:
                font = raw.FPDFTextObj_GetFont(run)
                address = ctypes.cast(font, ctypes.c_void_p).value
                _, codes = used.setdefault(address, (font, set()))
                codes.add(code)
    lost: Counter[str] = Counter()
    for font, codes in used.values():
        if raw.FPDFFont_GetIsEmbedded(font):
            continue
        data = _font_file(font)
        if not data:
            continue  # A Type 3 font has no file, and needs none.
        draws = _glyph_test(font, data)
        name = _font_name(font)
        if _STANDARD_FONT.fullmatch(name):
            codes.discard(None)  # A code that such a font does not define is a blank in every viewer.
        lost[name] += sum(1 for code in codes if code is None or not draws(code))
    return {name: count for name, count in lost.items() if count}


def _may_be_missing(code: int) -> bool:
    """Every font has ASCII, and blanks need no glyph."""
    return 128 <= code <= sys.maxunicode and unicodedata.category(chr(code)) not in ("Zs", "Zl", "Zp", "Cc", "Cf", "Cs")


def _glyph_test(font: Any, data: bytes) -> Callable[[int], bool]:
    """For a character that it lacks, one of PDFium's own fonts draws nothing, and an installed one draws a box."""
    from PIL import ImageFont

    face = ImageFont.truetype(io.BytesIO(data), 24, layout_engine=ImageFont.Layout.BASIC)
    box = bytes(face.getmask(_NO_CHARACTER))

    def draws(code: int) -> bool:
        has_outline = raw.FPDFGlyphPath_CountGlyphSegments(raw.FPDFFont_GetGlyphPath(font, code, 1)) > 0
        return has_outline and not (any(box) and bytes(face.getmask(chr(code))) == box)

    return draws


def _font_file(font: Any) -> bytes:
    size = ctypes.c_size_t()
    raw.FPDFFont_GetFontData(font, None, 0, size)
    data = (ctypes.c_uint8 * size.value)()
    raw.FPDFFont_GetFontData(font, data, len(data), size)
    return bytes(data)


def _font_name(font: Any) -> str:
    name = ctypes.create_string_buffer(128)
    raw.FPDFFont_GetBaseFontName(font, name, len(name))
    return name.value.decode(errors="replace")


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
