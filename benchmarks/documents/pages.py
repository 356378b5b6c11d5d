"""Makes pages whose text is known: articles, two columns, tables, lists, small print and scans.

The prose is drawn at random from Python's own help topics, and the tables hold random codes and sums.
"""

import argparse
import ctypes
import random
import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import pypdfium2 as pdfium
from PIL import Image
from pypdfium2 import raw

A4 = (595, 842)
LETTER = (612, 792)
MARGIN = 64
GUTTER = 24
SCAN_DPI = 200
BOLD = "Helvetica-Bold"
GOODS = ["Bolts", "Hinges", "Washers", "Brackets", "Cables", "Filters", "Valves", "Gaskets", "Rollers", "Springs"]
SUBJECTS = ["Scope", "Definitions", "Evaluation order", "Known limits", "Further details", "Background", "Summary"]


def prose(chance: random.Random) -> list[str]:
    """Paragraphs of plain sentences, each once, in a random order."""
    paragraphs = {" ".join(text.replace('"', "").split()) for topic in topics.values() for text in topic.split("\n\n")}
    plain = sorted(text for text in paragraphs if re.fullmatch(r"[A-Z][A-Za-z0-9 ,.;:()-]{150,520}\.", text))
    chance.shuffle(plain)
    return plain


class KnownText(NamedTuple):
    words: list[str]
    """In reading order."""
    rows: list[list[str]]
    """Of its tables."""


class Sheet:
    """A page that is filled from the top, a column at a time."""

    def __init__(self, document: pdfium.PdfDocument, size: tuple[int, int], chance: random.Random) -> None:
        self.document = document
        self.page = document.new_page(*size)
        self.chance = chance
        self.known = KnownText([], [])
        self.left = MARGIN
        self.width = size[0] - 2 * MARGIN
        self.top = size[1] - MARGIN

    def _text(self, text: str, font: str, points: float) -> pdfium.PdfObject:
        run = raw.FPDFPageObj_NewTextObj(self.document, font.encode(), points)
        buffer = ctypes.create_string_buffer((text + "\0").encode("utf-16-le"))
        raw.FPDFText_SetText(run, ctypes.cast(buffer, raw.FPDF_WIDESTRING))
        return pdfium.PdfObject(run, pdf=self.document)

    def _measure(self, text: str, font: str, points: float) -> float:
        run = self._text(text, font, points)
        left, bottom, right, top = (ctypes.c_float() for _ in range(4))
        raw.FPDFPageObj_GetBounds(run, left, bottom, right, top)
        return right.value

    def put(self, text: str, font: str, points: float, indent: float = 0) -> None:
        run = self._text(text, font, points)
        run.transform(pdfium.PdfMatrix().translate(self.left + indent, self.top - points))
        self.page.insert_obj(run)

    def paragraph(self, text: str, font: str, points: float, indent: float = 0) -> None:
        lines = [""]
        for word in text.split():
            longer = f"{lines[-1]} {word}".strip()
            if self._measure(longer, font, points) > self.width - indent:
                lines.append(word)
            else:
                lines[-1] = longer
        for line in lines:
            self.put(line, font, points, indent)
            self.top -= 1.25 * points
        self.top -= 0.8 * points
        self.known.words.extend(text.split())

    def heading(self, points: float = 13) -> None:
        self.top -= 6
        self.paragraph(self.chance.choice(SUBJECTS), BOLD, points)

    def bullet(self, text: str, font: str, points: float) -> None:
        self.put("\u2022", font, points, 8)
        self.paragraph(text, font, points, 20)

    def rule(self) -> None:
        line = raw.FPDFPageObj_CreateNewRect(self.left, self.top, self.width, 0.5)
        raw.FPDFPath_SetDrawMode(line, raw.FPDF_FILLMODE_WINDING, False)
        raw.FPDFPage_InsertObject(self.page, line)

    def table(self, rows: int, points: float) -> None:
        chance = self.chance
        cells = [["Article", "Code", "Quantity", "Unit price", "Total"]]
        for _ in range(rows):
            code = f"{chance.choice('ABKMRTX')}-{chance.randint(1000, 9999)}"
            quantity = chance.randint(2, 900)
            price = chance.randint(5, 9000) / 100
            cells.append([chance.choice(GOODS), code, str(quantity), f"{price:.2f}", f"{quantity * price:,.2f}"])
        for number, row in enumerate(cells):
            self.rule()
            self.top -= 0.4 * points
            for column, cell in enumerate(row):
                self.put(cell, "Helvetica" if number else BOLD, points, 4 + column * self.width / len(row))
            self.top -= 1.6 * points
            self.known.words.extend(" ".join(row).split())
            self.known.rows.append(row)
        self.rule()
        self.top -= 2 * points

    def fill(self, paragraphs: list[str], font: str, points: float, down_to: float = 2.2 * MARGIN) -> None:
        self.heading(points + 3)
        while self.top > down_to:
            self.paragraph(paragraphs.pop(), font, points)
            if self.top > down_to + 40 and self.chance.random() < 0.25:
                self.heading(points + 3)


