"""Finds the track of pictures in a video file."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import av
from av.container import InputContainer
from av.packet import PacketSideData
from av.stream import Disposition

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.media import Size
from mirada.media.cancelling import CheckCancelled
from mirada.media.containers import (
    CONTAINERS,
    READ_ERRORS,
    decoder_options,
    is_format,
    keep_only,
    moving_pictures,
    open_container,
)
from mirada.media.fetch.sources import Content, open_file
from mirada.media.image.file import HEIF_BRANDS
from mirada.media.memory import rule_out_memory
from mirada.media.video.item import STILL, check_size

FORMATS = (*CONTAINERS, "yuv4mpegpipe", "gif", "apng", "h264", "hevc", "mpegvideo", "m4v")

# These open as MP4, with a stream for each still picture or tile.
_PICTURE_BRANDS = (*HEIF_BRANDS, "avif", "avis")


@dataclass
class VideoTrack:
    """An open file, and what reading its track of pictures has found so far."""

    container: InputContainer
    stream: av.VideoStream
    limits: Limits
    check_cancelled: CheckCancelled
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
                self.check_cancelled()
                if packet.is_corrupt:
                    self.damaged = True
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

    def seek(self, pts: int) -> bool:
        """Goes to about that time, and says whether the format could."""
        try:
            self.container.seek(pts, stream=self.stream)
        except av.FFmpegError:
            return False
        return True

    def alpha_track(self) -> int | None:
        """An animated AVIF or HEIF keeps its transparency in a second, grey track. This is its index."""
        if not _is_picture_file(self.container):
            return None
        for other in _decodable_streams(self.container):
            same_size = (other.width, other.height) == (self.stream.width, self.stream.height)
            is_grey = other.format is not None and len(other.format.components) == 1
            if other.index != self.stream.index and same_size and is_grey:
                return other.index
        return None


@contextlib.contextmanager
def open_track(
    content: Content, limits: Limits, check_cancelled: CheckCancelled, index: int | None = None
) -> Iterator[VideoTrack]:
    """The track that a player would show, unless `index` names another."""
    unknown = f"not a video in a known format ({', '.join(FORMATS)}, webp), or its header is lost"
    with open_file(content, limits) as file, open_container(file, FORMATS, unknown, limits) as container:
        stream = _main_stream(container, index)
        check_size(Size(stream.width, stream.height), limits)
        keep_only(container, stream)
        stream.codec_context.options = decoder_options(limits)
        pixel_aspect = stream.sample_aspect_ratio
        if pixel_aspect == stream.codec_context.sample_aspect_ratio:
            pixel_aspect = None
        yield VideoTrack(container, stream, limits, check_cancelled, pixel_aspect)


def _is_picture_file(container: InputContainer) -> bool:
    return container.metadata.get("major_brand") in _PICTURE_BRANDS


def _decodable_streams(container: InputContainer) -> list[av.VideoStream]:
    streams = moving_pictures(container)
    if _is_picture_file(container):
        streams = [stream for stream in streams if stream.frames != 1]
        if not streams:
            raise RequestError(STILL)
    if not streams:
        raise RequestError("the file has no video, only sound" if container.streams.audio else "the file has no video")
    return [stream for stream in streams if stream.codec_context is not None]


def _main_stream(container: InputContainer, index: int | None) -> av.VideoStream:
    streams = [stream for stream in _decodable_streams(container) if index in (None, stream.index)]
    if not streams:
        raise RequestError("the video's codec is not supported")
    defaults = [stream for stream in streams if stream.disposition & Disposition.default]
    return max(defaults or streams, key=lambda stream: stream.width * stream.height)
