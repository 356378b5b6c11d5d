"""Finds a file's frames from its packets, without decoding them."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import av
import numpy as np
import numpy.typing as npt
from av.stream import Discard

from mirada.media.containers import JUMP_SECONDS, READ_ERRORS
from mirada.media.sources import Content, open_file
from mirada.media.video_container import Track
from mirada.media.video_item import check_count
from mirada.media.video_matroska import read_blocks

Stamps = npt.NDArray[np.int64]
Packet: TypeAlias = "av.Packet[av.VideoStream]"

_SAMPLE = 200  # packets read at each end of a file whose index says the rest
_SURVEYED_PIXELS = 8_000_000  # about so many are decoded to see whether the size of the frames changes
_MOST_SURVEYED = 16  # keyframes


@dataclass(frozen=True, eq=False)
class Scan:
    stamps: Stamps
    """When each frame is shown, rising, in ticks of the stream's clock."""
    keys: Stamps
    """Where decoding can start, likewise."""
    hold: int = 0
    """For how long the last frame is shown, or 0 if that is not known."""
    counted: bool = False
    """Decoded frames do not carry these stamps, and are known only by their number from the start."""
    cut_off: bool = False
    survey: tuple[Packet, ...] = ()
    """A few keyframes from all over the clip, with the last and without the first."""
    seekable: bool = True
    """False if a seek could pass over a change of the codec's header."""


def scan_index(track: Track) -> Scan | None:
    """For a long, whole MP4 at a constant rate, whose frames need not all be read to be known."""
    entries = track.stream.index_entries
    count = len(entries)
    if not track.is_format("mp4") or count < 5 * _SAMPLE:
        return None
    check_count(count, track.limits)
    if entries[count - 1].pos + entries[count - 1].size > (track.container.size or 0):
        return None
    # The index has times of decoding. Those of showing are checked at both ends, where edits are.
    step = entries[2].timestamp - entries[1].timestamp
    keys, hidden = [], 0
    for entry, expected in zip(entries, itertools.count(entries[0].timestamp, step), strict=False):
        if entry.timestamp != expected:
            return None
        if entry.flags:
            hidden += entry.is_discard
            keys += [expected] * entry.is_keyframe
    head = _shown(track, entries[0].timestamp, _SAMPLE + hidden)
    tail = _shown(track, entries[max(0, count - hidden - _SAMPLE)].timestamp, None)
    if step <= 0 or not head or not tail:
        return None
    (first, _), (last, hold) = min(head), max(tail)
    if last - first != (count - hidden - 1) * step or any((stamp - first) % step for stamp, _ in head + tail):
        return None
    delay = first - next(entry.timestamp for entry in entries if not entry.is_discard)
    starts = np.array(keys, np.int64) + delay
    return Scan(np.arange(first, last + 1, step, dtype=np.int64), starts, hold, survey=_survey(track, starts))


def scan_blocks(track: Track, content: Content) -> Scan | None:
    """For a long, whole Matroska file at any rate. FFmpeg must agree with the blocks' headers at both ends."""
    if not track.is_format("matroska") or not track.seek(0):
        return None
    head = list(itertools.islice(track.packets(), _SAMPLE))
    if len(head) < _SAMPLE or head[0].pos is None:
        return None
    with open_file(content, track.limits) as file:
        found = read_blocks(file, head[0].pos, track.limits, track.go_on)
    if found is None or not found[1] or found[0][:_SAMPLE].tolist() != [packet.pts for packet in head]:
        return None
    stamps, keys = (np.unique(np.asarray(column)) for column in found)
    last, hold = max(_shown(track, int(keys[-1]), None), default=(None, 0))
    if last != stamps[-1]:
        return None
    survey = _survey(track, keys)
    cut_off = _promises_more(track, len(stamps), int(keys[-1]), int(stamps[-1]) + hold)
    return Scan(stamps, keys, hold, cut_off=cut_off, survey=survey)


def _survey_length(track: Track) -> int:
    affordable = _SURVEYED_PIXELS // max(1, track.stream.width * track.stream.height)
    return min(max(affordable, 2), _MOST_SURVEYED)


def _survey(track: Track, keys: Stamps) -> tuple[Packet, ...]:
    stride = len(keys) // _survey_length(track) + 1
    packets: list[Packet] = []
    for key in keys[:0:-stride].tolist():
        if track.seek(key):
            packets += itertools.islice(track.packets(), 1)
    return tuple(packets)


