"""Opens a file with FFmpeg, which may read that file and nothing else."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import BinaryIO

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media.endings import ends_early
from mirada.media.fetch.sources import Content, open_file
from mirada.media.memory import rule_out_memory

# FFmpeg knows more, but some of those are playlists that name other files and URLs.
CONTAINERS = ("mp4", "mov", "matroska", "webm", "avi", "mpegts", "mpeg", "flv", "asf", "ogg", "mxf", "dv", "ivf")
# PyAV raises IndexError at the end of a file in which a new stream appeared.
READ_ERRORS = (av.FFmpegError, IndexError)
FEW_STREAMS = 7
"""The most that FFmpeg may decode the start of, while it opens a file."""
JUMP_SECONDS = 10
"""In a broadcast stream, a longer step is a new clock and not a pause."""


def open_container(
    file: BinaryIO, formats: Sequence[str], refusal: str, limits: Limits, options: Mapping[str, str] | None = None
) -> InputContainer:
    """`refusal` is the message for a file that is in none of `formats`.

    On opening, FFmpeg decodes the start of every stream and holds them all. That is allowed for a few small streams.
    Any other file is opened again without decoders.
    """
    allowed = {**(options or {}), "format_whitelist": ",".join(formats), "protocol_whitelist": "none"}

    def opened(**more: str) -> InputContainer:
        file.seek(0)
        settings = allowed | more
        return av.open(
            _NamelessFile(file),
            "r",
            options=decoder_options(limits),
            container_options=settings,
            metadata_errors="replace",
        )

    with contextlib.suppress(av.FFmpegError):
        container = opened(max_streams=str(FEW_STREAMS + 1))
        sizes_are_known = all(stream.codec_context is None or stream.width for stream in container.streams.video)
        if sizes_are_known and len(container.streams) <= FEW_STREAMS:
            return container
        container.close()
    try:
        return opened(codec_whitelist="none")
    except av.FFmpegError:
        rule_out_memory()
        raise RequestError(refusal) from None


def decoder_options(limits: Limits) -> dict[str, str]:
    """A backstop, which allows for a decoder's padding. Frames are held to the limit itself once they are decoded."""
    return {"max_pixels": str(min(2 * limits.pixels + 2**16, 2**31 - 1))}


def lacks_its_end(container: InputContainer, content: Content, limits: Limits) -> bool:
    with open_file(content, limits) as file:
        return ends_early(file, container.format.name)


def is_format(container: InputContainer, *names: str) -> bool:
    return not set(names).isdisjoint(container.format.name.split(","))


def moving_pictures(container: InputContainer) -> list[av.VideoStream]:
    """A recording's cover is a video stream too."""
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


def keep_only(container: InputContainer, stream: Stream) -> None:
    for other in container.streams:
        if other.index != stream.index:
            other.discard = Discard.all


class _NamelessFile:
    """Without a name, the content alone decides the format. A seek fails quietly, since PyAV prints what it catches."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.read = file.read
        self.tell = file.tell

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1
