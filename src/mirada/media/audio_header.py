"""Holds what decoded against the length that a file's header states, where it states one and FFmpeg does not guess."""

import os
from typing import BinaryIO

import av
from av.container import InputContainer

from mirada.core.errors import RequestError
from mirada.media.containers import is_format, moving_pictures

LOSSLESS = ("flac", "wv", "ape", "tta")
_MARGIN = 0.5  # seconds; lossy codecs pad, and headers count that or not
_UNKNOWN_SIZE = 10**9  # a WAV that is written to a pipe states some huge size


def riff_share(file: BinaryIO) -> float:
    """How much of a WAV file is there, by its stated size. 1 for any other file."""
    head, size = file.read(8), file.seek(0, os.SEEK_END)
    file.seek(0)
    stated = int.from_bytes(head[4:], "little")
    return size / stated if head[:4] == b"RIFF" and size < stated < _UNKNOWN_SIZE else 1


def is_cut_off(container: InputContainer, stream: av.AudioStream, seconds: float, share: float) -> bool:
    """A recording whose header is exact is refused instead. Of a video, what remains is used, as with its frames."""
    stated = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else 0
    alone, lossless = not moving_pictures(container), is_format(container, *LOSSLESS)
    exact = lossless or is_format(container, "wav", "mp4")
    if is_format(container, "wav"):
        stated = seconds / share
    elif is_format(container, "matroska") and len(container.streams) == 1:
        stated = (container.duration or 0) / av.time_base - float((stream.start_time or 0) * (stream.time_base or 0))
    elif not exact and not (is_format(container, "mp3") and stream.start_time):  # which only an MP3's header gives
        return False
    if stated - seconds <= (0.001 if lossless else _MARGIN):
        return False
    if exact and alone:
        raise RequestError(f"the audio is damaged or cut off: of its {stated:.3f} seconds, {seconds:.3f} decode")
    return True
