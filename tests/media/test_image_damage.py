"""A picture whose pixels are whole is read, whatever else is wrong with its file. One that is cut off is refused."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image

from mirada.core.errors import RequestError
from mirada.media.identify import identify
from tests.samples.pictures import png_chunk, saved, seen
from tests.support.driving import noise

PICTURE = noise(0, 24, 16)
LONG = zlib.compress(bytes(2 << 20))
TURNED = Image.Exif()
TURNED[0x112] = 6

CHUNKS = {
    "long XMP": png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LONG),
    "long text": png_chunk(b"zTXt", b"note\0\0" + LONG),
    "long profile": png_chunk(b"iCCP", b"screen\0\0" + LONG),
    "wrong checksum": png_chunk(b"tEXt", b"note\0text")[:-4] + bytes(4),
    "unknown compression": png_chunk(b"zTXt", b"note\0\7text"),
    "short resolution": png_chunk(b"pHYs", b"\1"),
    "short gamma": png_chunk(b"gAMA", b""),
}


@pytest.mark.parametrize("name", CHUNKS)
@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
def test_a_png_with_bad_metadata_keeps_its_pixels_turn_and_transparency(name, place):
    whole = saved(PICTURE, exif=TURNED, transparency=PICTURE.getpixel((0, 0)))
    expected = np.array(PICTURE)
    expected[0, 0] = 255
    data = whole[:place] + CHUNKS[name] + whole[place:]
    np.testing.assert_array_equal(seen(data)[0], np.rot90(expected, -1))
    assert identify(data)[0] == "image"
    with pytest.raises(RequestError, match="cut off"):
        seen(data[: data.index(b"IDAT") + 500])


@pytest.mark.parametrize("segment", [b"\xe2ICC_PROFILE\0", b"\xeeAdobe", b"\xe0JFIF"])
def test_a_jpeg_with_bad_metadata(segment):
    whole = saved(PICTURE, "JPEG", exif=TURNED)
    data = whole[:2] + b"\xff" + segment[:1] + (len(segment) + 1).to_bytes(2) + segment[1:] + whole[2:]
    np.testing.assert_array_equal(seen(data)[0], seen(whole)[0])


KINDS = [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"progressive": True, "restart_marker_rows": 1}]


@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_needs_no_end_marker(options, mode):
    whole = saved(Image.radial_gradient("L").convert(mode), "JPEG", exif=TURNED, comment=b"\xff\xd9", **options)
    for source in (whole[:-2], whole[:-1], Image.open(io.BytesIO(whole[:-2]))):
        pixels, warnings = seen(source)
        np.testing.assert_array_equal(pixels, seen(whole)[0])
        assert not warnings


@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize(
    "picture", [PICTURE.crop((0, 0, 24, 8)), Image.new("L", (64, 64), 255)], ids=["noise", "white"]
)
def test_a_jpeg_that_is_cut_anywhere_is_refused_unless_no_pixel_is_lost(options, picture):
    whole = saved(picture, "JPEG", quality=30, **options)
    expected = seen(whole)[0]
    for length in range(whole.index(b"\xff\xda") - 5, len(whole) - 2):
        try:
            np.testing.assert_array_equal(seen(whole[:length])[0], expected)
        except RequestError as error:
            assert "cut off" in str(error)


def test_a_jpeg_that_was_cut_and_given_an_end_marker_has_a_warning():
    [warning] = seen(saved(noise(0, 64, 64), "JPEG")[:-800] + b"\xff\xd9")[1]
    assert "ends early" in warning
    assert seen(saved(Image.new("RGB", (64, 64), (128, 128, 128)), "JPEG"))[1] == []
