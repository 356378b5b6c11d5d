"""Reads frame times from the block headers of a Matroska or WebM file.

This is parsed by hand for speed alone. The file's index lists only keyframes, so every block must be visited, and PyAV
takes five times as long for that, since it copies each packet and makes an object of it. Whatever is unusual about a
file is left to PyAV.
"""

import os
from array import array
from typing import BinaryIO, NamedTuple

from mirada.core.config.limits import Limits
from mirada.media.cancelling import CheckCancelled
from mirada.media.video.item import check_count

# The ids of elements.
EBML_HEADER = 0x1A45DFA3
SEGMENT = 0x18538067
CLUSTER = 0x1F43B675
CLUSTER_TIME = 0xE7
SIMPLE_BLOCK = 0xA3
BLOCK_GROUP = 0xA0
CRC_32 = 0xBF
VOID = 0xEC
_BLOCK = 0xA1
_REFERENCE_BLOCK = 0xFB

# The flags of a block.
_KEYFRAME = 0x80
_LACED = 0x06

WINDOW_BYTES = 1 << 16
"""So much of the file is read at once."""
_HEADER_BYTES = 32  # No element needs more than this of the window.
_ELEMENTS_PER_FRAME = 8  # A file with more than that for each frame that the limits allow is left to PyAV.


class MatroskaBlocks(NamedTuple):
    """In the order of the file."""

    pts: "array[int]"
    keyframes: "array[int]"


def read_blocks(
    file: BinaryIO, first_block: int, limits: Limits, check_cancelled: CheckCancelled
) -> MatroskaBlocks | None:
    """Those of the track that has a block at the offset `first_block`. None if anything is amiss."""
    file.seek(first_block)
    track = int.from_bytes(file.read(1))
    if track < 0x80:  # The track's number takes several bytes.
        return None
    file_size = file.seek(0, os.SEEK_END)
    shown = array("q")
    keyframes = array("q")
    window = b""
    window_start = 0
    window_size = 0
    at = 0
    cluster_time = 0
    has_segment = False
    keyframe_is_assumed = False
    for _ in range(_ELEMENTS_PER_FRAME * limits.frames):
        if at >= window_size:
            check_cancelled()
            check_count(len(shown), limits)
            window_start += at
            at = 0
            if window_start >= file_size:
                return MatroskaBlocks(shown, keyframes) if window_start == file_size else None
            file.seek(window_start)
            window = file.read(WINDOW_BYTES + _HEADER_BYTES)
            window_size = min(len(window), WINDOW_BYTES)
            window += bytes(_HEADER_BYTES)

        # Nearly every element has an id of one byte and a size of one or two. Those are read here, without a call.
        kind = window[at]
        size = window[at + 1]
        if kind >= 0x80 and size >= 0x80:
            size -= 0x80
            at += 2
        elif kind >= 0x80 and size >= 0x40:
            size = (size - 0x40) << 8 | window[at + 2]
            at += 3
        else:
            header = element_header(window, at)
            if header is None:
                return None
            kind, at, size = header

        if kind in (SIMPLE_BLOCK, _BLOCK):
            keyframe_is_assumed = False
            if window[at] == track:
                flags = window[at + 3]
                if flags & _LACED or size <= 4:
                    return None
                offset = window[at + 1] << 8 | window[at + 2]
                if offset >= 0x8000:  # It is signed.
                    offset -= 0x10000
                shown.append(cluster_time + offset)
                # A block in a group has no such flag. It is a keyframe unless a reference follows.
                keyframe_is_assumed = kind == _BLOCK
                if flags & _KEYFRAME or keyframe_is_assumed:
                    keyframes.append(cluster_time + offset)
        elif kind in (SEGMENT, CLUSTER, BLOCK_GROUP):
            if window_start + at + size > file_size or (kind == SEGMENT and has_segment):
                return None
            if kind == SEGMENT:
                has_segment = True
            continue  # These hold other elements, so they are entered and not skipped.
        elif kind == CLUSTER_TIME:
            cluster_time = int.from_bytes(window[at : at + size])
            if cluster_time >= 1 << 62:
                return None
        elif kind == _REFERENCE_BLOCK and keyframe_is_assumed:
            keyframes.pop()
            keyframe_is_assumed = False
        at += size
    return None


def element_header(data: bytes, at: int) -> tuple[int, int, int] | None:
    """An element's id, where its content starts, and its size, which is 0 where a live recording leaves it open."""
    # The leading zeros of each of the two fields give its length.
    size_start = at + 9 - data[at].bit_length()
    content_start = size_start + 9 - data[size_start].bit_length()
    if size_start - at > 4 or content_start - size_start > 8:
        return None
    all_ones = (1 << 7 * (content_start - size_start)) - 1
    size = int.from_bytes(data[size_start:content_start]) & all_ones
    return int.from_bytes(data[at:size_start]), content_start, 0 if size == all_ones else size