class _PassingKeys:
    """Holds an even spread of the keyframes that have passed, however many are still to come."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._spread: list[Packet] = []
        self._last: list[Packet] = []
        self._count = 0
        self._stride = 1

    def add(self, packet: Packet) -> None:
        self._last = [packet] if self._count % self._stride else []
        if not self._last:
            self._spread.append(packet)
        self._count += 1
        if len(self._spread) > self._most // 2 * 2:  # their number is odd, so the newest stays
            self._spread = self._spread[::2]
            self._stride *= 2

    def survey(self) -> tuple[Packet, ...]:
        return *self._spread[1:], *self._last


def _shown(track: Track, start: int, most: int | None) -> list[tuple[int, int]]:
    """The stamps and lengths of frames from there on."""
    packets = itertools.islice(track.packets(), most) if track.seek(start) else ()
    return [(p.pts, p.duration or 0) for p in packets if p.pts is not None and not p.is_discard]


def scan_packets(track: Track, by_order: bool) -> Scan:
    """With `by_order`, the stamps are those of decoding, and frames are known only by their number."""
    stamps, keys = array("q"), array("q")
    jump = int(JUMP_SECONDS / (track.stream.time_base or 1)) if track.is_format("mpegts", "mpeg") else None
    counted = by_order
    indexed = len(track.stream.index_entries)
    latest, hold, shift, read, cut_off = -(2**63), 0, 0, 0, False
    before: int | None = None
    most = track.limits.frames
    passing = _PassingKeys(_survey_length(track))
    for read, packet in enumerate(track.packets(), 1):
        if read > most:
            check_count(read, track.limits)
        order = packet.dts
        stamp = order if by_order else packet.pts
        if stamp is None:
            if not by_order:
                continue
            stamp = latest + max(hold, 1) if stamps else 0
        elif jump and order is not None and before is not None and not 0 <= order - before <= jump + hold:
            shift, counted = latest + max(hold, 1) - stamp, True  # recordings joined end to end
        stamp, before, cut_off = stamp + shift, order, packet.is_corrupt
        if packet.is_keyframe:
            keys.append(stamp)
            passing.add(packet)
        if not packet.is_discard:
            stamps.append(stamp)
            if stamp > latest:
                latest, hold = stamp, packet.duration or 0
    if cut_off and len(stamps) > 1:
        stamps.pop()
    cut_off = cut_off or track.stopped
    if track.is_format("ivf", "yuv4mpegpipe") and len(stamps) == track.stream.duration:
        cut_off = False  # every frame is there, and FFmpeg took the junk after them for one more
    # An AVI's header also counts the empty frames at its end, so an index that lists what was read overrules it.
    as_indexed = track.is_format("avi") and read == indexed
    cut_off = cut_off or (len(keys) > 0 and not as_indexed and _promises_more(track, read, keys[-1], latest + hold))
    shown, starts = np.unique(np.asarray(stamps)), np.unique(np.asarray(keys))
    return Scan(shown, starts, hold, counted, cut_off, passing.survey(), seekable=track.new_header is None)


def guesses_stamps(track: Track) -> bool:
    """These containers may not say when a reordered frame is shown, and FFmpeg then makes that up."""
    return track.is_format("avi", "asf", "mxf") and track.stream.codec_context.has_b_frames


def has_no_stamps(track: Track, decoded: Sequence[int | None]) -> bool:
    """None that can be trusted. `decoded` are those of the first frames, in the order that they came out."""
    if is_raw(track) or decoded[0] is None:
        return True
    if not guesses_stamps(track):
        return False
    if not track.is_format("mxf") and track.stream.codec_context.name in ("h264", "hevc"):
        return True  # these never have any, even if the first frames happen to be in order
    return list(decoded) != sorted(stamp or 0 for stamp in decoded)


def is_raw(track: Track) -> bool:
    return track.is_format("h264", "hevc", "mpegvideo")


def _promises_more(track: Track, read: int, last_key: int, end: int) -> bool:
    container, stream = track.container, track.stream
    if track.is_format("mp4"):
        return read < len(stream.index_entries) and read < sum(entry.size > 0 for entry in stream.index_entries)
    if track.is_format("avi"):  # its clock ticks once for each frame
        return end + 2 < stream.frames
    if not track.is_format("matroska", "flv", "asf") or container.duration is None or stream.time_base is None:
        return False
    nearly = container.duration / av.time_base - 0.5
    if end * stream.time_base >= nearly:
        return False
    # The stated length may be that of the sound.
    for other in container.streams:
        other.discard = Discard.default
    track.seek(last_key)
    try:
        return not any(p.pts and (p.pts + (p.duration or 0)) * p.time_base >= nearly for p in container.demux())
    except READ_ERRORS:
        return True
