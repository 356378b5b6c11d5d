"""Animated pictures that Pillow reads, because FFmpeg cannot decode them or cannot tell whether they are whole."""

import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import Size, VideoProbe
from mirada.media.image import ImageItem, Picture
from mirada.media.image_file import open_image, reading
from mirada.media.sources import Content, open_file, read_source
from mirada.media.video_item import DAMAGED, STILL, VideoItem, check_count, check_duration

_UNSTATED_MILLISECONDS = 100  # as in a browser
_EXTENSION, _FRAME, _END, _STRAY = b"!", b",", b";", b"\0"  # the first byte of a GIF's block
_MOST_STRAYS = 8  # a frame is longer, so a run of more zeros may once have been one


def needs_pillow(content: Content, limits: Limits, go_on: Callable[[], None]) -> bool:
    """A WebP, a PNG of 16 bits, or a GIF with a stray byte, with damage, or with more than an end mark at its end."""
    with open_file(content, limits) as file:
        head = file.read(25)
        if head.startswith(b"GIF8"):
            blocks = _gif_blocks(file, go_on)
            return _STRAY in blocks or not blocks.endswith(_FRAME + _END) or bool(file.read(1))
    return head[8:15] == b"WEBPVP8" or (head.startswith(b"\x89PNG") and head[24:] == bytes([16]))


def _gif_blocks(file: BinaryIO, go_on: Callable[[], None]) -> bytes:
    """The first byte of each block, up to the end mark or to a byte that starts no block."""

    def skip_palette(flags: bytes) -> None:
        if flags >= b"\x80":
            file.read(6 << flags[0] % 8)

    file.seek(0)
    skip_palette(file.read(13)[10:11])
    blocks = bytearray()
    while not blocks.endswith(_STRAY * _MOST_STRAYS):
        kind = file.read(1)
        blocks += kind
        if kind == _STRAY:
            continue
        if kind == _FRAME:
            skip_palette(file.read(9)[8:])
        elif kind != _EXTENSION:
            break
        file.read(1)
        go_on()
        while size := int.from_bytes(file.read(1)):
            go_on()
            file.read(size)
    return bytes(blocks)


def _has_lost_blocks(gif: bytes, go_on: Callable[[], None]) -> bool:
    """Pillow passes over whatever is no block, without a word."""
    return not _gif_blocks(io.BytesIO(gif), go_on).endswith((_EXTENSION, _FRAME, _END))


class Animation(VideoItem):
    """Pillow tells a frame's time only once it is decoded, so the probe decodes them all."""

    def __init__(self, content: Content, limits: Limits, go_on: Callable[[], None]) -> None:
        self._data = read_source(content, limits)
        self._limits = limits
        self._go_on = go_on
        image = open_image(io.BytesIO(self._data), limits)
        if image.format != "GIF" and not getattr(image, "is_animated", False):
            raise RequestError(STILL)
        self._first = 1 if image.info.get("default_image") else 0  # an APNG may have a poster that is not played
        self._screen = image.size
        self._load(image, 0)
        size = Size(*self._shown(image).size)
        lengths, whole = self._milliseconds(image)
        if image.format == "GIF":
            whole = whole and not _has_lost_blocks(self._data, go_on)
        ends = np.cumsum(lengths) / 1000
        check_duration(ends[-1], limits)
        self.probe = VideoProbe(size, np.append(0, ends[:-1]), float(ends[-1]), warnings=() if whole else (DAMAGED,))

    def frames(self, times: Sequence[float]) -> Iterator[Picture]:
        image = open_image(io.BytesIO(self._data), self._limits)
        for place, repeats in itertools.groupby(self._places(times)):
            # Each frame is drawn over those before it. Taking them one by one lets an abort in.
            for step in range(image.tell(), self._first + place + 1):
                self._go_on()
                self._load(image, step)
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
            self._go_on()
            try:
                if not self._load(image, self._first + len(lengths)):
                    return lengths, True
            except RequestError:
                if not lengths:
                    raise
                return lengths, False
            lengths.append(image.info.get("duration") or _UNSTATED_MILLISECONDS)
            check_count(len(lengths), self._limits)

    def _load(self, image: Picture, place: int) -> bool:
        """Whether there is such a frame."""
        with reading(self._limits, image.width * image.height):
            try:
                image.seek(place)
            except EOFError:
                if place == self._first:
                    raise
                return False
            image.load()
        return True
