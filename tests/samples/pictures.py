"""Picture files written by hand from their specifications, in the layouts that Pillow cannot write."""

import io
import struct
import zlib

import numpy as np

from mirada.media.image.item import ImageItem


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def seen(source):
    """The pixels, and all the warnings."""
    item = ImageItem(source)
    warnings = list(item.probe.warnings)
    picture = item.decode(warnings.append)
    assert picture.size == item.probe.size
    return np.asarray(picture).astype(int), warnings


def raw_tiff(values, bits=None, order="<", planes=False, tile=None, deflate=False, predictor=1, tags=None):
    """From [height, width, channels], in strips of 4 rows or in square tiles. A second or fourth channel is alpha."""
    height, width, channels = values.shape
    bits = bits or 8 * values.itemsize
    pieces = []
    for plane in np.split(values, channels if planes else 1, axis=2):
        if tile:
            plane = np.pad(plane, [(0, -height % tile), (0, -width % tile), (0, 0)])
        for top in range(0, height, tile or 4):
            for left in range(0, width, tile or width):
                piece = plane[top : top + (tile or 4), left : left + (tile or width)]
                stored = b"".join(_row(row, bits, order, predictor) for row in piece)
                pieces.append(zlib.compress(stored) if deflate else stored)
    lengths = [len(piece) for piece in pieces]
    offsets = (8 + np.cumsum([0, *lengths[:-1]])).tolist()
    entries = {256: [width], 257: [height], 258: [bits] * channels, 259: [8 if deflate else 1], 277: [channels]}
    entries |= {262: [1 if channels < 3 else 2], 284: [1 + planes], 317: [predictor]}
    entries |= {339: ["uif".index(values.dtype.kind) + 1] * channels} | ({338: [2]} if channels in (2, 4) else {})
    entries |= (
        {322: [tile], 323: [tile], 324: offsets, 325: lengths} if tile else {273: offsets, 278: [4], 279: lengths}
    )
    entries |= tags or {}
    body = b"".join(pieces)
    directory = struct.pack(f"{order}H", len(entries))
    for tag, numbers in sorted(entries.items()):
        is_text = isinstance(numbers, bytes)
        field = numbers if is_text else struct.pack(f"{order}{len(numbers)}I", *numbers)
        place = field.ljust(4, b"\0") if len(field) <= 4 else struct.pack(f"{order}I", 8 + len(body))
        directory += struct.pack(f"{order}HHI", tag, 2 if is_text else 4, len(numbers)) + place
        body += field
    return (
        (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body)) + body + directory + bytes(4)
    )


def _row(row, bits, order, predictor):
    """From [width, channels]."""
    if bits != 8 * row.itemsize:
        digits = "".join(format(int(value) % 2**bits, f"0{bits}b") for value in row.ravel())
        return np.packbits([int(digit) for digit in digits]).tobytes()
    if predictor == 3:
        by_weight = row.astype(row.dtype.newbyteorder(">")).view(np.uint8).reshape(-1, row.itemsize).T
        row = by_weight.reshape(-1, row.shape[1])
    if predictor > 1:
        row = np.concatenate([row[:1], row[1:] - row[:-1]])
    return row.astype(row.dtype.newbyteorder(order)).tobytes()


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def raw_png(row, width, bits, colour_type, clear):
    """Of one row, with the colour that stands for a clear pixel."""
    header = png_chunk(b"IHDR", struct.pack(">IIBB3x", width, 1, bits, colour_type))
    chunks = png_chunk(b"tRNS", clear) + png_chunk(b"IDAT", zlib.compress(b"\0" + row)) + png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + header + chunks


# The red, green and blue of each space in XYZ under D50.
SRGB = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
DISPLAY_P3 = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
ADOBE_RGB = [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)]
PROPHOTO = [(0.7977, 0.2880, 0.0), (0.1352, 0.7119, 0.0), (0.0313, 0.0001, 0.8249)]


def rgb_profile(primaries, gamma):
    tags = {}
    for letter, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[letter + b"XYZ"] = struct.pack(">4s4x3i", b"XYZ ", *(round(65536 * part) for part in primary))
        tags[letter + b"TRC"] = struct.pack(">4s4xIH6x", b"curv", 1, round(256 * gamma))
    start = 132 + 12 * len(tags)
    table = b"".join(struct.pack(">4sII", name, start + 20 * place, 20) for place, name in enumerate(tags))
    header = struct.pack(">I4xI12s12x4s88x", start + 20 * len(tags), 0x02100000, b"mntrRGB XYZ ", b"acsp")
    return header + struct.pack(">I", len(tags)) + table + b"".join(tags.values())
