"""Finds a file's frames from its packets, without decoding them.

`scan_packets` serves every file, and reads all of it. The two quick scans serve a long MP4 or Matroska file, and give
None wherever they are in doubt. A pts is the time at which a frame is shown, in ticks of the stream's clock.
"""

import dataclasses
import itertools
from array import array
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import av
import numpy as np
import numpy.typing as npt
from av.stream import Discard

from mirada.media.containers import JUMP_SECONDS, READ_ERRORS
from mirada.media.fetch.sources import Content, open_file
from mirada.media.video.container import VideoTrack
from mirada.media.video.item import check_count
from mirada.media.video.matroska import read_blocks

Ticks = npt.NDArray[np.int64]
Packet: TypeAlias = "av.Packet[av.VideoStream]"

_END_PACKETS = 200  # A quick scan is checked against so many packets at each end of the file.
_SAMPLED_PIXELS = 8_000_000  # About so many are decoded to see whether the size of the frames changes.
_MOST_SAMPLED_KEYFRAMES = 16


@dataclass(frozen=True, eq=False)
class Scan:
    pts: Ticks
    """[frames], rising."""
    keyframes: Ticks
    """[keyframes], rising: the pts at which decoding can start."""
    last_ticks: int = 0
    """For how long the last frame is shown, or 0 if that is not known."""
    by_order: bool = False
    """Whether decoded frames do not carry these pts, and are known only by their number from the start."""
    cut_off: bool = False
    samples: tuple[Packet, ...] = ()
    """A few keyframes from all over the clip, with the last and without the first."""
    seekable: bool = True
    """False if a seek could pass over a change of the codec's header."""

    def without_keyframes(self) -> Self:
        """With such a scan, decoding always starts at the first frame."""
        return dataclasses.replace(self, keyframes=self.keyframes[:0])


class _Timing(NamedTuple):
    pts: int
    ticks: int
    """For how long the frame is shown, or 0 if that is not known."""


def scan_packets(track: VideoTrack, by_order: bool) -> Scan:
    """With `by_order`, the times of decoding stand in for the pts."""
    shown = array("q")
    keyframes = array("q")
    samples = _KeyframeSamples(_sample_count(track))
    indexed_packets = len(track.stream.index_entries)
    jump = int(JUMP_SECONDS / (track.stream.time_base or 1)) if track.is_format("mpegts", "mpeg") else None
    most_frames = track.limits.frames
    packet_count = 0
    latest_pts = -(2**63)
    last_ticks = 0
    previous_dts: int | None = None
    shift = 0
    is_joined = False
    last_is_corrupt = False
    for packet in track.packets():
        packet_count += 1
        if packet_count > most_frames:
            check_count(packet_count, track.limits)
        dts = packet.dts
        pts = dts if by_order else packet.pts
        if pts is None:
            if not by_order:
                continue
            pts = latest_pts + max(last_ticks, 1) if shown else 0
        elif jump and dts is not None and previous_dts is not None and not 0 <= dts - previous_dts <= jump + last_ticks:
            # The clock starts anew where recordings were joined end to end. The later one is moved up to the earlier.
            shift = latest_pts + max(last_ticks, 1) - pts
            is_joined = True
        pts += shift
        previous_dts = dts
        last_is_corrupt = packet.is_corrupt
        if packet.is_keyframe:
            keyframes.append(pts)
            samples.add(packet)
        if not packet.is_discard:
            shown.append(pts)
            if pts > latest_pts:
                latest_pts = pts
                last_ticks = packet.duration or 0

    if last_is_corrupt and len(shown) > 1:
        shown.pop()
    cut_off = last_is_corrupt or track.stopped
    if track.is_format("ivf", "yuv4mpegpipe") and len(shown) == track.stream.duration:
        cut_off = False  # Every frame is there, and FFmpeg took the junk after them for one more.
    # An AVI's header also counts the empty frames at its end, so an index that lists what was read overrules it.
    is_as_indexed = track.is_format("avi") and packet_count == indexed_packets
    if keyframes and not cut_off and not is_as_indexed:
        cut_off = _header_promises_more(track, packet_count, keyframes[-1], latest_pts + last_ticks)
    return Scan(
        pts=np.unique(np.asarray(shown)),
        keyframes=np.unique(np.asarray(keyframes)),
        last_ticks=last_ticks,
        by_order=by_order or is_joined,
        cut_off=cut_off,
        samples=samples.packets(),
        seekable=track.new_header is None,
    )


