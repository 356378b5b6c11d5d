"""Images as users send them: each is used as a viewer would show it, or refused with the cause."""

import base64
import contextlib
import http.server
import io
import struct
import threading
import zlib
from urllib.parse import quote_from_bytes

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.media import sources
from mirada.media.image import ImageItem
from tests.driving import noise

PICTURE = noise(0, 16, 10)
PIXELS = np.asarray(PICTURE)


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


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
            self.wfile.write(PNG)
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
def test_slow_urls(site, monkeypatch, path):
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.3)
    with pytest.raises(RequestError, match=r"longer than 0.3 s|timed out"):
        ImageItem(site + path)
