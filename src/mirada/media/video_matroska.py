"""Reads frame times from the block headers of a Matroska or WebM file.

Its index lists keyframes alone, so every block must be visited. Through FFmpeg that takes several times as long.
"""

import os
from array import array
from collections.abc import Callable
from typing import BinaryIO

from mirada.core.limits import Limits
from mirada.media.video_item import check_count

SEGMENT, CLUSTER, _CLUSTER_TIME = 0x18538067, 0x1F43B675, 0xE7
_SIMPLE_BLOCK, _GROUP, _BLOCK, _REFERENCE = 0xA3, 0xA0, 0xA1, 0xFB
_KEY, _LACED = 0x80, 0x06
_WINDOW, _HEADER = 1 << 16, 32  # bytes read at once, and the most that one element needs of them
_ELEMENTS_A_FRAME = 8  # a file with more than that for each frame allowed is left to FFmpeg


def read_blocks(
    file: BinaryIO, first: int, limits: Limits, go_on: Callable[[], None]
) -> "tuple[array[int], array[int]] | None":
    """The stamps, and those of keyframes, of the track that has a block at `first`. None if anything is amiss."""
    file.seek(first)
    track, length = int.from_bytes(file.read(1)), file.seek(0, os.SEEK_END)
    if track < 0x80:  # its number takes several bytes
        return None
    stamps, keys = array("q"), array("q")
    data, base, at, refill, clock, segments, provisional = b"", 0, 0, 0, 0, 0, False
    for _ in range(_ELEMENTS_A_FRAME * limits.frames):
        if at >= refill:
            go_on()
            check_count(len(stamps), limits)
            base, at = base + at, 0
            if base >= length:
                return (stamps, keys) if base == length else None
            file.seek(base)
            data = file.read(_WINDOW + _HEADER)
            refill, data = min(len(data), _WINDOW), data + bytes(_HEADER)
        kind, size = data[at], data[at + 1]
        if kind >= 0x80 and size >= 0x80:
            at, size = at + 2, size - 0x80
        elif kind >= 0x80 and size >= 0x40:
            at, size = at + 3, (size - 0x40) << 8 | data[at + 2]
        elif header := element_header(data, at):
            kind, at, size = header
        else:
            return None
        if kind in (_SIMPLE_BLOCK, _BLOCK):
            provisional = False
            if data[at] == track:
                flags = data[at + 3]
                if flags & _LACED or size <= 4:
                    return None
                stamp = clock + ((data[at + 1] << 8 | data[at + 2]) ^ 0x8000) - 0x8000
                stamps.append(stamp)
                if flags & _KEY or kind == _BLOCK:
                    keys.append(stamp)
                    provisional = kind == _BLOCK  # a keyframe, unless a reference follows
        elif kind in (SEGMENT, CLUSTER, _GROUP):
            segments += kind == SEGMENT
            if segments > 1 or base + at + size > length:
                return None
            continue  # into it
        elif kind == _CLUSTER_TIME:
            clock = int.from_bytes(data[at : at + size])
            if clock >> 62:
                return None
        elif kind == _REFERENCE and provisional:
            keys.pop()
            provisional = False
        at += size
    return None


def element_header(data: bytes, at: int) -> tuple[int, int, int] | None:
    """An element's kind, where its content starts, and its size: 0 where a live recording leaves that open."""
    middle = at + 9 - data[at].bit_length()  # leading zeros give the length of each field
    end = middle + 9 - data[middle].bit_length()
    if middle - at > 4 or end - middle > 8:
        return None
    unknown = (1 << 7 * (end - middle)) - 1
    size = int.from_bytes(data[middle:end]) & unknown
    return int.from_bytes(data[at:middle]), end, 0 if size == unknown else size
