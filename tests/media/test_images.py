"""Images as users send them: each is used as a viewer would show it, or refused with the cause."""

import base64
import contextlib
import http.server
import io
import itertools
import struct
import sys
import threading
import tracemalloc
import zlib
from urllib.parse import quote_from_bytes

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageOps

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media.identify import identify
from mirada.media.image.item import ImageItem
from mirada.media.video.opening import open_video
from tests.samples.clips import clip, number_of, numbered
from tests.samples.pictures import saved
from tests.support.driving import noise

PICTURE = noise(0, 16, 10)
PIXELS = np.asarray(PICTURE)


PNG = saved(PICTURE)


def pixels(source):
    item = ImageItem(source)
    picture = item.decode()
    assert (picture.mode, picture.size) == ("RGB", item.probe.size)
    return np.asarray(picture)


def both_ways(data):
    """As a file, and opened by the user."""
    from_file = pixels(data)
    np.testing.assert_array_equal(pixels(Image.open(io.BytesIO(data))), from_file)
    return from_file


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(form, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = saved(PICTURE, form, exif=exif)
    upright = both_ways(data)
    assert upright.shape == ((16, 10, 3) if orientation > 4 else (10, 16, 3))
    np.testing.assert_array_equal(upright, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
def test_damaged_exif_is_ignored(exif):
    np.testing.assert_array_equal(both_ways(saved(PICTURE, "JPEG", exif=exif)), pixels(saved(PICTURE, "JPEG")))


def heic(*pictures, **options):
    heif = pillow_heif.HeifFile()
    for picture in pictures:
        heif.add_frombytes(picture.mode, picture.size, picture.tobytes())
    heif.save(file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_heic_is_upright(orientation):
    stored = numbered(0b1000_0010_0111)
    stored.getexif()[0x112] = orientation
    upright = ImageOps.exif_transpose(stored)
    shown = Image.fromarray(pixels(heic(stored, exif=stored.getexif().tobytes())))
    assert (shown.size, number_of(shown)) == (upright.size, number_of(upright))


def test_heic_with_several_pictures_or_cut_off():
    data = heic(numbered(1), numbered(2))
    assert "only one is used" in ImageItem(data).probe.warnings[0]
    assert identify(data) == ("image", data)
    with pytest.raises(RequestError, match="cut off"):
        pixels(heic(noise(0))[:-200])


def test_heic_without_its_plug_in_names_the_extra(monkeypatch):
    data = heic(numbered(1))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    for read in (ImageItem, identify):
        with pytest.raises(RequestError, match=r"^a HEIC image needs the heif extra: pip install"):
            read(data)
    with pytest.raises(RequestError, match="an image, not a video"):
        open_video(data)


def flat(mode, value, form="PNG", **options):
    return saved(Image.new(mode, (8, 8), value), form, **options)


COLOURS = {
    "clear RGBA": (flat("RGBA", (9, 9, 9, 0)), (255, 255, 255)),
    "half-clear RGBA": (flat("RGBA", (255, 0, 0, 128)), (255, 127, 127)),
    "LA": (flat("LA", (0, 51)), (204, 204, 204)),
    "palette": (flat("P", (1, 2, 3), transparency=0), (255, 255, 255)),
    "colour key": (flat("RGB", (1, 2, 3), transparency=(1, 2, 3)), (255, 255, 255)),
    "one bit": (flat("1", 1), (255, 255, 255)),
    "CMYK JPEG": (flat("CMYK", (0, 255, 255, 0), "JPEG"), (255, 0, 0)),
    "CMYK TIFF": (flat("CMYK", (255, 0, 255, 0), "TIFF"), (0, 255, 0)),
    "16-bit PNG": (flat("I;16", 100 * 257), (100, 100, 100)),
    "16-bit big-endian TIFF": (flat("I;16B", 100 * 257, "TIFF"), (100, 100, 100)),
    "dark 16-bit PGM": (flat("I;16", 250, "PPM"), (1, 1, 1)),
    "float TIFF": (flat("F", 0.2, "TIFF"), (51, 51, 51)),
}


@pytest.mark.parametrize("name", COLOURS)
def test_colours(name):
    data, colour = COLOURS[name]
    assert (both_ways(data) == colour).all()


def grey_press():
    """An ICC profile in which every coloured ink prints as a grey of lightness 50."""
    ramp = bytes(range(256))
    corners = b"".join(
        bytes([0 if inks[3] else 128 if any(inks) else 255, 128, 128]) for inks in itertools.product((0, 1), repeat=4)
    )
    matrix = (np.eye(3) * 65536).astype(">i4").tobytes()
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("form", ["JPEG", "TIFF"])
@pytest.mark.parametrize(
    ("profile", "colour"), [(grey_press(), (119,) * 3), (b"junk", (255, 0, 0))], ids=["whole", "junk"]
)
def test_cmyk_follows_its_profile(form, profile, colour):
    data = flat("CMYK", (0, 255, 255, 0), form, icc_profile=profile)
    assert both_ways(data)[0, 0].tolist() == pytest.approx(colour, abs=1)


def test_every_level_of_transparency_is_blended_exactly():
    level, alpha = np.mgrid[:256, :256]
    expected = np.rint((level * alpha + 255 * (255 - alpha)) / 255)
    np.testing.assert_array_equal(pixels(np.dstack([level, level, level, alpha]))[..., 0], expected)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000"])
def test_the_format_comes_from_the_content(form, tmp_path):
    path = tmp_path / "a photo.txt"
    path.write_bytes(saved(PICTURE, form))
    for source in (path, str(path), path.as_uri()):
        np.testing.assert_array_equal(pixels(source), Image.open(path).convert("RGB"))
    assert ImageItem(path).probe.warnings == ()


@pytest.mark.parametrize("form", ["GIF", "TIFF", "WEBP", "PNG"])
def test_dropped_frames_give_a_warning(form):
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    data = saved(frames[0], form, save_all=True, append_images=frames[1:], lossless=True)
    assert (pixels(data) == (255, 0, 0)).all()
    assert "only one is used" in ImageItem(data).probe.warnings[0]


def test_data_urls():
    data = PNG + b"\0" * ((1 - len(PNG)) % 3)  # so that there is padding
    text = base64.b64encode(data).decode()
    for url in (
        f"data:image/png;base64,{text}",
        f"DATA:image/jpg;charset=utf-8;base64,{text.rstrip('=')}",
        "data:;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(data).decode(),
        "data:image/png," + quote_from_bytes(data),
    ):
        np.testing.assert_array_equal(pixels(url), PIXELS)


def test_arrays():
    planes = PIXELS.transpose(2, 0, 1)
    opaque = np.dstack([PIXELS, np.full((10, 16), 255, np.uint8)])
    for array in (PIXELS, planes, torch.tensor(planes), opaque, PIXELS / 255, PIXELS * 1.0, PIXELS.astype(int)):
        np.testing.assert_array_equal(pixels(array), PIXELS)
    for grey in (PIXELS[..., 0], PIXELS[..., :1], PIXELS[..., 0].astype(np.uint16) * 257):
        np.testing.assert_array_equal(pixels(grey), PIXELS[..., [0, 0, 0]])


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_a_huge_image_is_refused_from_its_header():
    with pytest.raises(RequestError, match=r"20000x20000, .* 256000000 pixels \(the setting media_limits.pixels"):
        ImageItem(png_claiming(20_000, 20_000))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"exif": b"Exif\0\0II*\0"}], ids=["VP8", "VP8L", "VP8X"])
