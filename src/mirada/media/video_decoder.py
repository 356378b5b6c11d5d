"""Decodes the frames that are asked for, and as few others as the file allows."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np

from mirada.core.limits import Limits
from mirada.core.machine import usable_cores
from mirada.core.media import Size
from mirada.media.memory import rule_out_memory
from mirada.media.sources import Content
from mirada.media.video_container import Track, open_track
from mirada.media.video_item import check_size
from mirada.media.video_scan import Scan

MAX_THREADS = 8  # each holds frames of its own
_SEEK_MARGIN = 4  # frames; some formats seek by the time of decoding, which is earlier
_PIXEL_BYTES = 16  # of a deep frame, and of the tables that come with it
_NEAR = 32  # frames; to a keyframe this close, decoding on is about as quick as seeking


class Gap(NamedTuple):
    """No frame decodes between these stamps."""

    before: float
    after: float


def decode(track: Track, packets: "Iterable[av.Packet[av.VideoStream]]") -> Iterator[av.VideoFrame]:
    """Passes over damage, as a player does."""
    for packet in itertools.chain(packets, [None]):
        try:
            frames = track.stream.decode(packet)
        except av.FFmpegError:
            frames = []
            size = Size(track.stream.width, track.stream.height)
            check_size(size, track.limits)  # the size may be the cause
            rule_out_memory(_PIXEL_BYTES * size.width * size.height)
        for frame in frames:
            check_size(Size(frame.width, frame.height), track.limits)
            yield frame


class Decoder:
    """Moves forward through a file, until closed."""

    def __init__(self, content: Content, scan: Scan, limits: Limits, go_on: Callable[[], None]) -> None:
        self._content, self._scan, self._limits, self._go_on = content, scan, limits, go_on
        self._open = contextlib.ExitStack()
        self._track: Track | None = None
        self._ahead: Iterator[tuple[int, av.VideoFrame]] = iter(())
        self._at = -math.inf
        self._threads = min(MAX_THREADS, usable_cores())

    def close(self) -> None:
        self._ahead = iter(())
        self._open.close()

    def from_start(self) -> Iterator[tuple[int, av.VideoFrame]]:
        """Every frame that decodes, with its stamp."""
        track = self._reopen()
        frames = decode(track, track.packets())
        return zip(map(int, self._scan.stamps), frames, strict=False) if self._scan.counted else _stamped(frames)

    def reach(self, stamp: int) -> av.VideoFrame | Gap:
        """The frame with that stamp, which is later than any asked for before."""
        keys = self._scan.keys
        key = 0 if self._scan.counted else int(np.searchsorted(keys, stamp, "right")) - 1
        if self._track is None or (key > 0 and self._number(keys[key]) - self._number(self._at) > _NEAR):
            self._start_before(stamp, key)
        for found, frame in self._ahead:
            if found > stamp:
                return Gap(self._at, found)
            self._at = max(self._at, found)
            if found == stamp:
                return frame
        if self._threads == 1:
            return Gap(self._at, math.inf)
        # After a bad packet near the end, PyAV cannot get at the frames that other threads still hold.
        self._threads, self._track = 1, None
        return self.reach(stamp)

    def _start_before(self, stamp: int, key: int) -> None:
        """Seeking is inexact, and not all that is marked as a keyframe is one: go back until a start works."""
        back = 1
        while key > 0:
            frames = self._from_key(int(self._scan.keys[key]))
            first = next(frames, None)
            if first is not None and first[0] <= stamp:
                self._ahead = itertools.chain([first], frames)
                return
            key, back = key - back, back * 2
        self._ahead = self.from_start()

    def _from_key(self, key: int) -> Iterator[tuple[int, av.VideoFrame]]:
        track = self._track or self._reopen()
        start = int(self._scan.stamps[max(0, self._number(key) - _SEEK_MARGIN)])
        # After a seek in a program stream, frames can get their neighbours' stamps.
        if track.is_format("mpeg") or not track.seek(start):
            track = self._reopen()
        packets = itertools.dropwhile(lambda p: not p.is_keyframe or p.pts is None or p.pts < key, track.packets())
        return _stamped(decode(track, packets))

    def _number(self, stamp: float) -> int:
        # A float would make numpy convert the whole array.
        return int(np.searchsorted(self._scan.stamps, int(stamp))) if math.isfinite(stamp) else 0

    def _reopen(self) -> Track:
        self.close()
        self._track = self._open.enter_context(open_track(self._content, self._limits, self._go_on))
        codec = self._track.stream.codec_context
        codec.thread_type, codec.thread_count = "AUTO", self._threads
        return self._track


def _stamped(frames: Iterable[av.VideoFrame]) -> Iterator[tuple[int, av.VideoFrame]]:
    return ((frame.pts, frame) for frame in frames if frame.pts is not None)
