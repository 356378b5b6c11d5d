"""Opens a file with FFmpeg, which may read that file and nothing else."""

from collections.abc import Mapping, Sequence
from typing import BinaryIO

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from mirada.core.errors import RequestError

# FFmpeg knows more, but some of those are playlists that name other files and URLs.
CONTAINERS = ("mp4", "mov", "matroska", "webm", "avi", "mpegts", "mpeg", "flv", "asf", "ogg", "mxf", "dv", "ivf")
# PyAV raises IndexError at the end of a file in which a new stream appeared.
READ_ERRORS = (av.FFmpegError, IndexError)
JUMP_SECONDS = 10  # in a broadcast stream, a longer step is a new clock and not a pause


def open_container(
    file: BinaryIO, formats: Sequence[str], refusal: str, options: Mapping[str, str] | None = None
) -> InputContainer:
    allowed = {**(options or {}), "format_whitelist": ",".join(formats), "protocol_whitelist": "none"}
    try:
        return av.open(_Reader(file), "r", container_options=allowed, metadata_errors="replace")
    except av.FFmpegError:
        raise RequestError(refusal) from None


def is_format(container: InputContainer, *names: str) -> bool:
    return not set(names).isdisjoint(container.format.name.split(","))


def moving_pictures(container: InputContainer) -> list[av.VideoStream]:
    """A recording's cover is a video stream too."""
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


def keep_only(container: InputContainer, stream: Stream) -> None:
    for other in container.streams:
        if other.index != stream.index:
            other.discard = Discard.all


class _Reader:
    """Has no name, so the content alone decides the format; and fails quietly, as PyAV prints what it catches."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.read, self.tell = file.read, file.tell

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1
