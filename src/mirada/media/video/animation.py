"""Animated pictures that Pillow reads, because FFmpeg cannot decode them or cannot tell whether they are whole.

A GIF's blocks are walked by hand, since both libraries pass over lost ones without a word.
"""

import io
import itertools
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.media import Size, VideoProbe
from mirada.media.cancelling import CheckCancelled
from mirada.media.fetch.sources import Content, open_file, read_source
from mirada.media.image.file import guarded_pillow, open_image
from mirada.media.image.item import ImageItem, Picture
from mirada.media.video.item import DAMAGED, STILL, VideoItem, check_count, check_duration

_UNSTATED_MILLISECONDS = 100  # A browser shows a frame that states no duration for so long.
# The first byte of each kind of block in a GIF.
_EXTENSION = b"!"
_FRAME = b","
_END = b";"
_STRAY_ZERO = b"\0"
_MOST_STRAYS = 8  # A frame is longer than this, so a run of more zeros may once have been one.


def needs_pillow(content: Content, limits: Limits, check_cancelled: CheckCancelled) -> bool:
    """A WebP, a PNG of 16 bits, or a GIF with a stray byte, with damage, or with more than an end mark at its end."""
    with open_file(content, limits) as file:
        head = file.read(25)
        if head.startswith(b"GIF8"):
            blocks = _gif_blocks(file, check_cancelled)
            ends_cleanly = blocks.endswith(_FRAME + _END) and not file.read(1)
            return _STRAY_ZERO in blocks or not ends_cleanly
    is_webp = head[8:15] == b"WEBPVP8"
    is_deep_png = head.startswith(b"\x89PNG") and head[24:] == bytes([16])  # That byte is its bit depth.
    return is_webp or is_deep_png


def _gif_blocks(file: BinaryIO, check_cancelled: CheckCancelled) -> bytes:
    """The first byte of each block, up to the end mark or to a byte that starts no block."""

    def skip_palette(flags: bytes) -> None:
        """The highest bit says that there is one, and the three lowest give its size."""
        if flags and flags[0] & 0x80:
            colours = 2 << (flags[0] & 0x07)
            file.read(3 * colours)

    file.seek(0)
    skip_palette(file.read(13)[10:11])
    blocks = bytearray()
    while not blocks.endswith(_STRAY_ZERO * _MOST_STRAYS):
        kind = file.read(1)
        blocks += kind
        if kind == _STRAY_ZERO:
            continue
        if kind == _FRAME:
            skip_palette(file.read(9)[8:])
        elif kind != _EXTENSION:
            break
        file.read(1)  # This is an extension's label, or a frame's code size. Pieces with a length before each follow.
        check_cancelled()
        while size := int.from_bytes(file.read(1)):
            check_cancelled()
            file.read(size)
    return bytes(blocks)


def _has_lost_blocks(gif: bytes, check_cancelled: CheckCancelled) -> bool:
    """Pillow passes over whatever is no block, without a word."""
    return not _gif_blocks(io.BytesIO(gif), check_cancelled).endswith((_EXTENSION, _FRAME, _END))


class Animation(VideoItem):
    """Pillow tells a frame's time only once it is decoded, so the probe decodes them all."""

    def __init__(self, content: Content, limits: Limits, check_cancelled: CheckCancelled) -> None:
        self._data = read_source(content, limits)
        self._limits = limits
        self._check_cancelled = check_cancelled
        image = open_image(io.BytesIO(self._data), limits)
        if image.format != "GIF" and not getattr(image, "is_animated", False):
            raise RequestError(STILL)
        self._first_index = 1 if image.info.get("default_image") else 0  # An APNG may have a poster that is not played.
        self._screen = image.size
        self._load_frame(image, 0)
        size = Size(*self._shown(image).size)
        lengths, is_whole = self._milliseconds(image)
        if is_whole and image.format == "GIF":
            is_whole = not _has_lost_blocks(self._data, check_cancelled)
        ends = np.cumsum(lengths) / 1000
        check_duration(ends[-1], limits)
        self.probe = VideoProbe(size, np.append(0, ends[:-1]), float(ends[-1]), warnings=() if is_whole else (DAMAGED,))

    def frames(self, times: Sequence[float]) -> Iterator[Picture]:
        image = open_image(io.BytesIO(self._data), self._limits)
        for index, repeats in itertools.groupby(self._frame_indices(times)):
            # Each frame is drawn over those before it. Taking them one by one lets an abort in.
            for step in range(image.tell(), self._first_index + index + 1):
                self._check_cancelled()
                self._load_frame(image, step)
            picture = self._shown(image)
            for _ in repeats:
                yield picture

    def _shown(self, image: Picture) -> Picture:
        """Pillow enlarges a GIF for a frame that reaches over its edge, where a viewer cuts that off."""
        return ImageItem(image.crop((0, 0, *self._screen)), self._limits).decode()

    def _milliseconds(self, image: Picture) -> tuple[list[float], bool]:
        """For how long each frame is shown, up to any damage, and whether there was none."""
        lengths: list[float] = []
        while True:
            self._check_cancelled()
            try:
                if not self._load_frame(image, self._first_index + len(lengths)):
                    return lengths, True
            except RequestError:
                if not lengths:
                    raise
                return lengths, False
            lengths.append(image.info.get("duration") or _UNSTATED_MILLISECONDS)
            check_count(len(lengths), self._limits)

    def _load_frame(self, image: Picture, index: int) -> bool:
        """Says whether there is such a frame."""
        with guarded_pillow(self._limits, image.width * image.height):
            try:
                image.seek(index)
            except EOFError:
                if index == self._first_index:
                    raise
                return False
            image.load()
        return True
