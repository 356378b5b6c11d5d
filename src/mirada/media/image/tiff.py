"""Reads a TIFF whatever its samples are. Pillow refuses many depths and number formats, and misreads others.

Pillow reads every tag, decompresses every strip, and decodes the ordinary kinds whole. Only the last step for the other
kinds, from bytes to numbers, is done here. FFmpeg cannot take it over: it refuses most depths other than 8 and 16 bits,
and reads signed and half-precision samples as unsigned ones.
"""

import contextlib
import io
import math
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile
from PIL.TiffTags import LONG

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media.image.levels import Warn, levels, scaled

_BIG_ENDIAN_BIG_TIFF = b"MM\0+"
MARKS = (b"II*\0", b"MM\0*", b"II+\0", _BIG_ENDIAN_BIG_TIFF)

_THUMBNAIL_OR_MASK = 0b101
_NO_DATA = 42113  # This is GDAL's tag for the value that stands where nothing was measured.
# These compress bytes without regard to their meaning: none and PackBits; then LZW, Deflate, LZMA and Zstandard.
_UNPREDICTED = (1, 32773)
_BYTE_COMPRESSIONS = (*_UNPREDICTED, 5, 8, 32946, 34925, 50000)
_WHITE_IS_ZERO = 0
_MODES = {_WHITE_IS_ZERO: "L", 1: "L", 2: "RGB", 5: "CMYK"}
_KINDS = {1: "u", 2: "i", 3: "f", 4: "u"}
_DEPTHS = {"u": (*range(1, 25), 32, 64), "i": (*range(2, 25), 32, 64), "f": (16, 32, 64)}
_ALPHAS = {1: "a", 2: "A"}  # As in Pillow's modes, "a" says that the colours are multiplied by the alpha.
_SEPARATE_PLANES = 2
_DIFFERENCES = 2
_BYTE_DIFFERENCES = 3


class TiffFile(TiffImageFile):
    """It is not turned upright. Where `by_pillow` is false, `decoded` stands in for `load`."""

    by_pillow = False

    def __init__(self, file: BinaryIO) -> None:
        _require(file.read(4) != _BIG_ENDIAN_BIG_TIFF, "the big-endian BigTIFF kind")
        file.seek(0)
        super().__init__(file)

    def _setup(self) -> None:
        """Pillow calls this for each page, once it has read the page's tags."""
        tags = self.tag_v2
        self.by_pillow = False
        self.tile = []
        self._mode = "RGB"
        if tags.get(Tag.Compression, 1) not in _BYTE_COMPRESSIONS or _is_ordinary(tags):
            with contextlib.suppress(SyntaxError, KeyError):  # Pillow may not know the layout or the compression.
                super()._setup()
                self.by_pillow = True
        width = tags.get(Tag.ImageWidth)
        height = tags.get(Tag.ImageLength)
        if not (isinstance(width, int) and isinstance(height, int)):
            raise SyntaxError("the TIFF states no size")
        self._size = width, height

    def load_end(self) -> None:
        """Pillow's would turn the picture, and fail on damaged metadata."""

    @property
    def is_page(self) -> bool:
        kind = self.tag_v2.get(Tag.NewSubfileType)
        return not (isinstance(kind, int) and kind & _THUMBNAIL_OR_MASK)

    def decoded(self, data: bytes, limits: Limits, warn: Warn) -> Image.Image:
        """In 8 bits. `data` is the whole file."""
        tags = self.tag_v2
        colours = tags.get(Tag.PhotometricInterpretation, 1)
        _require(colours in _MODES, f"photometric interpretation {colours} with {tags.get(Tag.BitsPerSample)} bits")
        mode = _MODES[colours]
        samples = _SampleLayout(tags)
        values = samples.read(data, limits)
        white = 2**samples.bits - 1 if samples.kind == "u" and samples.bits <= 16 else None
        shown = levels(_measured(values[..., : len(mode)], tags), white, warn, colours == _WHITE_IS_ZERO)
        extras = tags.get(Tag.ExtraSamples) or (2 if mode == "RGB" else 0,)
        if samples.count > len(mode) and extras[0] in _ALPHAS and mode != "CMYK":
            shown = np.dstack([shown, scaled(values[..., len(mode)], 0, samples.opaque)])
            mode += _ALPHAS[extras[0]]
        if samples.count > len(mode):
            warn(f"the TIFF has {samples.count} channels, and those after the first {len(mode)} are not used")
        picture = Image.frombytes(mode, self.size, shown.tobytes())
        picture.info["icc_profile"] = tags.get(Tag.InterColorProfile)
        return picture


