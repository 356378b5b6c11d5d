"""PDFs and TIFFs become the pictures that a viewer shows, or are refused by name."""

import io
import itertools
import os
import random
import signal
import time
import types
from concurrent.futures import CancelledError, ThreadPoolExecutor

import noto_cjk_sans_jp_regular
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, TiffImagePlugin

from mirada.core.config.limits import DEFAULT_LIMITS, Limits
from mirada.core.errors import RequestError
from mirada.media.document import pdf as workers
from mirada.media.document.item import Document, chosen_pages, page_count
from mirada.media.identify import identify
from tests.samples.documents import (
    COLOURS,
    SLOW,
    by_glyph_numbers,
    coloured,
    composite_font,
    filled,
    nested,
    page,
    pdf,
    tiff,
    written,
)

WHITE, (RED, GREEN, BLUE, BLACK) = (255, 255, 255), COLOURS


def drawn(data, number=1, dpi=72, limits=DEFAULT_LIMITS):
    document = Document(data, limits)
    picture = document.draw(probe := document.probe(), number, dpi)
    assert (picture.size, picture.mode) == (probe.size(number, dpi), "RGB")
    return picture


def test_a_page_is_cropped_turned_and_on_white():
    data = pdf([page("1 0 0 rg 10 20 30 10 re f", (100, 80), "/CropBox [10 20 70 60] /Rotate 90")])
    expected = Image.new("RGB", (120, 80), WHITE)
    expected.paste(RED, (0, 60, 60, 80))
    assert drawn(data, dpi=144).tobytes() == expected.rotate(-90, expand=True).tobytes()
    assert drawn(pdf([page(size=(612, 792))]), dpi=150).size == (1275, 1650)


def test_annotations_and_filled_fields_are_drawn():
    def form(value):
        note = "/Type /Annot /Subtype /Square /Rect [0 0 20 20] /AP << /N 5 0 R >>"
        field = f"/Type /Annot /Subtype /Widget /FT /Tx /T (a) /V ({value}) /Rect [30 5 190 45] /DA (/Helv 30 Tf 0 g)"
        look = "/Type /XObject /Subtype /Form /BBox [0 0 20 20]", "0 0 1 rg 0 0 20 20 re f"
        fonts = "/Font << /Helv << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"
        catalog = f"/AcroForm << /Fields [4 0 R] /NeedAppearances true /DR << {fonts} >> >>"
        return drawn(pdf([page("", (200, 48), "/Annots [3 0 R 4 0 R]")], [note, field, look], catalog))

    empty, written = form(""), form("MIRADA")
    assert empty.getpixel((10, 40)) == written.getpixel((10, 40)) == BLUE
    assert (np.asarray(empty)[:, 30:] == 255).all()
    assert (np.asarray(written)[:, 30:].max(2) < 100).sum() > 300


def drawn_with_warnings(data):
    document = Document(data)
    warnings = []
    return document.draw(document.probe(), 1, 72, warnings.append), warnings


def in_unicode(text, name, encoding, ordering):
    return written(composite_font(name, encoding, ordering), text.encode("utf-16-be").hex())


def with_glyph_names(text):
    names = " ".join(f"/uni{ord(character):04X}" for character in text)
    font = f"/Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding << /Differences [128 {names}] >>"
    return written(font, bytes(range(128, 128 + len(text))).hex())


def ink(picture):
    """Coarsely, so that another font with the same characters gives much the same."""
    grey = picture.convert("L").point(lambda level: 255 - level)
    return np.asarray(grey.crop(grey.getbbox()).resize((40, 8), Image.Resampling.BOX)).ravel()


@pytest.mark.parametrize(
    ("text", "write"),
    [
        ("总额一百元", lambda text: in_unicode(text, "STSong-Light", "UniGB-UCS2-H", "GB1")),
        ("總額一百元", lambda text: in_unicode(text, "MSung-Light", "UniCNS-UCS2-H", "CNS1")),
        ("合計一ひく", lambda text: in_unicode(text, "HeiseiMin-W3", "UniJIS-UCS2-H", "Japan1")),
        ("합계는오백", lambda text: in_unicode(text, "HYGoThic-Medium", "UniKS-UCS2-H", "Korea1")),
        ("总额一百元", by_glyph_numbers),
        ("Итого", with_glyph_names),
    ],
)
def test_text_is_drawn_although_its_font_is_not_embedded(text, write):
    def likeness(other):
        expected = Image.new("RGB", picture.size, WHITE)
        font = ImageFont.truetype(noto_cjk_sans_jp_regular.FONT_PATH, 40)
        ImageDraw.Draw(expected).text((10, 0), other, BLACK, font)
        return np.corrcoef(ink(picture), ink(expected))[0, 1]

    picture, warnings = drawn_with_warnings(write(text))
    assert not warnings
    assert likeness(text) > likeness(text[::-1]) + 0.2


