"""Reads JPEG 2000 of any depth. Pillow rounds white over to black above 8 bits, and leaves it grey below.

The depth is read from the header by hand, since Pillow does not tell it.
"""

from PIL import Image

from mirada.media.image.ffmpeg import decoded_by_ffmpeg

_CODESTREAM = b"\xff\x4f\xff\x51"
_DEPTH_OFFSET = 42  # The first component's depth stands so far from the start of the codestream.


def load(image: Image.Image, data: bytes) -> Image.Image:
    bits = data[data.index(_CODESTREAM) + _DEPTH_OFFSET] % 128 + 1
    is_plain = image.mode in ("L", "LA", "RGB", "RGBA")
    if is_plain and bits > 8:
        return decoded_by_ffmpeg("jpeg2000", data, image)
    image.load()
    if is_plain and bits < 8:
        white = 256 - 2 ** (8 - bits)
        return image.point(lambda level: min(255, round(level * 255 / white)))
    return image