def starting_at(file: io.BytesIO, directory: int) -> bytes:
    """Changes the file so that the picture whose directory is at that offset is its first."""
    file.seek(0)
    mark = file.read(4)
    # This is the width of an offset, and also where the first one stands.
    width = 8 if b"+" in mark else 4
    file.seek(width)
    file.write(directory.to_bytes(width, "little" if mark.startswith(b"II") else "big"))
    return file.getvalue()


def _is_ordinary(tags: ImageFileDirectory_v2) -> bool:
    """Whether Pillow reads such samples rightly, if it reads them at all."""
    bits = max(tags.get(Tag.BitsPerSample, (1,)))
    in_planes = tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES
    is_grey = _MODES.get(tags.get(Tag.PhotometricInterpretation, 1)) == "L"
    if in_planes and (bits > 8 or is_grey):
        return False
    return set(tags.get(Tag.SampleFormat, (1,))) == {1} and (bits <= 8 or bits == 16)


def _require(supported: bool, what: str) -> None:
    if not supported:
        raise RequestError(f"a TIFF of {what} is not supported")


def _measured(values: np.ndarray, tags: ImageFileDirectory_v2) -> np.ndarray:
    """Gaps become NaN, since a value such as -9999 would take up the whole range of greys."""
    with contextlib.suppress(KeyError, ValueError, TypeError), np.errstate(over="ignore"):
        if values.dtype.kind != "u":
            return np.where(values == float(tags[_NO_DATA]), np.nan, values)
    return values


