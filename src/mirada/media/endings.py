"""Tells from a container's own structure that its end is missing. FFmpeg reads such a file without a word."""

import itertools
import os
import re
from collections.abc import Callable
from typing import BinaryIO

from mirada.media.video_matroska import CLUSTER, SEGMENT, element_header

_TAIL = 1 << 17  # bytes: two of the largest Ogg pages or MPEG packets
_LONG_TAIL = 8 << 20  # for a cluster, or a frame that is not compressed
_MOST_PIECES = 20_000  # a file of more is given the benefit of the doubt
_PIPED = 2**32 - 1  # the size that a RIFF file states when its writer could not go back
_BOXES = b"ftyp styp moov moof mdat free skip wide uuid sidx meta emsg prft".split()
_ASF_OBJECTS = tuple(map(bytes.fromhex, ("3026b2758e66cf11", "3626b2758e66cf11")))  # the header, and the data
_ELEMENTS = (0x1A45DFA3, CLUSTER, 0xE7, 0xA3, 0xA0, 0xBF, 0xEC)  # the header, and what a cluster holds
_FLV_TAG = re.compile(rb"[\x08\x09\x12](?=(...)....\0\0\0)", re.DOTALL)  # its kind, size, time and stream

Length = Callable[[bytes], int]
"""Of the piece that starts with these bytes, header included; 0 if they start none, or it states no length."""


def ends_early(file: BinaryIO, format: str) -> bool:
    """`format` is FFmpeg's name. False where nothing tells, as in a bare stream or after a cut between two pieces."""
    judge = _JUDGES.get(format.partition(",")[0])
    return judge is not None and judge(file)


def _read(file: BinaryIO, at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)


def _header(file: BinaryIO, at: int) -> bytes:
    return _read(file, at, 32).ljust(32, b"\0")


def _size(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def _tail(file: BinaryIO, count: int = _TAIL) -> bytes:
    return _read(file, max(0, _size(file) - count), count)


def _little(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _overruns(file: BinaryIO, at: int, length_of: Length, most: int = _MOST_PIECES) -> bool:
    """Whether the pieces that follow each other from `at` need more than the file has."""
    size = _size(file)
    for _ in range(min(most, _MOST_PIECES)):
        if at >= size or not (length := length_of(_header(file, at))):
            break
        at += length
    return at > size


def _from_last(file: BinaryIO, mark: bytes, length_of: Length, within: int = _TAIL) -> bool:
    tail = _tail(file, within)
    return mark in tail and _overruns(file, _size(file) - len(tail) + tail.rindex(mark), length_of)


def _box(head: bytes) -> int:
    known = head[4:8] in _BOXES
    size = int.from_bytes(head[8:16] if head[:4] == b"\0\0\0\1" else head[:4])
    return size if known else 0


def _riff(head: bytes) -> int:
    return 8 + size if head[:4] == b"RIFF" and (size := _little(head[4:8])) < _PIPED else 0


def _wave64(head: bytes) -> int:
    return size if head[:4] == b"riff" and (size := _little(head[16:24])) < 2**62 else 0


def _asf_object(head: bytes) -> int:
    return _little(head[16:24]) if head.startswith(_ASF_OBJECTS) else 0


def _mxf_triplet(head: bytes) -> int:
    digits = head[16] - 0x80 if head[16] >= 0x80 else 0
    size = int.from_bytes(head[17 : 17 + digits]) if digits else head[16]
    return 17 + digits + size if head[:4] == b"\x06\x0e\x2b\x34" else 0


def _mpeg_packet(head: bytes) -> int:
    if head[:3] != b"\0\0\1" or head[3] < 0xBA:
        return 0
    if head[3] == 0xBA:  # a pack's header, in MPEG-2 or in MPEG-1
        return 14 + head[13] % 8 if head[4] >> 6 else 12
    return 6 + int.from_bytes(head[4:6])


def _element(head: bytes) -> int:
    kind, start, size = element_header(head, 0) or (0, 0, 0)
    return start + size if kind in _ELEMENTS else 0  # one of unknown size is entered


def _matroska(file: BinaryIO) -> bool:
    at = min(_element(_header(file, 0)), _size(file))
    kind, start, size = element_header(_header(file, at), 0) or (0, 0, 0)
    if kind == SEGMENT and size:
        return at + start + size > _size(file)
    return _from_last(file, CLUSTER.to_bytes(4), _element, _LONG_TAIL)  # a live recording


def _ogg(file: BinaryIO) -> bool:
    """The last page is whole, and is marked as the last."""
    page = _tail(file).rpartition(b"OggS\0")[2]
    return len(page) < 22 or not page[0] & 4 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])


def _transport_stream(file: BinaryIO) -> bool:
    """Its packets have one size and start with one byte. Some files put 4 bytes before each, or 16 after."""
    tail = _tail(file, 2048)[::-1]
    for step, whole in ((188, 188), (192, 188), (204, 204)):
        lengths = [length for length in range(1, step + 1) if set(tail[length - 1 :: step]) == {0x47}]
        if lengths:
            return max(lengths) < whole
    return False


def _flv_tag_ends(file: BinaryIO, at: int) -> bool:
    """Each tag is followed by its length, to which some writers do not add its header."""
    end = max(0, at - 4)
    length = int.from_bytes(_read(file, end, 4))
    starts = [start for start in (end - length, end - length - 11) if start >= 0]
    return any(start + 11 + int.from_bytes(_read(file, start + 1, 3)) == end for start in starts)


def _flv(file: BinaryIO) -> bool:
    """A tag starts where another ends, and needs more than the file has. Anything else there is junk."""
    if _flv_tag_ends(file, _size(file)):
        return False
    tail = _tail(file, _LONG_TAIL)
    base = _size(file) - len(tail)
    tags = itertools.islice(_FLV_TAG.finditer(tail), _MOST_PIECES)
    unfinished = (tag for tag in tags if tag.start() + 11 + int.from_bytes(tag[1]) > len(tail))
    return any(_flv_tag_ends(file, base + tag.start()) for tag in unfinished)


def _ivf(file: BinaryIO) -> bool:
    """What follows the number of frames that the header states is junk."""
    stated = _little(_read(file, 24, 4))
    return _overruns(file, 32, lambda head: 12 + _little(head[:4]), stated or _MOST_PIECES)


def _y4m(file: BinaryIO) -> bool:
    """All frames have one size, so the last is cut if it is shorter than the first."""
    first = _read(file, 0, 1024).find(b"\nFRAME\n") + 1
    tail = _tail(file, _LONG_TAIL)
    last = len(tail) - tail.rfind(b"FRAME\n")
    has_several = first > 0 and last <= len(tail) and first + last < _size(file)
    return has_several and b"FRAME\n" not in _read(file, first + 6, last)


_JUDGES: dict[str, Callable[[BinaryIO], bool]] = {
    "mov": lambda file: _overruns(file, 0, _box),
    "avi": lambda file: _overruns(file, 0, _riff),
    "w64": lambda file: _overruns(file, 0, _wave64),
    "asf": lambda file: _overruns(file, 0, _asf_object),
    "mxf": lambda file: _overruns(file, 0, _mxf_triplet),
    "mpeg": lambda file: _from_last(file, b"\0\0\1\xba", _mpeg_packet),
    "apng": lambda file: b"IEND" not in _tail(file),
    "ivf": _ivf,
    "matroska": _matroska,
    "ogg": _ogg,
    "mpegts": _transport_stream,
    "flv": _flv,
    "yuv4mpegpipe": _y4m,
}
