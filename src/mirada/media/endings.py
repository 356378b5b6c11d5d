"""Tells from a container's own structure that the end of its file is missing.

This is parsed by hand because no library tells. FFmpeg reads a cut file up to the cut and reports an ordinary end, or
flags the last packet only if the cut happens to lie inside one of the stream that is being read. Without this, a user
would get an answer about half a video and no warning.

Most containers are a run of pieces (boxes, chunks, elements or packets), each of which states its own length. Such a
file is cut off if its last piece needs more bytes than are left.
"""

import itertools
import os
import re
from collections.abc import Callable
from typing import BinaryIO

from mirada.media.video import matroska

_TAIL_BYTES = 1 << 17  # This holds two of the largest Ogg pages or MPEG packets.
_LONG_TAIL_BYTES = 8 << 20  # This holds a cluster, or a frame that is not compressed.
_MOST_PIECES = 20_000  # A file of more is given the benefit of the doubt.

PieceLength = Callable[[bytes], int]
"""From a piece's first bytes to its length with its header; 0 if they start no piece, or it states no length."""


def ends_early(file: BinaryIO, format: str) -> bool:
    """`format` is FFmpeg's name. False where nothing tells, as in a bare stream or after a cut between two pieces."""
    is_cut_off = CHECKS.get(format.partition(",")[0])
    return is_cut_off is not None and is_cut_off(file)


# ---- Walking over pieces


def _read(file: BinaryIO, at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)


def _header(file: BinaryIO, at: int) -> bytes:
    """Enough for any piece's header. It is padded, so that no reader has to check its length."""
    return _read(file, at, 32).ljust(32, b"\0")


