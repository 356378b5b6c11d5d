"""A video file: probed from its packets, and corrected where decoding finds less."""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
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
from mirada.media.sources import Content
from mirada.media.video_clock import NO_RATE, seconds_of
from mirada.media.video_container import Track, open_track
from mirada.media.video_decoder import Decoded, Decoder, Gap, decode
from mirada.media.video_fields import in_frames
from mirada.media.video_item import DAMAGED, ProbeChanged, VideoItem, check_duration
from mirada.media.video_picture import Display
from mirada.media.video_scan import Scan, guesses_stamps, has_no_stamps, is_raw, scan_blocks, scan_index, scan_packets

LOCAL_REPAIRS = 2
"""After so many, the whole file is decoded once, which is slow but leaves nothing to find."""

_NOTHING = "the video is damaged or cut off: no frame decodes"
_CUT_OFF = "the video is cut off: its file cannot be read to the end, and the frames up to there are used"
_TIMED_FRAMES = 16  # are decoded at the start of a file whose packets do not tell how its frames are timed
_SLOWEST_INTERLACED = 24  # frames a second


class VideoFile(VideoItem):
    """Holds no open file between calls."""

    def __init__(self, content: Content, limits: Limits, go_on: Callable[[], None]) -> None:
        self._content, self._limits, self._go_on = content, limits, go_on
        self._open_track = functools.partial(open_track, content, limits, go_on)
        self._repairs = 0
        with self._open_track() as track:
            self._lacks_end = lacks_its_end(track.container, self._content, limits)
            self._read_start(track)
            scan = scan_index(track) or scan_blocks(track, self._content)
            scan = scan and self._surveyed(track, scan)
        self._assumed = scan is not None
        self._adopt(scan or self._scan_packets())

    def frames(self, times: Sequence[float]) -> Iterator[Picture]:
        converter = VideoReformatter()
        repeats = Counter(self._scan.stamps[self._places(times)].tolist())
        with contextlib.closing(self._decoded(repeats)) as frames:
            for decoded, count in zip(frames, repeats.values(), strict=True):
                if self._display.grow_to(decoded):
                    # The survey missed this size. Seeing the other frames now saves starting again for each.
                    for later in frames:
                        self._display.grow_to(later)
                    self.probe = dataclasses.replace(self.probe, size=self._display.size)
                    raise ProbeChanged
                yield from itertools.repeat(self._display.picture(decoded, converter), count)

    def _decoded(self, stamps: Iterable[int]) -> Generator[Decoded, None, None]:
        with (
            contextlib.closing(Decoder(self._open_track, self._scan)) as decoder,
            contextlib.closing(Decoder(lambda: self._open_track(self._alpha_track), self._scan)) as alphas,
        ):
            for stamp in stamps:
                found = decoder.reach(stamp)
                if isinstance(found, Decoded) and self._alpha_track is not None:
                    alpha = alphas.reach(stamp)
                    found = found._replace(alpha=alpha.frame) if isinstance(alpha, Decoded) else alpha
                if isinstance(found, Gap):
                    self._repair(decoder, found)
                    raise ProbeChanged
                yield found

    def sound(self, rate: int, go_on: Callable[[], None]) -> AudioItem:
        if not self._has_sound:
            raise NoSound("the file has no sound")
        return AudioFile(self._content, rate, self._limits, go_on, float(int(self._scan.stamps[0]) * self._tick))

    def _read_start(self, track: Track) -> None:
        stream = track.stream
        start = decode(track, track.packets())
        first = next(start, None)
        if first is None or stream.time_base is None:
            raise RequestError(_NOTHING)
        self._display = Display(first, self._limits, track.is_format("avi"))
        self._has_palette = first.frame.format.has_palette
        self._first, self._tick = first.frame.pts, stream.time_base
        self._alpha_track = track.alpha_track()
        # For a bare stream, the container's rates are FFmpeg's default.
        rates = [stream.codec_context.framerate] if is_raw(track) else [stream.average_rate, stream.guessed_rate]
        self._rates = [Fraction(rate) for rate in rates if rate and rate > 0]
        self._raw, self._has_sound = is_raw(track), bool(track.container.streams.audio)
        if self._raw and not self._rates:
            raise RequestError(NO_RATE)
        has_fields = stream.codec_context.name == "h264" and first.frame.interlaced_frame
        stamps = [first.frame.pts]
        if has_fields or guesses_stamps(track):
            stamps += [decoded.frame.pts for decoded in itertools.islice(start, _TIMED_FRAMES)]
        self._by_order = has_no_stamps(track, stamps)
        self._period = self._frame_period([stamp for stamp in stamps if stamp is not None]) if has_fields else None

    def _frame_period(self, stamps: Sequence[int]) -> int | None:
        """In ticks. It is measured, since the header of a stream of fields may give the rate of those."""
        if self._raw:
            return round(1 / (self._rates[0] * self._tick))
        periods = np.diff(np.unique(stamps)).tolist()
        # At a variable rate, these first frames may all be slow ones, and later frames would pass for fields.
        return min(*periods, round(1 / (_SLOWEST_INTERLACED * self._tick))) if periods else None

    def _scan_packets(self) -> Scan:
        with self._open_track() as track:
            return self._surveyed(track, scan_packets(track, self._by_order))

    def _surveyed(self, track: Track, scan: Scan) -> Scan:
        """Makes room for the largest frames, since a call or a broadcast changes its size as it goes."""
        for packet in scan.survey:
            self._go_on()
            track.stream.codec_context.flush_buffers()
            for decoded in decode(track, [packet]):
                self._display.grow_to(decoded)
        return dataclasses.replace(scan, survey=())

    def _adopt(self, scan: Scan) -> None:
        # A recording may begin between keyframes, with packets that show nothing.
        first = (scan.keys[0] if len(scan.keys) else None) if scan.counted else self._first
        stamps = scan.stamps if first is None else scan.stamps[np.searchsorted(scan.stamps, first) :]
        if not len(stamps):
            raise RequestError(_NOTHING)
        # A palette comes with one packet and holds for those after it, so no later frame is a place to start.
        scan = dataclasses.replace(scan, stamps=stamps, keys=scan.keys[:0] if self._has_palette else scan.keys)
        if self._period:
            scan = in_frames(scan, self._period)
        if self._raw:
            times, duration = seconds_of(np.arange(len(scan.stamps)), 1, 1 / self._rates[0], self._rates)
        else:
            times, duration = seconds_of(scan.stamps, scan.hold, self._tick, self._rates)
        check_duration(duration, self._limits)
        self._scan = scan
        warnings = self._display.warnings + (_CUT_OFF,) * (scan.cut_off or self._lacks_end)
        self.probe = VideoProbe(self._display.size, times, duration, warnings=warnings, has_sound=self._has_sound)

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
        warnings = probe.warnings + (DAMAGED,) * (DAMAGED not in probe.warnings)
        self._scan = dataclasses.replace(self._scan, stamps=self._scan.stamps[kept])
        self.probe = dataclasses.replace(
            probe,
            size=self._display.size,
            times=probe.times[kept] - start,
            duration=float(end - start),
            warnings=warnings,
        )
