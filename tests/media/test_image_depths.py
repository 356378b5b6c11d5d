"""A picture looks as in a viewer, whatever its depth, transparency, colour space or pixel shape."""

import io
import itertools

import av
import numpy as np
import pytest
from PIL import Image

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media.image.item import ImageItem
from tests.samples.pictures import ADOBE_RGB, DISPLAY_P3, PROPHOTO, SRGB, raw_png, raw_tiff, rgb_profile, saved, seen

LEVELS = np.random.default_rng(0).integers(0, 256, (18, 21, 3))
LEVELS[0, :2] = [[0], [255]]
GREY = LEVELS[..., :1]


def stored(levels, kind, bits):
    """Over the type's whole range, or from 0 to 1."""
    if kind == "f":
        return (levels / 255).astype(f"f{bits // 8}")
    numbers = np.rint(levels / 255 * (2**bits - 1)) - (2 ** (bits - 1) if kind == "i" else 0)
    return numbers.astype(f"{kind}{1 if bits <= 8 else 2 if bits <= 16 else 4}")


def assert_shows(source, expected):
    pixels, warnings = seen(source)
    np.testing.assert_array_equal(pixels, np.broadcast_to(expected, (*expected.shape[:2], 3)))
    return warnings


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        *itertools.product("u", (8, 10, 12, 14, 16, 32)),
        *itertools.product("i", (8, 12, 16, 32)),
        *itertools.product("f", (16, 32, 64)),
    ],
)
def test_a_tiff_of_any_depth_in_any_layout(kind, bits):
    predictor = 3 if kind == "f" else 1 if bits % 8 else 2
    packings = {}, {"deflate": True}, {"deflate": True, "predictor": predictor, "tile": 16}
    for levels, order, planes, packing in itertools.product((GREY, LEVELS), "<>", (False, True), packings):
        warnings = assert_shows(raw_tiff(stored(levels, kind, bits), bits, order, planes, **packing), levels)
        assert len(warnings) == (kind == "i" or (kind, bits) == ("u", 32))  # these state no range