def test_a_webp_is_measured_before_pillow_allocates_it(options, monkeypatch):
    Image.new("RGB", (301, 259)).save(file := io.BytesIO(), "WEBP", **options)
    monkeypatch.delattr(Image, "open")
    with pytest.raises(RequestError, match="the image is 301x259, more than"):
        ImageItem(file.getvalue(), Limits(pixels=301 * 259 - 1))


def test_200_megapixels_are_accepted_while_other_code_keeps_pillows_limit():
    data = png_claiming(16_320, 12_240)
    assert ImageItem(data).probe.size == (16_320, 12_240)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(data))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC"])
def test_our_limit_decides_and_not_pillows(form, monkeypatch):
    data = heic(PICTURE) if form == "HEIC" else saved(PICTURE, form)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert ImageItem(data, Limits(pixels=160)).decode().size == (16, 10)
    for source in (data, PICTURE, PIXELS):
        with pytest.raises(RequestError, match="16x10, more than the limit of 159 pixels"):
            ImageItem(source, Limits(pixels=159))


def icon_holding(png):
    return struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(png), 22) + png


def gif_with_a_frame_of(side):
    return b"GIF89a" + struct.pack("<2H3x", 8, 8) + b"," + struct.pack("<4Hx", 0, 0, side, side) + b"\2\1\0\0;"


