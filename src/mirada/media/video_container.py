"""Finds the track of pictures in a video file."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import Size
from mirada.media.containers import (
    CONTAINERS,
    READ_ERRORS,
    decoder_options,
    is_format,
    keep_only,
    moving_pictures,
    open_container,
)
from mirada.media.image_file import HEIF_BRANDS
from mirada.media.memory import rule_out_memory
from mirada.media.sources import Content, open_file
from mirada.media.video_item import check_size

FORMATS = (*CONTAINERS, "yuv4mpegpipe", "gif", "apng", "h264", "hevc", "mpegvideo", "m4v")

_STILL_BRANDS = (*HEIF_BRANDS, "avif")  # these open as MP4, with a stream for each tile


class Track(NamedTuple):
    container: InputContainer
    stream: av.VideoStream
    limits: Limits
    go_on: Callable[[], None]

    def is_format(self, *names: str) -> bool:
        return is_format(self.container, *names)

    def packets(self) -> "Iterator[av.Packet[av.VideoStream]]":
        """From the current position to the end, or to where the file can no longer be read."""
        try:
            for packet in self.container.demux(self.stream):
                self.go_on()
                if packet.size:
                    yield packet
        except READ_ERRORS:
            rule_out_memory()

    def seek(self, stamp: int) -> bool:
        """Goes to about that time, if the format can."""
        try:
            self.container.seek(stamp, stream=self.stream)
        except av.FFmpegError:
            return False
        return True


@contextlib.contextmanager
def open_track(content: Content, limits: Limits, go_on: Callable[[], None]) -> Iterator[Track]:
    unknown = f"not a video in a known format ({', '.join(FORMATS)}), or its header is lost"
    with open_file(content, limits) as file, open_container(file, FORMATS, unknown, limits) as container:
        stream = _main_stream(container)
        check_size(Size(stream.width, stream.height), limits)
        keep_only(container, stream)
        stream.codec_context.options = decoder_options(limits)
        yield Track(container, stream, limits, go_on)


def _main_stream(container: InputContainer) -> av.VideoStream:
    if container.metadata.get("major_brand") in _STILL_BRANDS:
        raise RequestError("the file is an image, not a video")
    streams = moving_pictures(container)
    if not streams:
        raise RequestError("the file has no video" + ", only sound" * bool(container.streams.audio))
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise RequestError("the video's codec is not supported")
    return max(streams, key=lambda s: (bool(s.disposition & Disposition.default), s.width * s.height))