@pytest.mark.parametrize(
    "data", [by_glyph_numbers("总\u0378"), by_glyph_numbers("Total", named=False)], ids=["rare", "unnamed"]
)
def test_text_that_no_font_can_draw_gives_a_warning(data):
    [warning] = drawn_with_warnings(data)[1]
    assert "does not embed the font 'Absent'" in warning


def test_text_that_needs_no_other_font_gives_no_warning():
    glyph = "", "1000 0 0 0 750 750 d1 0 0 750 750 re f"
    drawing = "/FontBBox [0 0 1000 1000] /FontMatrix [0.001 0 0 0.001 0 0] /CharProcs << /g 4 0 R >>"
    type3 = f"/Type /Font /Subtype /Type3 {drawing} /Encoding << /Differences [200 /g] >> /FirstChar 200 /Widths [900]"
    standard = "/Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding"
    hidden = by_glyph_numbers("\u0378", style="3 Tr")  # as the recognised text behind a scan is
    tabbed = written(standard.replace("Helvetica", "ArialMT"), b"Total\t5\r\n".hex())
    for data in (written(standard, bytes(range(256)).hex()), written(type3, "c8", [glyph]), hidden, tabbed):
        assert drawn_with_warnings(data)[1] == []


def test_what_is_not_read_gives_a_warning():
    attached = "/Names << /EmbeddedFiles << /Names [(a.txt) << /Type /Filespec /F (a.txt) /EF << /F 3 0 R >> >>] >> >>"
    [warning] = Document(pdf([page()], [("", "the real content")], attached)).probe().warnings
    assert "attached" in warning
    assert "UserUnit" in Document(pdf([page(more="/UserUnit 10")])).probe().warnings[0]
    assert not Document(pdf([page(more="/UserUnit 1.0")])).probe().warnings


def test_only_a_users_password_stands_in_the_way():
    assert drawn(pdf([filled(GREEN)], passwords=("", "owner"))).getcolors() == [(72 * 48, GREEN)]
    with pytest.raises(RequestError, match="needs a password"):
        page_count(pdf([filled(GREEN)], passwords=("user", "owner")))


def test_damage_is_refused_or_warned_of():
    for data in (b"%PDF-1.7\nnothing", coloured()[:60], pdf([])):
        with pytest.raises(RequestError, match="damaged"):
            page_count(data)
    assert not Document(coloured()).probe().warnings
    moved = coloured().replace(b"\n", b"\n% an editor added this\n", 1)
    assert "repaired" in Document(moved).probe().warnings[0] and drawn(moved, 2).getpixel((0, 0)) == GREEN
    with pytest.raises(RequestError, match="page 3 is damaged"):
        drawn(coloured().replace(b"7 0 R]", b"9 0 R]"), 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [coloured(), tiff([Image.new("RGB", (9, 7), RED)] * 3)], ids=["PDF", "TIFF"])
def test_any_damage_gives_pictures_or_a_refusal(whole):
    numbers, limits, outcomes = random.Random(0), Limits(pixels=10**6), set()
    for turn in range(100 if whole.startswith(b"II") else 8):
        data = bytearray(whole[: numbers.randrange(8, len(whole))] if turn % 4 == 0 else whole)
        for _ in range(2):
            data[numbers.randrange(8, len(data))] = numbers.randrange(256)
        try:
            for number in range(page_count(bytes(data), limits)):
                drawn(bytes(data), number + 1, limits=limits)
            outcomes.add("drawn")
        except RequestError:
            outcomes.add("refused")
    assert outcomes == {"drawn", "refused"}


def test_too_many_pages():
    for data in (coloured(), tiff([Image.new("1", (4, 4))] * 3)):
        assert page_count(data, Limits(pages=3)) == 3
        with pytest.raises(RequestError, match=r"3 pages, more than the limit of 2 pages .*media_limits\.pages"):
            page_count(data, Limits(pages=2))


def test_a_small_file_that_costs_too_much_harms_no_other():
    hungry = nested(8, "0 0 1 1 re f")
    assert len(SLOW) < 3000 and len(hungry) < 3000
    with ThreadPoolExecutor(6) as pool:
        slow = pool.submit(drawn, SLOW, limits=Limits(draw_seconds=1))
        large = pool.submit(drawn, hungry, limits=Limits(draw_bytes=150 << 20))
        good = [pool.submit(drawn, coloured(2 + turn % 3), 1 + turn % 2) for turn in range(12)]
        assert [one.result().getpixel((5, 5)) for one in good] == [RED, GREEN] * 6
    assert "media_limits.draw_seconds" in str(slow.exception()) and "media_limits.draw_bytes" in str(large.exception())


def test_drawing_ends_when_nobody_wants_it():
    def leave():
        raise CancelledError

    with pytest.raises(CancelledError):
        Document(SLOW, Limits(draw_seconds=3600), leave).draw(Document(SLOW).probe(), 1, 72)
    assert drawn(coloured()).getpixel((0, 0)) == RED