def tiff_with_tiles_of(side):
    tags = {256: 8, 257: 8, 258: 8, 259: 8, 262: 1, 322: side, 323: side, 324: 8, 325: 8}
    entries = b"".join(struct.pack("<2H2I", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def png_with_text(megabytes):
    chunk = b"zTXt" + b"note\0\0" + zlib.compress(bytes(10**6))
    return (
        PNG[:33]
        + (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))) * megabytes
        + PNG[33:]
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (icon_holding(png_claiming(40_000, 40_000)), "40000x40000, more than the limit"),
        (gif_with_a_frame_of(60_000), "60000x60000, more than the limit"),
        (tiff_with_tiles_of(40_000), "tiles of 40000x40000, more than the limit"),
    ],
    ids=["ICO", "GIF", "TIFF"],
)
def test_a_small_picture_that_would_decode_to_gigabytes(data, message):
    with pytest.raises(RequestError, match=message):
        pixels(data)


def test_gigabytes_of_compressed_text_in_a_png_are_left_compressed():
    data = png_with_text(2000)
    tracemalloc.start()
    try:
        np.testing.assert_array_equal(pixels(data), PIXELS)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_the_limit_on_bytes_holds_for_every_source(tmp_path, site):
    (path := tmp_path / "a.png").write_bytes(PNG)
    for source in (PNG, path, "data:;base64," + base64.b64encode(PNG).decode(), site + "/picture"):
        assert ImageItem(source, Limits(bytes=len(PNG))).probe.size == (16, 10)
        with pytest.raises(RequestError, match=r"the setting media_limits\.bytes"):
            ImageItem(source, Limits(bytes=len(PNG) - 1))


REFUSED = {
    "empty": (b"", "empty"),
    "text": (b"Hello", "not an image"),
    **{f"cut {form}": (saved(noise(0), form)[:-200], "cut off") for form in ("JPEG", "PNG", "GIF", "BMP", "WEBP")},
    "missing": ("no/such.png", "cannot read 'no/such.png': No such file"),
    "folder": (".", "cannot read"),
    "null in a path": ("a\0b", "cannot read"),
    "no comma": ("data:image/png;base64", "comma"),
    "not base64": ("data:image/png;base64,@@@@", "not valid base64"),
    "number": (7, "not int"),
    "no pixels": (Image.new("RGB", (0, 4)), "0x4"),
    "batch": (np.zeros((2, 8, 8, 3)), r"\[2, 8, 8, 3\]"),
    "normalised": (PIXELS / 127.5 - 1, "pixel values"),
    "not finite": (PIXELS * np.nan, "pixel values"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    source, message = REFUSED[name]
    with pytest.raises(RequestError, match=message):
        pixels(source)


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/hangs-up":
            return
        target = {"/moved": "/picture", "/circle": "/circle"}.get(self.path)
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        if target:
            self.send_header("Location", target)
        if self.path == "/vast":
            self.send_header("Content-Length", "5000000000")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(bytes.fromhex(self.path[6:]) if self.path.startswith("/echo/") else PNG)
            while self.path == "/endless":
                self.wfile.write(PNG)
            if self.path == "/stalls":
                self.rfile.read()  # until the client leaves

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("path", ["/picture", "/moved"])
def test_urls(site, path):
    np.testing.assert_array_equal(pixels(site + path), PIXELS)


def every_source(data, folder, site):
    (path := folder / "file").write_bytes(data)
    return [data, path, path.as_uri(), "data:;base64," + base64.b64encode(data).decode(), f"{site}/echo/{data.hex()}"]


def test_awkward_files_read_alike_from_every_source(tmp_path, site):
    exif = Image.Exif()
    exif[0x112] = 6
    shown = np.where(np.arange(16)[:, None] < 8, PIXELS, 255)
    stored = Image.fromarray(np.dstack([PIXELS, np.tile(np.uint8([255] * 8 + [0] * 8), (10, 1))]))
    for source in every_source(saved(stored, exif=exif), tmp_path, site):
        np.testing.assert_array_equal(pixels(source), np.rot90(shown, -1))
    film = clip([numbered(7).rotate(-90, expand=True)], prepare=lambda stream: stream.set_display_rotation(90))
    for source in every_source(film, tmp_path, site):
        assert [number_of(picture) for picture in open_video(source).frames([0])] == [7]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/missing", "HTTP 404"),
        ("/circle", "redirects"),
        ("/hangs-up", "cannot fetch .*disconnected"),
        ("/endless", r"limit of 100000 bytes \(the setting media_limits.bytes"),
        ("/vast", "has 5000000000 bytes, more than the limit"),
    ],
)
def test_bad_urls(site, path, message):
    with pytest.raises(RequestError, match=message):
        ImageItem(site + path, Limits(bytes=100_000))


@pytest.mark.parametrize("path", ["/endless", "/stalls"])
def test_slow_urls(site, path):
    with pytest.raises(RequestError, match=r"longer than 0.3 s"):
        ImageItem(site + path, Limits(fetch_seconds=0.3))
