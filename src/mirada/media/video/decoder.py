"""Decodes the frames that are asked for, and as few others as the file allows."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

from mirada.core.media import Size
from mirada.core.utils.machine import usable_cores
from mirada.media.containers import decoder_options
from mirada.media.memory import rule_out_memory
from mirada.media.video.container import VideoTrack
from mirada.media.video.display.fields import deinterlaced
from mirada.media.video.item import check_size
from mirada.media.video.scan import Packet, Scan

MAX_THREADS = 8
"""Each of the codec's threads holds frames of its own."""
_SEEK_MARGIN_FRAMES = 4  # Some formats seek by the time of decoding, which is earlier than the pts.
_NEAR_FRAMES = 32  # To a keyframe this close, decoding on is about as quick as seeking.
_BYTES_PER_PIXEL = 16  # A deep frame takes at most this, with the tables that come with it.
_ALPHA_ID = (1).to_bytes(8)  # This starts the addition to a WebM block that holds its transparency.


class DecodedFrame(NamedTuple):
    frame: av.VideoFrame
    pixel_aspect: Fraction
    alpha: av.VideoFrame | None
    """Its transparency, where that is coded as a grey picture of its own."""


class Gap(NamedTuple):
    """No frame decodes between these two pts."""

    before: float
    after: float


class TimedFrame(NamedTuple):
    pts: int
    decoded: DecodedFrame


def decode(track: VideoTrack, packets: Iterable[Packet]) -> Iterator[DecodedFrame]:
    """Passes over damage, as a player does."""
    codec = track.stream.codec_context
    alpha_codec = _alpha_codec(track)
    for packet in itertools.chain(packets, [None]):  # None drains the codec.
        try:
            frames = codec.decode(packet)
            alpha = _alpha(alpha_codec, packet) if alpha_codec and packet else None
        except av.FFmpegError:
            track.damaged = True
            size = Size(track.stream.width, track.stream.height)
            check_size(size, track.limits)  # The size may be the cause.
            rule_out_memory(_BYTES_PER_PIXEL * size.width * size.height)
            continue
        for frame in frames:
            check_size(Size(frame.width, frame.height), track.limits)
            if frame.is_corrupt:
                track.damaged = True
            yield DecodedFrame(frame, track.pixel_aspect or codec.sample_aspect_ratio or Fraction(1), alpha)


def _has_alpha_blocks(track: VideoTrack) -> bool:
    tags = {name.lower(): value for name, value in track.stream.metadata.items()}
    return tags.get("alpha_mode") == "1" and track.stream.codec_context.name in ("vp8", "vp9")


def _alpha_codec(track: VideoTrack) -> av.VideoCodecContext | None:
    """FFmpeg's own decoders pass over a WebM's transparency. libvpx reads it, but does not keep to `max_pixels`."""
    if not _has_alpha_blocks(track):
        return None
    codec = av.CodecContext.create(track.stream.codec_context.codec, "r")
    assert isinstance(codec, av.VideoCodecContext)
    codec.options = decoder_options(track.limits)
    codec.thread_count = 1
    return codec


def _alpha(codec: av.VideoCodecContext, packet: Packet) -> av.VideoFrame | None:
    addition = packet.get_sidedata("matroska_block_additional")
    data = bytes(addition) if addition else b""
    if not data.startswith(_ALPHA_ID) or data == _ALPHA_ID:
        return None
    return next(iter(codec.decode(av.Packet(data.removeprefix(_ALPHA_ID)))), None)


