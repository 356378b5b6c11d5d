"""A PDF page's own text."""

import pytest

from mirada import SamplingParams
from mirada.core.config.limits import Limits
from mirada.media.document.item import Document
from tests.samples import documents
from tests.support.batching import picture

# Code 1 is the ligature fi, 2 a closing quote and 3 a soft hyphen.
FONT = "/Type /Font /Subtype /Type1 /BaseFont /Times-Roman /Encoding << /Differences [1 /fi /quoteright /uni00AD] >>"


def column(*lines, left=20, style=""):
    return f"BT {style} /F 10 Tf 12 TL {left} 180 Td " + " ".join(f"({line}) Tj T*" for line in lines) + " ET "


def document(*contents, more=""):
    pages = [documents.page(one, (300, 200), f"/Resources << /Font << /F 3 0 R >> >> {more}") for one in contents]
    return Document(documents.pdf(pages, [FONT]))


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (column("One line", "and  the next."), "One line and the next."),
        (column("A well-known com-", "putation"), "A well-known computation"),
        (column("The \\001rst isn\\002t hy\\003phenated"), "The first isn't hyphenated"),
        (
            column("Left one", "left two") + column("right one", "right two", left=160),
            "Left one left two right one right two",
        ),
        (column("Recognised in a scan", style="3 Tr"), "Recognised in a scan"),
        ("", ""),
    ],
    ids=["lines", "a broken word", "typography", "columns", "invisible", "blank"],
)
@pytest.mark.parametrize("turn", [0, 90, 180])
@pytest.mark.parametrize("matrix", ["1 0 0 1 0 0", "0 1 -1 0 200 0"], ids=["upright", "drawn sideways"])
def test_it_reads_as_running_text(content, text, turn, matrix):
    assert document(column("Another page"), f"{matrix} cm {content}", more=f"/Rotate {turn}").text_layer(2) == text


def test_the_page_is_drawn_the_same_afterwards():
    turned = document(column("One line", "and the next."), more="/Rotate 90")
    before = turned.draw(turned.probe(), 1, 72)
    assert turned.text_layer(1)
    assert turned.draw(turned.probe(), 1, 72) == before


def test_characters_that_the_file_names_by_a_table():
    assert Document(documents.by_glyph_numbers("Übung 日本")).text_layer(1) == "Übung 日本"


def test_a_picture_has_none():
    assert Document(picture(0)).text_layer(1) == ""


def test_a_page_with_too_much_text_still_makes_a_prediction():
    text = document(column(*(f"{line} " + "word " * 200 for line in range(300)))).text_layer(1)
    assert text.startswith("0 word word")
    assert len(text) > 60_000
    SamplingParams(prediction=text)


@pytest.mark.long
def test_a_page_that_passes_a_limit_has_none_and_harms_no_other():
    endless = documents.nested(9, "BT 1 1 Td (a) Tj ET")
    assert Document(endless, Limits(draw_seconds=1)).text_layer(1) == ""
    assert document(column("Fine")).text_layer(1) == "Fine"
