"""Holds what decoded against the length that a file's header states, to tell that a recording is cut off.

PyAV gives that length for most formats. A WAV's is read by hand: if the file's size disagrees with its header, FFmpeg
either puts its own estimate in the header's place or stops at the stated end, and reports neither.
"""

import os
from typing import BinaryIO

import av
from av.container import InputContainer

from mirada.core.errors import RequestError
from mirada.media.containers import is_format, moving_pictures

LOSSLESS = ("flac", "wv", "ape", "tta")
_EXACT_HEADERS = (*LOSSLESS, "wav", "mp4", "aiff", "au", "caf")

# So many seconds may be missing from a file that is whole.
_LOSSY_TOLERANCE = 0.5  # Lossy codecs pad, and headers count that or not.
_PCM_TOLERANCE = 0.02  # Some writers count the header among the samples.
_LOSSLESS_TOLERANCE = 0.001

_UNKNOWN_SIZE = 10**9  # A file that is written to a pipe states some huge number of bytes.
_TAGS = (b"ID3", b"id3 ", b"TAG", b"APET", b"LIST")  # Editors append these without mending the header.
_MOST_CHUNKS = 100


def wav_share(file: BinaryIO) -> float:
    """How much of a WAV's stated length is there: over 1 if its recorder stopped mending the header.

    It is 1 for another format, and for a WAV that states no length.
    """
    head = file.read(12)
    if head[:4] not in (b"RIFF", b"RF64") or head[8:] != b"WAVE":
        return 1
    start, stated = _data_chunk(file)
    if not 0 < stated < _UNKNOWN_SIZE:
        return 1
    file_size = file.seek(0, os.SEEK_END)
    end = min(file_size, start + stated + stated % 2)
    file.seek(end)
    following = file.read(4)
    if following == b"RIFF":
        raise RequestError("the audio is several WAV files joined end to end; join their samples instead")
    share = (file_size - start) / stated
    riff_size = int.from_bytes(head[4:8], "little")
    samples_end_there = file_size - end < 8 or end < riff_size or following.startswith(_TAGS)
    return min(share, 1) if samples_end_there else share


def _data_chunk(file: BinaryIO) -> tuple[int, int]:
    """Where the samples start, and their stated size, which is 0 if there is none."""
    at = 12
    rf64_size = None
    for _ in range(_MOST_CHUNKS):
        file.seek(at)
        chunk = file.read(24)
        at += 8
        size = int.from_bytes(chunk[4:8], "little")
        if chunk[:4] == b"data":
            return at, size if rf64_size is None else rf64_size
        if chunk[:4] == b"ds64":
            rf64_size = int.from_bytes(chunk[16:], "little")
        at += size + size % 2
    return 0, 0


def is_cut_off(container: InputContainer, stream: av.AudioStream, seconds: float, share: float) -> bool:
    """Whether `seconds`, the length that decoded, is less than the header states. `share` is from `wav_share`.

    A recording whose header is exact is refused instead. Of a video, what remains is used, as with its frames.
    """
    stated = seconds / share if is_format(container, "wav") else _stated_seconds(container, stream)
    if stated is None:
        return False
    missing = stated - seconds
    is_lossless = is_format(container, *LOSSLESS)
    if is_lossless:
        tolerance = _LOSSLESS_TOLERANCE
    elif is_format(container, "wav", "aiff", "au"):
        tolerance = _PCM_TOLERANCE
    else:
        tolerance = _LOSSY_TOLERANCE
    if missing <= tolerance:
        return False
    is_exact_recording = is_format(container, *_EXACT_HEADERS) and not moving_pictures(container)
    if is_exact_recording and (is_lossless or missing > _LOSSY_TOLERANCE):
        raise RequestError(f"the audio is damaged or cut off: of its {stated:.3f} seconds, {seconds:.3f} decode")
    return True


def _stated_seconds(container: InputContainer, stream: av.AudioStream) -> float | None:
    """None where the header states no length, or FFmpeg may have guessed it."""
    stated = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else 0
    if is_format(container, "aiff", "au", "caf"):
        if is_format(container, "caf") and stream.codec_context.name.startswith("pcm"):
            stated = stream.frames / stream.sample_rate
        stated_bytes = stated * (stream.bit_rate or 0) / 8
        return stated if stated_bytes < _UNKNOWN_SIZE else None
    if is_format(container, "matroska") and len(container.streams) == 1:
        start = float((stream.start_time or 0) * (stream.time_base or 0))
        return (container.duration or 0) / av.time_base - start
    # An MP3 has a start time only if it has the header that also states its length.
    if is_format(container, *_EXACT_HEADERS) or (is_format(container, "mp3") and stream.start_time):
        return stated
    return None
