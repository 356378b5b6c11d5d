"""Finds the track of pictures in a video file."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import av
from av.container import InputContainer
from av.packet import PacketSideData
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
from mirada.media.video_item import STILL, check_size

FORMATS = (*CONTAINERS, "yuv4mpegpipe", "gif", "apng", "h264", "hevc", "mpegvideo", "m4v")

_PICTURE_BRANDS = (*HEIF_BRANDS, "avif", "avis")  # these open as MP4, with a stream for each still picture or tile


@dataclass
class Track:
    container: InputContainer
    stream: av.VideoStream
    limits: Limits
    go_on: Callable[[], None]
    pixel_aspect: Fraction | None
    """The container's, where it overrides that of the frames."""
    damaged: bool = False
    """Whether FFmpeg has found fault with anything that was read or decoded."""
    stopped: bool = False
    """Whether an error has ended the reading before the end of the file."""
    new_header: PacketSideData | None = None
    """The codec's header, if it has changed on the way, as in joined clips or a recorded broadcast."""

    def is_format(self, *names: str) -> bool:
        return is_format(self.container, *names)

    def packets(self) -> "Iterator[av.Packet[av.VideoStream]]":
        """From the current position to the end, or to where the file can no longer be read."""
        try:
            for packet in self.container.demux(self.stream):
                self.go_on()
                self.damaged |= packet.is_corrupt
                # FFmpeg hands a new header over once, with a packet that may never be decoded.
                if packet.has_sidedata("new_extradata"):
                    self.new_header = packet.get_sidedata("new_extradata")
                elif self.new_header is not None and packet.is_keyframe:
                    packet.set_sidedata(self.new_header)
                if packet.size:
                    yield packet
        except READ_ERRORS as error:
            self.damaged = True
            self.stopped = isinstance(error, av.FFmpegError)
            rule_out_memory()

    def seek(self, stamp: int) -> bool:
        """Goes to about that time, if the format can."""
        try:
            self.container.seek(stamp, stream=self.stream)
        except av.FFmpegError:
            return False
        return True

    def alpha_track(self) -> int | None:
        """An animated AVIF or HEIF keeps its transparency in a second, grey track. This is its index."""
        if not _is_picture_file(self.container):
            return None
        for other in _moving(self.container):
            alike = (other.width, other.height) == (self.stream.width, self.stream.height)
            if other.index != self.stream.index and alike and other.format and len(other.format.components) == 1:
                return other.index
        return None


@contextlib.contextmanager
def open_track(
    content: Content, limits: Limits, go_on: Callable[[], None], index: int | None = None
) -> Iterator[Track]:
    """The one that a player would show, unless `index` names another."""
    unknown = f"not a video in a known format ({', '.join(FORMATS)}, webp), or its header is lost"
    with open_file(content, limits) as file, open_container(file, FORMATS, unknown, limits) as container:
        stream = _main_stream(container, index)
        check_size(Size(stream.width, stream.height), limits)
        keep_only(container, stream)
        stream.codec_context.options = decoder_options(limits)
        aspect = stream.sample_aspect_ratio
        yield Track(
            container, stream, limits, go_on, None if aspect == stream.codec_context.sample_aspect_ratio else aspect
        )


def _is_picture_file(container: InputContainer) -> bool:
    return container.metadata.get("major_brand") in _PICTURE_BRANDS


def _moving(container: InputContainer) -> list[av.VideoStream]:
    streams = moving_pictures(container)
    if _is_picture_file(container):
        streams = [stream for stream in streams if stream.frames != 1]
        if not streams:
            raise RequestError(STILL)
    if not streams:
        raise RequestError("the file has no video" + ", only sound" * bool(container.streams.audio))
    return [stream for stream in streams if stream.codec_context is not None]


def _main_stream(container: InputContainer, index: int | None) -> av.VideoStream:
    streams = [stream for stream in _moving(container) if index in (None, stream.index)]
    if not streams:
        raise RequestError("the video's codec is not supported")
    return max(streams, key=lambda s: (bool(s.disposition & Disposition.default), s.width * s.height))
