"""Decodes the frames that are asked for, and as few others as the file allows."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

from mirada.core.machine import usable_cores
from mirada.core.media import Size
from mirada.media.containers import decoder_options
from mirada.media.memory import rule_out_memory
from mirada.media.video_container import Track
from mirada.media.video_fields import deinterlaced
from mirada.media.video_item import check_size
from mirada.media.video_scan import Packet, Scan

MAX_THREADS = 8  # each holds frames of its own
_SEEK_MARGIN = 4  # frames; some formats seek by the time of decoding, which is earlier
_PIXEL_BYTES = 16  # of a deep frame, and of the tables that come with it
_NEAR = 32  # frames; to a keyframe this close, decoding on is about as quick as seeking
_ALPHA_ID = (1).to_bytes(8)  # of the addition to a WebM block that holds its transparency


class Decoded(NamedTuple):
    frame: av.VideoFrame
    pixel_aspect: Fraction
    alpha: av.VideoFrame | None
    """Its transparency, where that is coded as a grey picture of its own."""


class Gap(NamedTuple):
    """No frame decodes between these stamps."""

    before: float
    after: float


Stamped = tuple[int, Decoded]


def decode(track: Track, packets: Iterable[Packet]) -> Iterator[Decoded]:
    """Passes over damage, as a player does."""
    codec = track.stream.codec_context
    alpha_codec = _alpha_codec(track)
    for packet in itertools.chain(packets, [None]):
        try:
            frames = codec.decode(packet)
            alpha = _alpha(alpha_codec, packet) if alpha_codec and packet else None
        except av.FFmpegError:
            track.damaged = True
            size = Size(track.stream.width, track.stream.height)
            check_size(size, track.limits)  # the size may be the cause
            rule_out_memory(_PIXEL_BYTES * size.width * size.height)
            continue
        for frame in frames:
            check_size(Size(frame.width, frame.height), track.limits)
            track.damaged |= frame.is_corrupt
            yield Decoded(frame, track.pixel_aspect or codec.sample_aspect_ratio or Fraction(1), alpha)


def _has_alpha_blocks(track: Track) -> bool:
    tags = {name.lower(): value for name, value in track.stream.metadata.items()}
    return tags.get("alpha_mode") == "1" and track.stream.codec_context.name in ("vp8", "vp9")


def _alpha_codec(track: Track) -> av.VideoCodecContext | None:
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


class Decoder:
    """Moves forward through a file, until closed."""

    def __init__(self, opener: Callable[[], contextlib.AbstractContextManager[Track]], scan: Scan) -> None:
        self._opener = opener
        self._scan = scan
        self._open = contextlib.ExitStack()
        self._track: Track | None = None
        self._ahead: Iterator[Stamped] = iter(())
        self._next: Stamped | None = None
        """Taken from `_ahead`, and not yet shown."""
        self._shown: Decoded | None = None
        self._at = -math.inf
        self._read_to = -math.inf
        """The latest stamp of any packet that went to the codec."""
        self._lead = 0
        """How many marked keyframes early to start, where a failed start means reading the file again."""
        self._threads = min(MAX_THREADS, usable_cores())

    def close(self) -> None:
        self._ahead = iter(())
        self._open.close()

    def from_start(self) -> Iterator[Stamped]:
        """Every frame that decodes, with its stamp."""
        track = self._reopen()
        if self._scan.counted:
            return zip(map(int, self._scan.stamps), decode(track, track.packets()), strict=False)
        return self._stamped(track, track.packets())

    def reach(self, stamp: int) -> Decoded | Gap:
        """What is on screen at that stamp, which is later than any asked for before."""
        keys = self._scan.keys
        key = 0 if self._scan.counted else int(np.searchsorted(keys, stamp, "right")) - 1 - self._lead
        if self._track is None or (key > 0 and self._number(keys[key]) - self._number(self._at) > _NEAR):
            self._start_before(stamp, key)
        while (ahead := self._peek()) and ahead[0] <= stamp:
            found, decoded = ahead
            previous, self._shown = self._shown, decoded
            self._next = None
            self._at = max(self._at, found)
            if found == stamp:
                return self._progressive(decoded, previous)
        held = self._held(stamp)
        if self._threads > 1 and (held or not ahead):
            # Near the end of a file, PyAV loses a thread's error, and the frames that other threads still hold.
            self._threads, self._track = 1, None
            return self.reach(stamp)
        return self._progressive(held, None) if held else Gap(self._at, ahead[0] if ahead else math.inf)

    def _held(self, stamp: int) -> Decoded | None:
        """A good packet may be a hidden frame, an unchanged one, or a second field. The frame before then stays."""
        if not self._track or self._track.damaged or not self._shown or self._read_to < stamp:
            return None
        codec = self._track.stream.codec_context.name
        is_usual = codec in ("vp8", "vp9", "mpeg4") or (codec == "h264" and self._shown.frame.interlaced_frame)
        return self._shown if is_usual else None

    def _peek(self) -> Stamped | None:
        self._next = self._next or next(self._ahead, None)
        return self._next

    def _progressive(self, decoded: Decoded, previous: Decoded | None) -> Decoded:
        if not decoded.frame.interlaced_frame:
            return decoded
        neighbour = ahead[1] if (ahead := self._peek()) else previous
        return decoded._replace(frame=deinterlaced(decoded.frame, neighbour.frame)) if neighbour else decoded

    def _start_before(self, stamp: int, key: int) -> None:
        """Seeking is inexact, and not all that is marked as a keyframe is one: go back until a start works."""
        self._shown = None
        back = 1
        while key > 0:
            track = self._track or self._reopen()
            if self._scan.seekable and _seeks_exactly(track):
                self._seek_before(track, int(self._scan.keys[key]))
            elif back > 1:
                self._lead += back // 2
                self._reopen()
            self._ahead = self._from_key(int(self._scan.keys[key]))
            self._next = next(self._ahead, None)
            if self._next and self._next[0] <= stamp:
                return
            key, back = key - back, back * 2
        self._ahead = self.from_start()
        self._next = None

    def _seek_before(self, track: Track, key: int) -> None:
        if not track.seek(int(self._scan.stamps[max(0, self._number(key) - _SEEK_MARGIN)])):
            self._reopen()

    def _from_key(self, key: int) -> Iterator[Stamped]:
        """Reads on to that keyframe without decoding."""
        track = self._track or self._reopen()
        track.stream.codec_context.flush_buffers()
        packets = itertools.dropwhile(lambda p: not p.is_keyframe or p.pts is None or p.pts < key, track.packets())
        return self._stamped(track, packets)

    def _stamped(self, track: Track, packets: Iterable[Packet]) -> Iterator[Stamped]:
        def noted(packet: Packet) -> Packet:
            if packet.pts is not None:
                self._read_to = max(self._read_to, packet.pts)
            return packet

        self._read_to = -math.inf
        return ((one.frame.pts, one) for one in decode(track, map(noted, packets)) if one.frame.pts is not None)

    def _number(self, stamp: float) -> int:
        # A float would make numpy convert the whole array.
        return int(np.searchsorted(self._scan.stamps, int(stamp))) if math.isfinite(stamp) else 0

    def _reopen(self) -> Track:
        self.close()
        self._track = self._open.enter_context(self._opener())
        codec = self._track.stream.codec_context
        # With a thread for each frame, a frame would come out later than its transparency.
        codec.thread_type = "SLICE" if _has_alpha_blocks(self._track) else "AUTO"
        codec.thread_count = self._threads
        return self._track


def _seeks_exactly(track: Track) -> bool:
    """After a seek, FFmpeg may guess the stamps of a program stream, and of an MXF file whose index is missing."""
    return not track.is_format("mpeg", "mxf")
