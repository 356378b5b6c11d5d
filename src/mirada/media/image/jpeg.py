"""Reads the JPEGs that Pillow refuses although they are whole, and tells them from those that are cut off.

Pillow does all the decoding. The segments are listed by hand because it refuses a whole file for a fault in metadata or
a missing end marker, and its only remedy, LOAD_TRUNCATED_IMAGES, is global and accepts a cut file without a word.
"""

import io
import itertools
import random
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from mirada.core.errors import RequestError
from mirada.media.image.ffmpeg import decoded_by_ffmpeg

MARK = b"\xff\xd8\xff"

_END = 0xD9
_SCAN = 0xDA
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAMES = (0xC2, 0xCA)
_METADATA = range(0xE0, 0xF0)
# These are JFIF, EXIF and Adobe's segment, which give the pixels' shape, the orientation and the colour space.
_USEFUL_METADATA = (0xE0, 0xE1, 0xEE)
_SHORTEST_USEFUL = 12
_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")
_FILLER = {127, 128}  # libjpeg draws these levels where the data has run out.


class _JpegSegment(NamedTuple):
    marker: int
    start: int
    end: int
    body: bytes


class DeepJpeg(JpegImageFile):
    """One with other than 8 bits a sample. Pillow reads its header, and FFmpeg its pixels."""

    def __init__(self, data: bytes, frame: _JpegSegment) -> None:
        if frame.body[0] == 16:  # FFmpeg misreads their largest differences.
            raise RequestError("a lossless JPEG of 16 bits is not supported")
        self._data = data
        depth = frame.start + 4
        super().__init__(io.BytesIO(data[:depth] + bytes([8]) + data[depth + 1 :]))

    def decoded(self) -> Image.Image:
        if all(segment.marker != _END for segment in _segments(self._data)):
            raise OSError("it has no end marker")
        return decoded_by_ffmpeg("mjpeg", self._data, self)


def open_plainly(data: bytes) -> Image.Image:
    """Without the metadata that does not say how the picture looks."""
    kept = []
    at = 0
    for segment in itertools.takewhile(lambda segment: segment.marker != _SCAN, _segments(data)):
        useful = segment.marker in _USEFUL_METADATA and len(segment.body) >= _SHORTEST_USEFUL
        if segment.marker in _METADATA and not useful:
            kept.append(data[at : segment.start])
            at = segment.end
    data = b"".join([*kept, data[at:]])
    frame = next((segment for segment in _segments(data) if segment.marker in _FRAMES), None)
    if frame and frame.body and frame.body[0] != 8:
        return DeepJpeg(data, frame)
    return JpegImageFile(io.BytesIO(data))


def ends_in_filler(image: Image.Image) -> bool:
    """Whether it may have been cut off and then given an end marker, which libjpeg decodes without a word."""
    corner = image.crop((image.width - 1, image.height - 1, image.width, image.height))
    return set(corner.tobytes()) <= _FILLER


def load_if_whole(data: bytes) -> Image.Image | None:
    """With or without its end marker. It is whole if it has every scan, and no pixel depends on what follows them."""
    for segment in _segments(data):
        if segment.marker == _END or segment.end > len(data):
            data = data[: segment.start]
    data = data.rstrip(b"\xff")
    if not _has_every_scan(data):
        return None
    checksums = {zlib.crc32(_load(data + _noise(restart)).tobytes()) for restart in (0, 4)}
    image = _load(data)
    return image if checksums == {zlib.crc32(image.tobytes())} else None


def _load(data: bytes) -> Image.Image:
    image = JpegImageFile(io.BytesIO(data + bytes([0xFF, _END])))
    image.decodermaxblock = len(data) + 2  # An arithmetic decoder cannot wait for more data.
    image.load()
    return image


def _noise(restart: int) -> bytes:
    """Bits that a decoder takes for picture data, also if it first waits for a restart marker.

    It passes over a marker whose number is just ahead of the one that is due, so two that lie far apart are tried.
    """
    bits = random.Random(restart).randbytes(64).replace(b"\xff", b"")
    return bits + b"".join(bytes([0xFF, 0xD0 + (restart + step) % 8]) + bits for step in range(8))


def _has_every_scan(data: bytes) -> bool:
    """Each of the 64 coefficients of each component must have come, down to its last bit."""
    missing: set[tuple[int, int]] = set()
    progressive = False
    for marker, _, _, body in _segments(data):
        if marker in _FRAMES:
            components = body[6::3]
            missing = set(itertools.product(components, range(64)))
            progressive = marker in _PROGRESSIVE_FRAMES
        elif marker == _SCAN:
            first, last, bits = body[-3:] if progressive else (0, 63, 0)
            has_last_bit = bits % 16 == 0
            if has_last_bit:
                components = body[1:-3:2][:4]
                missing -= set(itertools.product(components, range(first, last + 1)))
    return not missing


def _segments(data: bytes) -> Iterator[_JpegSegment]:
    """Up to the first end marker. The last one may reach past the data."""
    at = 0
    while found := _MARKER.search(data, at):
        marker = found[1][0]
        if marker == _END:
            yield _JpegSegment(marker, found.start(), found.end(), b"")
            return
        at = found.end() + max(2, int.from_bytes(data[found.end() : found.end() + 2]))
        yield _JpegSegment(marker, found.start(), at, data[found.end() + 2 : at])
