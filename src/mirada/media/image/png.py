"""Reads the PNGs whose pixels are whole, but whose metadata Pillow refuses or misreads.

Pillow does all the decoding. The chunks are sorted out by hand because it cannot be told to pass over one, except by
global switches that would also accept a cut file.
"""

import io
import zlib

from PIL.PngImagePlugin import MAX_TEXT_CHUNK, PngImageFile

MARK = b"\x89PNG\r\n\x1a\n"

_NEEDED = (b"IHDR", b"PLTE", b"IDAT")
_USEFUL = (b"tRNS", b"eXIf", b"pHYs", b"iCCP", b"acTL", b"fcTL")
# Pillow brings samples of these layouts to 8 bits, but not the value that stands for a clear pixel.
_GREY_STEPS = {"L;2": 85, "L;4": 17}
_DEEP_COLOUR = "RGB;16B"


def open_plainly(data: bytes) -> PngImageFile:
    """With the first picture, and the intact chunks before it that say how it looks."""
    kept = [MARK]
    seen = set()
    at = len(MARK)
    while at + 8 <= len(data):
        chunk = data[at : at + 12 + int.from_bytes(data[at : at + 4])]
        kind = chunk[4:8]
        useful = kind in _USEFUL and kind not in seen and b"IDAT" not in seen
        if kind in _NEEDED or (useful and _is_readable(chunk)):
            kept.append(chunk)
        if kind in _NEEDED or useful:
            seen.add(kind)
        at += len(chunk)
    return PngImageFile(io.BytesIO(b"".join(kept)))


def _is_readable(chunk: bytes) -> bool:
    kind = chunk[4:8]
    body = chunk[8:-4]
    if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
        return False
    if kind == b"pHYs":
        return len(body) == 9
    if kind == b"iCCP":
        packed = body.partition(b"\0")[2]
        try:
            profile = zlib.decompressobj().decompress(packed[1:], MAX_TEXT_CHUNK)
        except zlib.error:
            return False
        return packed[:1] == b"\0" and len(profile) < MAX_TEXT_CHUNK
    return True


def load(image: PngImageFile) -> None:
    clear = image.info.get("transparency")
    layout = str(image.tile[0].args) if image.tile else ""
    if isinstance(clear, int) and layout in _GREY_STEPS and clear * _GREY_STEPS[layout] <= 255:
        image.info["transparency"] = clear * _GREY_STEPS[layout]
    elif isinstance(clear, tuple) and layout == _DEEP_COLOUR:
        image.info["transparency"] = tuple(level >> 8 for level in clear)
    image.load()