def _size(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def _tail(file: BinaryIO, count: int = _TAIL_BYTES) -> bytes:
    return _read(file, max(0, _size(file) - count), count)


def _little_endian(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _overruns(file: BinaryIO, at: int, length_of: PieceLength, most_pieces: int = _MOST_PIECES) -> bool:
    """Whether the pieces that follow each other from `at` need more than the file has."""
    size = _size(file)
    for _ in range(min(most_pieces, _MOST_PIECES)):
        length = length_of(_header(file, at)) if at < size else 0
        if not length:
            break
        at += length
    return at > size


def _overruns_from_last(file: BinaryIO, mark: bytes, length_of: PieceLength, within: int = _TAIL_BYTES) -> bool:
    """The same, starting at the last `mark` that stands `within` so many bytes of the end."""
    tail = _tail(file, within)
    if mark not in tail:
        return False
    return _overruns(file, _size(file) - len(tail) + tail.rindex(mark), length_of)


# ---- The length of a piece in each format

_MP4_BOXES = b"ftyp styp moov moof mdat free skip wide uuid sidx meta emsg prft".split()
_RIFF_UNKNOWN_SIZE = 2**32 - 1  # A writer that cannot go back, as to a pipe, states this.
_ASF_HEADER_OBJECT = bytes.fromhex("3026b2758e66cf11")
_ASF_DATA_OBJECT = bytes.fromhex("3626b2758e66cf11")
_MXF_KEY = b"\x06\x0e\x2b\x34"
_MPEG_PACK = b"\0\0\1\xba"
# These are the file's header, a cluster, and what a cluster holds.
_MATROSKA_ELEMENTS = (
    matroska.EBML_HEADER,
    matroska.CLUSTER,
    matroska.CLUSTER_TIME,
    matroska.SIMPLE_BLOCK,
    matroska.BLOCK_GROUP,
    matroska.CRC_32,
    matroska.VOID,
)


def _mp4_box(head: bytes) -> int:
    if head[4:8] not in _MP4_BOXES:
        return 0
    size = int.from_bytes(head[:4])
    return int.from_bytes(head[8:16]) if size == 1 else size  # A size of 1 says that one of 64 bits follows.


def _riff_chunk(head: bytes) -> int:
    size = _little_endian(head[4:8])
    return 8 + size if head[:4] == b"RIFF" and size < _RIFF_UNKNOWN_SIZE else 0


def _wave64_chunk(head: bytes) -> int:
    size = _little_endian(head[16:24])
    return size if head[:4] == b"riff" and size < 2**62 else 0


def _asf_object(head: bytes) -> int:
    return _little_endian(head[16:24]) if head.startswith((_ASF_HEADER_OBJECT, _ASF_DATA_OBJECT)) else 0


def _mxf_triplet(head: bytes) -> int:
    """A key of 16 bytes is followed by a length. A first byte from 0x80 on only says how many bytes that takes."""
    if not head.startswith(_MXF_KEY):
        return 0
    if head[16] <= 0x80:
        return 17 + head[16]
    digits = head[16] - 0x80
    return 17 + digits + int.from_bytes(head[17 : 17 + digits])


def _mpeg_packet(head: bytes) -> int:
    if head.startswith(_MPEG_PACK):
        is_mpeg_2 = head[4] >> 6 != 0
        stuffing = head[13] & 0x07
        return 14 + stuffing if is_mpeg_2 else 12
    if head[:3] == _MPEG_PACK[:3] and head[3] > _MPEG_PACK[3]:
        return 6 + int.from_bytes(head[4:6])
    return 0


def _matroska_element(head: bytes) -> int:
    """One of unknown size counts as its header alone, and so is entered."""
    kind, content_start, size = matroska.element_header(head, 0) or (0, 0, 0)
    return content_start + size if kind in _MATROSKA_ELEMENTS else 0


def _ivf_frame(head: bytes) -> int:
    return 12 + _little_endian(head[:4])


# ---- The formats that take more than a walk from the start

_OGG_LAST_PAGE = 0x04
_TS_SYNC_BYTE = 0x47
# From one packet's sync byte to the next, and to the end of its own packet. Some files put 4 bytes before each packet,
# and some 16 after it.
_TS_PACKET_SIZES = ((188, 188), (192, 188), (204, 204))
_FLV_TAG = re.compile(rb"[\x08\x09\x12](?=(...)....\0\0\0)", re.DOTALL)  # These are its kind, size, time and stream.
_FLV_TAG_HEADER = 11
_Y4M_FRAME = b"FRAME\n"


def _matroska(file: BinaryIO) -> bool:
    at = min(_matroska_element(_header(file, 0)), _size(file))
    kind, content_start, size = matroska.element_header(_header(file, at), 0) or (0, 0, 0)
    if kind == matroska.SEGMENT and size:
        return at + content_start + size > _size(file)
    # A live recording states no size, so its last cluster has to tell.
    return _overruns_from_last(file, matroska.CLUSTER.to_bytes(4), _matroska_element, _LONG_TAIL_BYTES)


def _ogg(file: BinaryIO) -> bool:
    """In a whole file, the last page is whole and is marked as the last."""
    # After the mark come 21 bytes of header, the number of segments, the size of each, and the segments.
    page = _tail(file).rpartition(b"OggS\0")[2]
    if len(page) < 22 or not page[0] & _OGG_LAST_PAGE:
        return True
    segments = page[21]
    return len(page) < 22 + segments + sum(page[22 : 22 + segments])


def _transport_stream(file: BinaryIO) -> bool:
    """Its packets have one size and start with one byte, which shows how much of the last one is there."""
    backwards = _tail(file, 2048)[::-1]
    for step, whole in _TS_PACKET_SIZES:
        for length in range(step, 0, -1):
            if set(backwards[length - 1 :: step]) == {_TS_SYNC_BYTE}:
                return length < whole
    return False


def _flv_tag_ends_at(file: BinaryIO, at: int) -> bool:
    """Each tag is followed by its length, to which some writers do not add its header."""
    end = max(0, at - 4)
    length = int.from_bytes(_read(file, end, 4))
    for start in (end - length, end - length - _FLV_TAG_HEADER):
        if start >= 0 and start + _FLV_TAG_HEADER + int.from_bytes(_read(file, start + 1, 3)) == end:
            return True
    return False


def _flv(file: BinaryIO) -> bool:
    """A tag starts where another ends, and needs more than the file has. Anything else there is junk."""
    if _flv_tag_ends_at(file, _size(file)):
        return False
    tail = _tail(file, _LONG_TAIL_BYTES)
    tail_start = _size(file) - len(tail)
    for tag in itertools.islice(_FLV_TAG.finditer(tail), _MOST_PIECES):
        is_unfinished = tag.start() + _FLV_TAG_HEADER + int.from_bytes(tag[1]) > len(tail)
        if is_unfinished and _flv_tag_ends_at(file, tail_start + tag.start()):
            return True
    return False


def _ivf(file: BinaryIO) -> bool:
    """What follows the number of frames that the header states is junk."""
    stated_frames = _little_endian(_read(file, 24, 4))
    return _overruns(file, 32, _ivf_frame, stated_frames or _MOST_PIECES)


def _y4m(file: BinaryIO) -> bool:
    """All frames have one size, so the last is cut if it is shorter than the first."""
    first_start = _read(file, 0, 1024).find(b"\n" + _Y4M_FRAME) + 1
    tail = _tail(file, _LONG_TAIL_BYTES)
    if not first_start or _Y4M_FRAME not in tail:
        return False
    last_length = len(tail) - tail.rindex(_Y4M_FRAME)
    has_several = first_start + last_length < _size(file)
    return has_several and _Y4M_FRAME not in _read(file, first_start + len(_Y4M_FRAME), last_length)


CHECKS: dict[str, Callable[[BinaryIO], bool]] = {
    "mov": lambda file: _overruns(file, 0, _mp4_box),
    "avi": lambda file: _overruns(file, 0, _riff_chunk),
    "w64": lambda file: _overruns(file, 0, _wave64_chunk),
    "asf": lambda file: _overruns(file, 0, _asf_object),
    "mxf": lambda file: _overruns(file, 0, _mxf_triplet),
    "mpeg": lambda file: _overruns_from_last(file, _MPEG_PACK, _mpeg_packet),
    "apng": lambda file: b"IEND" not in _tail(file),
    "ivf": _ivf,
    "matroska": _matroska,
    "ogg": _ogg,
    "mpegts": _transport_stream,
    "flv": _flv,
    "yuv4mpegpipe": _y4m,
}