class _SampleLayout:
    """How a page's numbers are stored. A piece is a strip or a tile."""

    def __init__(self, tags: ImageFileDirectory_v2) -> None:
        self._tags = tags
        depths = tags.get(Tag.BitsPerSample, (1,))
        formats = tags.get(Tag.SampleFormat, (1,))
        self.bits: int = depths[0]
        self.kind = _KINDS.get(formats[0], "")
        self.count: int = tags.get(Tag.SamplesPerPixel, 1)
        alike = len(set(depths)) == len(set(formats)) == 1
        _require(alike and self.bits in _DEPTHS.get(self.kind, ()), f"{depths[:8]} bits in sample format {formats[0]}")
        self._compression = tags.get(Tag.Compression, 1)
        _require(self._compression in _BYTE_COMPRESSIONS, f"compression {self._compression} with {self.bits} bits")
        self._predictor = 1 if self._compression in _UNPREDICTED else tags.get(Tag.Predictor, 1)
        self._whole_bytes = self.bits in (8, 16, 32, 64)
        known = self._predictor == 1 or (self._whole_bytes and self._predictor in (_DIFFERENCES, _BYTE_DIFFERENCES))
        _require(known, f"predictor {self._predictor} with {self.bits} bits")
        self._planes = self.count if tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES else 1
        self._channels = self.count // self._planes

    @property
    def opaque(self) -> int:
        """The value of an alpha channel where nothing shows through."""
        if self.kind == "f":
            return 1
        bits = self.bits - 1 if self.kind == "i" else self.bits
        return (1 << bits) - 1

    def read(self, data: bytes, limits: Limits) -> np.ndarray:
        """[height, width, channels]"""
        tags = self._tags
        width = tags[Tag.ImageWidth]
        height = tags[Tag.ImageLength]
        tiled = Tag.TileOffsets in tags
        offsets = tags[Tag.TileOffsets if tiled else Tag.StripOffsets]
        lengths = tags.get(Tag.TileByteCounts if tiled else Tag.StripByteCounts) or [len(data)] * len(offsets)
        _require(all(lengths), "sparse strips or tiles")
        piece_width = tags[Tag.TileWidth] if tiled else width
        piece_height = tags[Tag.TileLength] if tiled else min(tags.get(Tag.RowsPerStrip, height), height)
        across = math.ceil(width / piece_width)
        pieces = across * math.ceil(height / piece_height)
        if min(len(offsets), len(lengths)) < pieces * self._planes:
            raise OSError("some of its strips or tiles are missing")
        rows = pieces * piece_height if tiled else height
        # An ordinary pixel has up to four samples of a byte.
        nbytes = rows * piece_width * self.count * math.ceil(self.bits / 8)
        limits.check("pixels", nbytes // 4, f"the TIFF decodes to as much as {nbytes // 4} ordinary pixels")
        size = math.ceil(piece_width * self._channels * self.bits / 8), rows
        planes = []
        for first in range(0, pieces * self._planes, pieces):
            own = slice(first, first + pieces)
            stored = self._decompressed(data, offsets[own], lengths[own], size, piece_height)
            values = self._numbers(stored, piece_width)
            if tiled:
                tiles = values.reshape(-1, across, piece_height, piece_width, self._channels)
                values = tiles.swapaxes(1, 2).reshape(-1, across * piece_width, self._channels)
            planes.append(values[:height, :width])
        return np.concatenate(planes, axis=2)

    def _decompressed(self, data: bytes, offsets: Any, lengths: Any, size: tuple[int, int], rows: int) -> np.ndarray:
        """[rows, bytes]. Pillow is given the pieces, of `rows` each, as the strips of an 8-bit grey TIFF of `size`."""
        start = min(offsets)
        end = min(len(data), max(map(sum, zip(offsets, lengths, strict=True))))
        tags = ImageFileDirectory_v2()
        for tag, value in {
            Tag.ImageWidth: size[0],
            Tag.ImageLength: size[1],
            Tag.BitsPerSample: 8,
            Tag.Compression: self._compression,
            Tag.PhotometricInterpretation: 1,
            Tag.FillOrder: self._tags.get(Tag.FillOrder, 1),
            Tag.StripOffsets: tuple(offset - start for offset in offsets),  # Pillow adds the directory's end.
            Tag.RowsPerStrip: rows,
            Tag.StripByteCounts: tuple(lengths),
        }.items():
            tags.tagtype[tag] = LONG
            tags[tag] = value
        header = MARKS[0] + (8).to_bytes(4, "little")
        grey = TiffImageFile(io.BytesIO(header + tags.tobytes(len(header)) + memoryview(data)[start:end]))
        # The buffer is made here, since Pillow would count each byte against the limit on pixels.
        grey.im = Image.new("L", size).im
        return np.asarray(grey)

    def _numbers(self, stored: np.ndarray, width: int) -> np.ndarray:
        """[rows, width, channels], from [rows, bytes]."""
        shape = len(stored), width, self._channels
        if not self._whole_bytes:
            return self._unpacked(stored, width * self._channels).reshape(shape)
        size = self.bits // 8
        order = "<" if self._tags.prefix == b"II" else ">"
        if self._predictor == _BYTE_DIFFERENCES:
            # A row has the highest bytes of all its numbers, then the next ones, and so on.
            stored = stored.reshape(len(stored), -1, self._channels).cumsum(axis=1, dtype=np.uint8)
            stored = stored.reshape(len(stored), size, -1).swapaxes(1, 2).copy()
            order = ">"
        words = stored.view(f"{order}u{size}").astype(f"u{size}", copy=False).reshape(shape)
        if self._predictor == _DIFFERENCES:
            words = words.cumsum(axis=1, dtype=words.dtype)
        return words.view(f"{self.kind}{size}")

    def _unpacked(self, stored: np.ndarray, count: int) -> np.ndarray:
        """[rows, count]. The numbers follow each other without gaps, highest bit first."""
        if self.bits == 24 and self._tags.prefix == b"II":
            stored = stored.reshape(len(stored), count, 3)[..., ::-1].reshape(len(stored), -1)
        starts = np.arange(count) * self.bits
        words = np.zeros((len(stored), count), np.uint32)
        for byte in range(4):
            words <<= 8
            words |= stored.take(starts // 8 + byte, axis=1, mode="clip")
        words <<= (starts % 8).astype(np.uint32)
        numbers: np.ndarray = words.view(f"{self.kind}4") >> (32 - self.bits)
        return numbers