class FrameDecoder:
    """Moves forward through a file, until it is closed. It seeks where that is quicker than decoding on."""

    def __init__(self, open_track: Callable[[], contextlib.AbstractContextManager[VideoTrack]], scan: Scan) -> None:
        self._open_track = open_track
        self._scan = scan
        self._threads = min(MAX_THREADS, usable_cores())
        self._exit_stack = contextlib.ExitStack()
        self._track: VideoTrack | None = None
        self._upcoming: Iterator[TimedFrame] = iter(())
        self._peeked: TimedFrame | None = None
        """A frame that was taken from `_upcoming`, and is not yet shown."""
        self._shown: DecodedFrame | None = None
        self._shown_pts = -math.inf
        self._read_pts = -math.inf
        """The latest pts of any packet that went to the codec."""
        self._early_keyframes = 0
        """How many marked keyframes early to start, in a file that must be read again after each start that fails."""

    def close(self) -> None:
        self._upcoming = iter(())
        self._exit_stack.close()

    def from_start(self) -> Iterator[TimedFrame]:
        """Every frame that decodes."""
        track = self._reopen()
        if self._scan.by_order:
            return map(TimedFrame, map(int, self._scan.pts), decode(track, track.packets()))
        return self._timed(track, track.packets())

    def frame_at(self, pts: int) -> DecodedFrame | Gap:
        """What is on screen at that pts, which is later than any that was asked for before."""
        keyframe = self._keyframe_before(pts)
        if self._track is None or self._is_far_ahead(keyframe):
            self._start_before(pts, keyframe)
        upcoming = self._peek()
        while upcoming and upcoming.pts <= pts:
            previous = self._shown
            self._shown = upcoming.decoded
            self._shown_pts = max(self._shown_pts, upcoming.pts)
            self._peeked = None
            if upcoming.pts == pts:
                return self._progressive(upcoming.decoded, previous)
            upcoming = self._peek()

        still_shown = self._still_shown(pts)
        if self._threads > 1 and (still_shown or not upcoming):
            # Near the end of a file, PyAV loses a thread's error, and the frames that other threads still hold.
            self._threads = 1
            self._track = None
            return self.frame_at(pts)
        if still_shown:
            return self._progressive(still_shown, None)
        return Gap(self._shown_pts, upcoming.pts if upcoming else math.inf)

    def _keyframe_before(self, pts: int) -> int:
        """Its index among the scan's keyframes. At 0 or less, decoding starts with the file."""
        if self._scan.by_order:
            return 0
        return int(np.searchsorted(self._scan.keyframes, pts, "right")) - 1 - self._early_keyframes

    def _is_far_ahead(self, keyframe: int) -> bool:
        if keyframe <= 0:
            return False
        return self._frame_index(self._scan.keyframes[keyframe]) - self._frame_index(self._shown_pts) > _NEAR_FRAMES

    def _still_shown(self, pts: int) -> DecodedFrame | None:
        """A good packet may be a hidden frame, an unchanged one, or a second field. The frame before then stays."""
        if not self._track or self._track.damaged or not self._shown or self._read_pts < pts:
            return None
        codec = self._track.stream.codec_context.name
        has_such_packets = codec in ("vp8", "vp9", "mpeg4") or (codec == "h264" and self._shown.frame.interlaced_frame)
        return self._shown if has_such_packets else None

    def _peek(self) -> TimedFrame | None:
        if self._peeked is None:
            self._peeked = next(self._upcoming, None)
        return self._peeked

    def _progressive(self, decoded: DecodedFrame, previous: DecodedFrame | None) -> DecodedFrame:
        if not decoded.frame.interlaced_frame:
            return decoded
        upcoming = self._peek()
        neighbour = upcoming.decoded if upcoming else previous
        if neighbour is None:
            return decoded
        return decoded._replace(frame=deinterlaced(decoded.frame, neighbour.frame))

    def _start_before(self, pts: int, keyframe: int) -> None:
        """Seeking is inexact, and not all that is marked as a keyframe is one, so go back until a start works."""
        self._shown = None
        step = 1
        while keyframe > 0:
            keyframe_pts = int(self._scan.keyframes[keyframe])
            track = self._track or self._reopen()
            if self._scan.seekable and _seeks_exactly(track):
                self._seek_before(track, keyframe_pts)
            elif step > 1:
                self._early_keyframes += step // 2
                self._reopen()
            self._upcoming = self._from_keyframe(keyframe_pts)
            self._peeked = next(self._upcoming, None)
            if self._peeked and self._peeked.pts <= pts:
                return
            keyframe -= step
            step *= 2
        self._upcoming = self.from_start()
        self._peeked = None

    def _seek_before(self, track: VideoTrack, pts: int) -> None:
        index = max(0, self._frame_index(pts) - _SEEK_MARGIN_FRAMES)
        if not track.seek(int(self._scan.pts[index])):
            self._reopen()

    def _from_keyframe(self, pts: int) -> Iterator[TimedFrame]:
        """Reads on to that keyframe without decoding."""

        def is_before(packet: Packet) -> bool:
            return not packet.is_keyframe or packet.pts is None or packet.pts < pts

        track = self._track or self._reopen()
        track.stream.codec_context.flush_buffers()
        return self._timed(track, itertools.dropwhile(is_before, track.packets()))

    def _timed(self, track: VideoTrack, packets: Iterable[Packet]) -> Iterator[TimedFrame]:
        def noting_pts(packet: Packet) -> Packet:
            if packet.pts is not None:
                self._read_pts = max(self._read_pts, packet.pts)
            return packet

        self._read_pts = -math.inf
        frames = decode(track, map(noting_pts, packets))
        return (TimedFrame(decoded.frame.pts, decoded) for decoded in frames if decoded.frame.pts is not None)

    def _frame_index(self, pts: float) -> int:
        if not math.isfinite(pts):
            return 0
        return int(np.searchsorted(self._scan.pts, int(pts)))  # A float would make numpy convert the whole array.

    def _reopen(self) -> VideoTrack:
        self.close()
        self._track = self._exit_stack.enter_context(self._open_track())
        codec = self._track.stream.codec_context
        # With a thread for each frame, a frame would come out later than its transparency.
        codec.thread_type = "SLICE" if _has_alpha_blocks(self._track) else "AUTO"
        codec.thread_count = self._threads
        return self._track


def _seeks_exactly(track: VideoTrack) -> bool:
    """After a seek, FFmpeg may guess the pts of a program stream, and of an MXF file whose index is missing."""
    return not track.is_format("mpeg", "mxf")