def article(sheet: Sheet, paragraphs: list[str]) -> None:
    sheet.fill(paragraphs, sheet.chance.choice(["Times-Roman", "Helvetica"]), 11)


def two_columns(sheet: Sheet, paragraphs: list[str]) -> None:
    top = sheet.top
    sheet.width = (sheet.width - GUTTER) / 2
    for _ in range(2):
        sheet.fill(paragraphs, "Times-Roman", 10, 3 * MARGIN)
        sheet.left += sheet.width + GUTTER
        sheet.top = top


def tables(sheet: Sheet, paragraphs: list[str]) -> None:
    for _ in range(2):
        sheet.heading()
        sheet.paragraph(paragraphs.pop(), "Helvetica", 10)
        sheet.table(sheet.chance.randint(6, 10), 9)


def lists(sheet: Sheet, paragraphs: list[str]) -> None:
    for _ in range(2):
        sheet.heading()
        sheet.paragraph(paragraphs.pop(), "Helvetica", 10)
        for _ in range(4):
            sheet.bullet(paragraphs.pop().split(". ")[0], "Helvetica", 10)


def small_print(sheet: Sheet, paragraphs: list[str]) -> None:
    sheet.heading()
    sheet.table(4, 7)
    sheet.fill(paragraphs, "Helvetica", 6, sheet.top - 260)


def scanned(page: pdfium.PdfPage, chance: random.Random) -> Image.Image:
    """Grey, grainy and a little askew."""
    picture = page.render(SCAN_DPI / 72, grayscale=True).to_pil()
    picture = picture.rotate(chance.uniform(-1.2, 1.2), Image.Resampling.BICUBIC, fillcolor=255)
    grain = np.random.default_rng(chance.getrandbits(32)).normal(0, 5, (picture.height, picture.width))
    return Image.fromarray((25 + 0.85 * np.asarray(picture) + grain).clip(0, 255).astype(np.uint8))


Layout = Callable[[Sheet, list[str]], None]
TYPESET: list[tuple[Layout, tuple[int, int]]] = [
    (article, A4),
    (two_columns, LETTER),
    (tables, A4),
    (small_print, LETTER),
    (lists, A4),
    (two_columns, A4),
    (tables, LETTER),
    (article, LETTER),
]
SCANS = {"scan.png": (tables, LETTER, 0), "sideways.png": (article, A4, 90)}


def make_pages(folder: Path, seed: int) -> dict[str, KnownText]:
    """Writes the files, and gives the text of each."""
    chance = random.Random(seed)
    paragraphs = prose(chance)

    def typeset(document: pdfium.PdfDocument, layout: Layout, size: tuple[int, int]) -> Sheet:
        sheet = Sheet(document, size, chance)
        layout(sheet, paragraphs)
        sheet.page.gen_content()
        return sheet

    folder.mkdir(parents=True, exist_ok=True)
    report = pdfium.PdfDocument.new()
    known = {"report.pdf": KnownText([], [])}
    for layout, size in TYPESET:
        sheet = typeset(report, layout, size)
        known["report.pdf"].words.extend(sheet.known.words)
        known["report.pdf"].rows.extend(sheet.known.rows)
    report.save(folder / "report.pdf")
    for name, (layout, size, degrees) in SCANS.items():
        sheet = typeset(pdfium.PdfDocument.new(), layout, size)
        scanned(sheet.page, chance).rotate(degrees, expand=True).save(folder / name)
        known[name] = sheet.known
    return known


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    make_pages(arguments.folder, arguments.seed)


if __name__ == "__main__":
    main()