@pytest.mark.parametrize(("kind", "bits"), [("u", 8), ("u", 12), ("u", 16), ("f", 32)])
@pytest.mark.parametrize("order", "<>")
def test_a_deep_tiff_may_be_a_negative_transparent_or_turned(kind, bits, order):
    def file(levels, **options):
        return raw_tiff(stored(levels, kind, bits), bits, order, **options)

    assert_shows(file(GREY, tags={262: [0]}), 255 - GREY)
    assert_shows(file(GREY, tags={274: [6]}), np.rot90(GREY, -1))
    alpha = 255 * (GREY % 2)
    for levels, planes in itertools.product((GREY, LEVELS), (False, True)):
        assert_shows(file(np.dstack([levels, alpha]), planes=planes), np.where(alpha, levels, 255))
    if bits != 8:
        assert_shows(file(np.dstack([GREY * alpha // 255, alpha]), tags={338: [1]}), np.where(alpha, GREY, 255))


def test_a_deep_tiff_that_the_user_opened():
    assert_shows(Image.open(io.BytesIO(raw_tiff(stored(GREY, "u", 12), 12))), GREY)
    assert_shows(Image.open(io.BytesIO(raw_tiff(stored(GREY, "u", 16), tags={262: [0]}))), 255 - GREY)


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(-0.2, 4.2, "f4"), (0, 4.2, "f4"), (-1020, 3060, "i2"), (0, 1020, "i4")]
)
def test_measurements_are_stretched_with_a_warning(low, high, dtype):
    values = np.round(low + GREY / 255 * (high - low), 6).astype(dtype)
    for source in (raw_tiff(values), Image.open(io.BytesIO(raw_tiff(values)))):
        [warning] = assert_shows(source, GREY)
        assert f"{low} to {high} was scaled from black to white" in warning


def test_gaps_in_measurements_are_black_and_leave_the_range_alone():
    values = (GREY + 1000).astype("f4")
    values[1, :3, 0] = np.nan, -9999, np.inf
    expected = GREY.copy()
    expected[1, :3, 0] = 0, 0, 255
    assert_shows(raw_tiff(values, tags={42113: b"-9999\0"}), expected)


def test_what_cannot_be_shown_gives_a_warning():
    dim = (GREY[..., 0] * 16).astype(np.uint16)
    for source in (dim, saved(Image.fromarray(dim))):
        assert "nearly black" in seen(source)[1][0]
    bands = raw_tiff(stored(np.dstack([LEVELS, GREY, GREY]), "u", 16), tags={338: [0, 0], 339: [1], 262: [1]})
    assert "5 channels" in assert_shows(bands, GREY)[0]
    logo = np.dstack([np.full_like(LEVELS, 255), GREY]).astype(np.uint8)
    assert "rgba_background_color" in seen(logo)[1][0]


def test_a_deep_tiff_is_refused_with_the_cause():
    values = stored(LEVELS, "f", 64)
    for data, cause in [
        (raw_tiff(values, tags={259: [34887]}), "compression 34887 with 64 bits is not supported"),
        (raw_tiff(values, tags={339: [6]}), "sample format 6 is not supported"),
        (raw_tiff(values, tags={257: [100]}), "cut off: some of its strips"),
        (raw_tiff(values, tags={256: [1000]}), "cut off"),
    ]:
        with pytest.raises(RequestError, match=cause):
            seen(data)
    with pytest.raises(RequestError, match=r"media_limits\.pixels"):
        ImageItem(raw_tiff(values), Limits(pixels=2 * GREY.size)).decode()


def test_a_jpeg_of_12_bits():
    """With the precision raised and the steps of quantisation 16 times as large, the same data is the same picture."""
    data = saved(Image.radial_gradient("L"), "JPEG", quality=100)
    deep = data.replace(bytes([1] * 64), bytes([16] * 64)).replace(b"\xff\xc0\0\x0b\x08", b"\xff\xc1\0\x0b\x0c")
    assert np.abs(seen(deep)[0] - seen(data)[0]).max() <= 2
    with pytest.raises(RequestError, match="cut off"):
        seen(deep[:-100])


def test_white_stays_white_in_a_deep_jpeg_2000():
    encoder = av.CodecContext.create("jpeg2000", "w")
    encoder.width = encoder.height = 16
    encoder.pix_fmt = "rgb48le"
    encoder.options = {"pred": "dwt53"}
    [packet] = encoder.encode(av.VideoFrame.from_ndarray(np.full((16, 16, 3), 65535, np.uint16), "rgb48le"))
    assert (seen(bytes(packet))[0] == 255).all()


@pytest.mark.parametrize(
    ("row", "bits", "colour_type", "clear", "other"),
    [
        ("60", 2, 0, "0001", 170),
        ("38", 4, 0, "0003", 136),
        ("12348080", 16, 0, "1234", 128),
        ("123412341234" + "80" * 6, 16, 2, "1234" * 3, 128),
    ],
)
def test_a_pngs_clear_colour_at_any_depth(row, bits, colour_type, clear, other):
    data = raw_png(bytes.fromhex(row), 2, bits, colour_type, bytes.fromhex(clear))
    assert_shows(data, np.array([[[255], [other]]]))


@pytest.mark.parametrize(("primaries", "gamma"), [(SRGB, 1.0), (PROPHOTO, 1.8)])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_profile_far_from_srgb_is_applied(primaries, gamma, mode):
    colour = np.array([140, 110, 90])
    light = np.linalg.solve(np.transpose(SRGB), (colour / 255) ** gamma @ np.array(primaries))
    data = saved(Image.new(mode, (4, 4), tuple(colour)), icc_profile=rgb_profile(primaries, gamma))
    assert seen(data)[0][0, 0] == pytest.approx(255 * (1.055 * light ** (1 / 2.4) - 0.055), abs=1.5)


@pytest.mark.parametrize("primaries", [SRGB, DISPLAY_P3, ADOBE_RGB])
def test_a_photos_usual_profile_is_ignored_as_in_the_reference(primaries):
    assert_shows(saved(Image.fromarray(LEVELS.astype(np.uint8)), icc_profile=rgb_profile(primaries, 2.2)), LEVELS)


def fax(form, dpi, orientation=1):
    """An inch square whose top left quarter is black."""
    sheet = Image.new("L", dpi, 255)
    sheet.paste(0, (0, 0, dpi[0] // 2, dpi[1] // 2))
    exif = Image.Exif()
    exif[0x112] = orientation
    return saved(sheet, form, dpi=dpi, exif=exif)


@pytest.mark.parametrize(("form", "orientation"), [*itertools.product(("TIFF", "PNG", "JPEG"), (1, 6)), ("BMP", 1)])
@pytest.mark.parametrize("dpi", [(204, 98), (98, 204)])
def test_oblong_pixels_are_stretched(form, orientation, dpi):
    data = fax(form, dpi, orientation)
    expected = np.ones((204, 204), bool)
    expected[:102, :102] = False
    for source in (data, Image.open(io.BytesIO(data))):
        pixels, [warning] = seen(source)
        np.testing.assert_array_equal(pixels[..., 0] > 128, np.rot90(expected, -1 if orientation == 6 else 0))
        assert "not square" in warning


def test_a_picture_is_turned_and_stretched_only_once():
    picture = ImageItem(fax("PNG", (204, 98), 6)).decode()
    assert assert_shows(picture.copy(), np.asarray(picture)) == []
    assert ImageItem(Image.open(io.BytesIO(fax("PNG", (204, 98)))).resize((50, 50))).probe.size == (50, 50)


def test_a_doubtful_pixel_shape_is_left_alone():
    for dpi in ((300, 299), (72, 1), (300, 0)):
        assert assert_shows(saved(Image.fromarray(LEVELS.astype(np.uint8)), dpi=dpi), LEVELS) == []
    data = saved(Image.new("L", (8, 8)), "JPEG").replace(b"\0\0\1\0\1", b"\0\0\2\0\1", 1)
    pixels, [warning] = seen(data)
    assert pixels.shape == (8, 8, 3) and "2 by 1" in warning


@pytest.mark.parametrize("form", ["JPEG", "PNG", "BMP"])
@pytest.mark.parametrize(
    ("mode", "dpi", "warnings"),
    [("RGB", (96, 93), 0), ("RGB", (300, 72), 1), ("RGB", (200, 100), 1), ("L", (72, 96), 1)],
)
def test_a_photo_or_screenshot_keeps_its_shape_as_in_browsers(form, mode, dpi, warnings):
    data = saved(Image.fromarray(LEVELS.astype(np.uint8)).convert(mode), form, dpi=dpi)
    assert len(assert_shows(data, np.asarray(Image.open(io.BytesIO(data)).convert("RGB")))) == warnings


def test_a_fax_that_was_shrunk_in_place_is_stretched_the_same_way():
    picture = Image.open(io.BytesIO(fax("TIFF", (204, 98))))
    picture.thumbnail((102, 102))
    assert ImageItem(picture).probe.size == (102, 102)


def test_the_stretched_size_counts_against_the_limit():
    with pytest.raises(RequestError, match="204x204, more than"):
        ImageItem(fax("TIFF", (204, 98)), Limits(pixels=204 * 100))
