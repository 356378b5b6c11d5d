"""A video file: probed from its packets, and corrected where decoding finds less."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import numpy as np
import numpy.typing as npt
from av.video.reformatter import VideoReformatter

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import VideoProbe
from mirada.media.audio_file import AudioFile
from mirada.media.audio_item import AudioItem, NoSound
from mirada.media.containers import lacks_its_end
from mirada.media.image import Picture
from mirada.media.sources import Source, content_of
from mirada.media.urls import Downloads
from mirada.media.video_clock import NO_RATE, seconds_of
from mirada.media.video_container import Track, open_track
from mirada.media.video_decoder import Decoder, Gap, decode
from mirada.media.video_item import ProbeChanged, VideoItem, check_duration
from mirada.media.video_picture import Display
from mirada.media.video_scan import Scan, is_raw, scan_blocks, scan_index, scan_packets

LOCAL_REPAIRS = 2
"""After so many, the whole file is decoded once, which is slow but leaves nothing to find."""

_NOTHING = "the video is damaged or cut off: no frame decodes"
_CUT_OFF = "the video is cut off: its file ends too early, and the frames that remain are used"
_DAMAGED = "the video is damaged: some frames do not decode, and the others are used"


class VideoFile(VideoItem):
    """Holds no open file between calls."""

    def __init__(self, source: Source, limits: Limits, go_on: Callable[[], None]) -> None:
        self._content, self._limits, self._go_on = content_of(source, limits, Downloads(go_on)), limits, go_on
        self._repairs = 0
        with open_track(self._content, limits, go_on) as track:
            self._lacks_end = lacks_its_end(track.container, self._content, limits)
            self._read_start(track)
            scan = scan_index(track) or scan_blocks(track, self._content)
        self._assumed = scan is not None
        self._adopt(scan or self._scan_packets())

    def frames(self, times: Sequence[float]) -> Iterator[Picture]:
        converter = VideoReformatter()
        with contextlib.closing(Decoder(self._content, self._scan, self._limits, self._go_on)) as decoder:
            for place, repeats in itertools.groupby(self._places(times)):
                wanted = int(self._scan.stamps[place])
                frame = decoder.reach(wanted)
                if isinstance(frame, Gap):
                    self._repair(decoder, frame)
                    raise ProbeChanged
                picture = self._display.picture(frame, converter)
                for _ in repeats:
                    yield picture

    def sound(self, rate: int, go_on: Callable[[], None]) -> AudioItem:
        if not self._has_sound:
            raise NoSound("the file has no sound")
        return AudioFile(self._content, rate, self._limits, go_on, float(int(self._scan.stamps[0]) * self._tick))

    def _read_start(self, track: Track) -> None:
        stream = track.stream
        first = next(decode(track, track.packets()), None)
        if first is None or stream.time_base is None:
            raise RequestError(_NOTHING)
        self._display = Display(
            first, stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio, self._limits
        )
        self._first, self._tick = first.pts, stream.time_base
        # For a bare stream, the container's rates are FFmpeg's default.
        rates = [stream.codec_context.framerate] if is_raw(track) else [stream.average_rate, stream.guessed_rate]
        self._rates = [Fraction(rate) for rate in rates if rate and rate > 0]
        self._raw, self._has_sound = is_raw(track), bool(track.container.streams.audio)
        if self._raw and not self._rates:
            raise RequestError(NO_RATE)

    def _scan_packets(self) -> Scan:
        with open_track(self._content, self._limits, self._go_on) as track:
            return scan_packets(track)

    def _adopt(self, scan: Scan) -> None:
        # A recording may begin between keyframes, with packets that show nothing.
        first = (scan.keys[0] if len(scan.keys) else None) if scan.counted else self._first
        stamps = scan.stamps if first is None else scan.stamps[np.searchsorted(scan.stamps, first) :]
        if not len(stamps):
            raise RequestError(_NOTHING)
        if self._raw:
            times, duration = seconds_of(np.arange(len(stamps)), 1, 1 / self._rates[0], self._rates)
        else:
            times, duration = seconds_of(stamps, scan.hold, self._tick, self._rates)
        check_duration(duration, self._limits)
        self._scan = dataclasses.replace(scan, stamps=stamps)
        warnings = self._display.warnings + (_CUT_OFF,) * (scan.cut_off or self._lacks_end)
        self.probe = VideoProbe(self._display.size, times, duration, warnings=warnings)

    def _repair(self, decoder: Decoder, gap: Gap) -> None:
        if self._assumed:
            self._assumed, assumed = False, self._scan.stamps
            self._adopt(self._scan_packets())
            if not np.array_equal(assumed, self._scan.stamps):
                return
        self._repairs += 1
        stamps = self._scan.stamps
        if self._repairs <= LOCAL_REPAIRS:
            self._keep((stamps <= gap.before) | (stamps >= gap.after))
        elif self._repairs == LOCAL_REPAIRS + 1:
            decoded = np.fromiter((stamp for stamp, _ in decoder.from_start()), np.int64)
            in_order = decoded[decoded == np.maximum.accumulate(decoded)]
            # Without keyframes, later calls decode just as this did, and so find the same frames.
            self._scan = dataclasses.replace(self._scan, keys=self._scan.keys[:0])
            self._keep(np.isin(stamps, in_order))
        else:
            raise RequestError("the video is damaged, or changed while it was read: it does not decode the same twice")

    def _keep(self, good: npt.NDArray[np.bool_]) -> None:
        if not good.any():
            raise RequestError(_NOTHING)
        probe, kept = self.probe, np.flatnonzero(good)
        start, end = probe.times[kept[0]], np.append(probe.times, probe.duration)[kept[-1] + 1]
        warnings = probe.warnings + (_DAMAGED,) * (_DAMAGED not in probe.warnings)
        self._scan = dataclasses.replace(self._scan, stamps=self._scan.stamps[kept])
        self.probe = VideoProbe(probe.size, probe.times[kept] - start, float(end - start), warnings=warnings)
