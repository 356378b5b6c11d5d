"""Holds what decoded against the length that a file's header states, where it states one and FFmpeg does not guess."""

import os
from typing import BinaryIO

import av
from av.container import InputContainer

from mirada.core.errors import RequestError
from mirada.media.containers import is_format, moving_pictures

LOSSLESS = ("flac", "wv", "ape", "tta")
_MARGIN = 0.5  # seconds; lossy codecs pad, and headers count that or not
_CLOSE = 0.02  # some writers count the header among the samples
_UNKNOWN_SIZE = 10**9  # a file that is written to a pipe states some huge size
_TAGS = (b"ID3", b"id3 ", b"TAG", b"APET", b"LIST")  # editors append these without mending the header
_MOST_CHUNKS = 100


def wav_share(file: BinaryIO) -> float:
    """How much of a WAV's stated length is there: over 1 if its recorder stopped mending the header. Else 1."""
    head, size = file.read(12), file.seek(0, os.SEEK_END)
    start, stated = _data_chunk(file) if head[:4] in (b"RIFF", b"RF64") and head[8:] == b"WAVE" else (0, 0)
    file.seek(end := min(size, start + stated + stated % 2))
    after = file.read(4)
    file.seek(0)
    if not 0 < stated < _UNKNOWN_SIZE:
        return 1
    if after == b"RIFF":
        raise RequestError("the audio is several WAV files joined end to end; join their samples instead")
    share = (size - start) / stated
    ends_there = size - end < 8 or end < int.from_bytes(head[4:8], "little") or after.startswith(_TAGS)
    return min(share, 1) if ends_there else share


def _data_chunk(file: BinaryIO) -> tuple[int, int]:
    """Where the samples start, and their stated size, which is 0 if there is none."""
    start, large = 12, None
    for _ in range(_MOST_CHUNKS):
        file.seek(start)
        chunk, start = file.read(24), start + 8
        size = int.from_bytes(chunk[4:8], "little")
        if chunk[:4] == b"data":
            return start, size if large is None else large
        if chunk[:4] == b"ds64":
            large = int.from_bytes(chunk[16:], "little")
        start += size + size % 2
    return 0, 0


def is_cut_off(container: InputContainer, stream: av.AudioStream, seconds: float, share: float) -> bool:
    """A recording whose header is exact is refused instead. Of a video, what remains is used, as with its frames."""
    stated = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else 0
    alone, lossless = not moving_pictures(container), is_format(container, *LOSSLESS)
    exact = lossless or is_format(container, "wav", "mp4", "aiff", "au", "caf")
    if is_format(container, "wav"):
        stated = seconds / share
    elif is_format(container, "aiff", "au", "caf"):
        if is_format(container, "caf") and stream.codec_context.name.startswith("pcm"):
            stated = stream.frames / stream.sample_rate
        if stated * (stream.bit_rate or 0) >= 8 * _UNKNOWN_SIZE:
            return False
    elif is_format(container, "matroska") and len(container.streams) == 1:
        stated = (container.duration or 0) / av.time_base - float((stream.start_time or 0) * (stream.time_base or 0))
    elif not exact and not (is_format(container, "mp3") and stream.start_time):  # which only an MP3's header gives
        return False
    if stated - seconds <= (0.001 if lossless else _CLOSE if is_format(container, "wav", "aiff", "au") else _MARGIN):
        return False
    if exact and alone and (lossless or stated - seconds > _MARGIN):
        raise RequestError(f"the audio is damaged or cut off: of its {stated:.3f} seconds, {seconds:.3f} decode")
    return True