def stopped_worker():
    workers._workers.end_idle()
    drawn(coloured())
    [worker] = workers._workers._idle
    os.kill(worker._process.pid, signal.SIGSTOP)
    return worker._process


LARGE = coloured() + b"%" + bytes(4 << 20)  # more than the line to a worker holds


@pytest.mark.parametrize("data", [coloured(), LARGE], ids=["reading", "writing"])
def test_a_stopped_worker_is_ended_at_its_deadline_and_another_answers(data, monkeypatch):
    process = stopped_worker()
    # Only the stopped worker's time passes quickly, so that a slow machine cannot fail the new one.
    ticks = itertools.count(step=20)
    clock = types.SimpleNamespace(monotonic=lambda: start + (next(ticks) if process.poll() is None else 0))
    start = time.monotonic()
    monkeypatch.setattr(workers, "time", clock)
    assert drawn(data).getpixel((0, 0)) == RED
    assert process.poll() == -signal.SIGKILL


def test_a_stopped_worker_is_ended_when_nobody_wants_its_answer():
    def leave():
        raise CancelledError

    process = stopped_worker()
    with pytest.raises(CancelledError):
        Document(LARGE, Limits(draw_seconds=3600), leave).probe()
    assert process.poll() == -signal.SIGKILL


def test_a_faxs_pages_have_their_true_shape():
    sheet = Image.new("1", (204, 98), 1)
    sheet.paste(0, (0, 0, 102, 49))
    data = tiff([sheet, sheet], dpi=(204, 98), compression="group4")
    black = drawn(data, 2).convert("L").point(lambda level: 255 * (level < 128))
    assert (black.size, black.getbbox()) == ((204, 204), (0, 0, 102, 102))
    assert "not square" in Document(data).probe().pages[1].warnings[0]


def test_a_tiffs_only_page_is_found_behind_its_thumbnail():
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for side, tags in ((3, {254: 1}), (30, {})):
            Image.new("L", (side, side)).save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    assert identify(file.getvalue())[0] == "file"
    assert drawn(file.getvalue()).size == (30, 30)


def test_a_tiffs_pages_keep_their_own_size_mode_and_turn():
    pages = [Image.new("RGB", (30, 20), RED), Image.new("RGB", (3, 2)), Image.linear_gradient("L").resize((16, 40))]
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for picture, tags in zip(pages, [{}, {254: 1}, {274: 6}], strict=True):  # the second is a thumbnail
            picture.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    assert page_count(file.getvalue()) == 2
    assert drawn(file.getvalue()).tobytes() == pages[0].tobytes()
    assert drawn(file.getvalue(), 2).tobytes() == pages[2].rotate(-90, expand=True).convert("RGB").tobytes()


@pytest.mark.parametrize(
    ("mode", "options"), [("I;16B", {}), ("L", {"big_tiff": True}), ("L", {"compression": "tiff_lzw"})]
)
def test_a_tiffs_page_is_drawn_without_reading_those_before_it(mode, options, monkeypatch):
    document = Document(tiff([Image.new(mode, (4, 4), n * 257 if mode != "L" else n) for n in range(30)], **options))
    probe, loads, load = document.probe(), [], TiffImagePlugin.ImageFileDirectory_v2.load
    monkeypatch.setattr(TiffImagePlugin.ImageFileDirectory_v2, "load", lambda *given: loads.append(load(*given)))
    assert [document.draw(probe, page, 72).getpixel((0, 0))[0] for page in (30, 1, 29)] == [29, 0, 28]
    assert len(loads) < 30


def test_documents_are_known_by_content(tmp_path):
    picture, file = Image.new("RGB", (8, 8)), io.BytesIO()
    picture.save(file, "JPEG", comment="%PDF-1.7")
    kinds = {coloured(): "file", b"a mail header\n" + coloured(): "file", tiff([picture] * 2): "file"}
    for data, kind in (kinds | {tiff([picture]): "image", file.getvalue(): "image"}).items():
        (path := tmp_path / "scan.png").write_bytes(data)
        assert identify(data) == (kind, data) and identify(path, check=False) == (kind, path)


def test_page_ranges():
    ranges = {None: [1, 2, 3, 4, 5], " 4 - 5 , 1": [4, 5, 1], "3-": [3, 4, 5], "5-9": [5], 2: [2], (1, "1-2"): [1, 2]}
    assert {pages: chosen_pages(pages, 5) for pages in ranges} == ranges
    for pages in ("", "0", "3-2", "6", "6-", "6-9", "-2", -2, "1,,2", "one", "٣", 1.5, True, [], {}, "1," * 5000):
        with pytest.raises(RequestError, match=r"^pages must be"):
            chosen_pages(pages, 5)