def scan_mp4_index(track: VideoTrack) -> Scan | None:
    """For a long, whole MP4 at a constant rate."""
    entries = track.stream.index_entries
    count = len(entries)
    if not track.is_format("mp4") or count < 5 * _END_PACKETS:
        return None
    check_count(count, track.limits)
    if entries[count - 1].pos + entries[count - 1].size > (track.container.size or 0):
        return None

    step = entries[2].timestamp - entries[1].timestamp
    keyframe_dts = []
    hidden = 0
    for entry, dts in zip(entries, itertools.count(entries[0].timestamp, step), strict=False):
        if entry.timestamp != dts:
            return None
        if entry.flags:  # Most entries have none, and this one look is quicker than two.
            if entry.is_discard:
                hidden += 1
            if entry.is_keyframe:
                keyframe_dts.append(dts)

    # The index has only times of decoding. The pts are read at both ends, where edits are.
    head = _timings(track, entries[0].timestamp, _END_PACKETS + hidden)
    tail = _timings(track, entries[max(0, count - hidden - _END_PACKETS)].timestamp)
    if step <= 0 or not head or not tail:
        return None
    first = min(head)
    last = max(tail)
    if last.pts - first.pts != (count - hidden - 1) * step:
        return None
    if any((timing.pts - first.pts) % step for timing in head + tail):
        return None
    delay = first.pts - next(entry.timestamp for entry in entries if not entry.is_discard)
    pts = np.arange(first.pts, last.pts + 1, step, dtype=np.int64)
    keyframes = np.array(keyframe_dts, np.int64) + delay
    return Scan(pts, keyframes, last.ticks, samples=_sample_by_seeking(track, keyframes))


def scan_matroska_blocks(track: VideoTrack, content: Content) -> Scan | None:
    """For a long, whole Matroska file at any rate. FFmpeg must agree with the blocks' headers at both ends."""
    if not track.is_format("matroska") or not track.seek(0):
        return None
    head = list(itertools.islice(track.packets(), _END_PACKETS))
    if len(head) < _END_PACKETS or head[0].pos is None:
        return None
    with open_file(content, track.limits) as file:
        blocks = read_blocks(file, head[0].pos, track.limits, track.check_cancelled)
    if blocks is None or not blocks.keyframes:
        return None
    if blocks.pts[:_END_PACKETS].tolist() != [packet.pts for packet in head]:
        return None
    pts = np.unique(np.asarray(blocks.pts))
    keyframes = np.unique(np.asarray(blocks.keyframes))
    last = max(_timings(track, int(keyframes[-1])), default=None)
    if last is None or last.pts != pts[-1]:
        return None
    samples = _sample_by_seeking(track, keyframes)
    cut_off = _header_promises_more(track, len(pts), int(keyframes[-1]), last.pts + last.ticks)
    return Scan(pts, keyframes, last.ticks, cut_off=cut_off, samples=samples)


def _timings(track: VideoTrack, start: int, most_packets: int | None = None) -> list[_Timing]:
    """Of the frames that are shown from about `start` on."""
    if not track.seek(start):
        return []
    return [
        _Timing(packet.pts, packet.duration or 0)
        for packet in itertools.islice(track.packets(), most_packets)
        if packet.pts is not None and not packet.is_discard
    ]


def _header_promises_more(track: VideoTrack, packet_count: int, last_keyframe: int, end: int) -> bool:
    """Whether the file states more than was read. `end` is the tick at which the last frame that was read ends."""
    container = track.container
    stream = track.stream
    if track.is_format("mp4"):
        entries = stream.index_entries
        return packet_count < len(entries) and packet_count < sum(1 for entry in entries if entry.size > 0)
    if track.is_format("avi"):
        return end + 2 < stream.frames  # Its clock ticks once for each frame.
    if not track.is_format("matroska", "flv", "asf") or container.duration is None or stream.time_base is None:
        return False
    nearly_the_end = container.duration / av.time_base - 0.5
    if end * stream.time_base >= nearly_the_end:
        return False

    # The stated length may be that of the sound, so the other streams are read too.
    for other in container.streams:
        other.discard = Discard.default
    track.seek(last_keyframe)
    try:
        for packet in container.demux():
            if packet.pts and (packet.pts + (packet.duration or 0)) * packet.time_base >= nearly_the_end:
                return False
    except READ_ERRORS:
        return True
    return True


# ---- Keyframes that show whether the size of the frames changes


def _sample_count(track: VideoTrack) -> int:
    affordable = _SAMPLED_PIXELS // max(1, track.stream.width * track.stream.height)
    return min(max(affordable, 2), _MOST_SAMPLED_KEYFRAMES)


def _sample_by_seeking(track: VideoTrack, keyframes: Ticks) -> tuple[Packet, ...]:
    stride = len(keyframes) // _sample_count(track) + 1
    packets: list[Packet] = []
    for pts in keyframes[:0:-stride].tolist():
        if track.seek(pts):
            packets += itertools.islice(track.packets(), 1)
    return tuple(packets)


class _KeyframeSamples:
    """Holds an even spread of the keyframes that have passed, however many are still to come."""

    def __init__(self, most: int) -> None:
        # This is even, so the spread is thinned when its length is odd, and its newest packet stays.
        self._most = most // 2 * 2
        self._spread: list[Packet] = []
        self._newest: Packet | None = None
        """The last keyframe, unless the spread has it."""
        self._count = 0
        self._stride = 1

    def add(self, packet: Packet) -> None:
        if self._count % self._stride:
            self._newest = packet
        else:
            self._newest = None
            self._spread.append(packet)
        self._count += 1
        if len(self._spread) > self._most:
            self._spread = self._spread[::2]
            self._stride *= 2

    def packets(self) -> tuple[Packet, ...]:
        """The first keyframe is left out, since it has been decoded already."""
        packets = self._spread[1:]
        if self._newest is not None:
            packets.append(self._newest)
        return tuple(packets)
