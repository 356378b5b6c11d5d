"""A video file. It is probed from its packets, and the probe is corrected where decoding finds otherwise."""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.media import VideoProbe
from mirada.media.audio.file import AudioFile
from mirada.media.audio.item import AudioItem, NoSound
from mirada.media.cancelling import CheckCancelled
from mirada.media.containers import lacks_its_end
from mirada.media.fetch.sources import Content
from mirada.media.image.item import Picture
from mirada.media.video.clock import frame_times
from mirada.media.video.container import VideoTrack, open_track
from mirada.media.video.decoder import DecodedFrame, FrameDecoder, Gap, decode
from mirada.media.video.display.fields import without_second_fields
from mirada.media.video.display.picture import Converters, Display
from mirada.media.video.item import DAMAGED, ProbeChanged, VideoItem, check_duration
from mirada.media.video.scan import Scan, scan_matroska_blocks, scan_mp4_index, scan_packets
from mirada.media.video.stream_info import read_stream_info

LOCAL_REPAIRS = 2
"""After so many gaps, the whole file is decoded once, which is slow but leaves no gap to find."""

_NOTHING_DECODES = "the video is damaged or cut off: no frame decodes"
_CUT_OFF = "the video is cut off: its file cannot be read to the end, and the frames up to there are used"


class VideoFile(VideoItem):
    """It holds no open file between calls."""

    # ---- Probing

    def __init__(self, content: Content, limits: Limits, check_cancelled: CheckCancelled) -> None:
        self._content = content
        self._limits = limits
        self._check_cancelled = check_cancelled
        self._open_track = functools.partial(open_track, content, limits, check_cancelled)
        self._repairs = 0
        with self._open_track() as track:
            self._lacks_end = lacks_its_end(track.container, content, limits)
            self._read_start(track)
            quick_scan = scan_mp4_index(track) or scan_matroska_blocks(track, content)
            if quick_scan:
                quick_scan = self._fit_display(track, quick_scan)
        self._scan_is_quick = quick_scan is not None
        self._set_probe(quick_scan or self._scan_all_packets())

    def _read_start(self, track: VideoTrack) -> None:
        frames = decode(track, track.packets())
        first = next(frames, None)
        if first is None or track.stream.time_base is None:
            raise RequestError(_NOTHING_DECODES)
        self._display = Display(first, self._limits, alpha_may_be_unused=track.is_format("avi"))
        self._stream = read_stream_info(track, track.stream.time_base, first, frames)

    def _scan_all_packets(self) -> Scan:
        with self._open_track() as track:
            return self._fit_display(track, scan_packets(track, self._stream.by_order))

    def _fit_display(self, track: VideoTrack, scan: Scan) -> Scan:
        """Makes the display as large as the sampled keyframes, since a call or a broadcast changes size as it goes.

        The scan comes back without those packets, so that they are not kept alive.
        """
        for packet in scan.samples:
            self._check_cancelled()
            track.stream.codec_context.flush_buffers()
            for decoded in decode(track, [packet]):
                self._display.grow_to(decoded)
        return dataclasses.replace(scan, samples=())

    def _set_probe(self, scan: Scan) -> None:
        stream = self._stream
        scan = self._from_first_frame(scan)
        if stream.has_palette:
            # A palette comes with one packet and holds for those after it, so no later frame is a place to start.
            scan = scan.without_keyframes()
        if stream.frame_ticks:
            scan = without_second_fields(scan, stream.frame_ticks)
        if stream.is_bare:
            times, duration = frame_times(np.arange(len(scan.pts)), 1, 1 / stream.rates[0], stream.rates)
        else:
            times, duration = frame_times(scan.pts, scan.last_ticks, stream.time_base, stream.rates)
        check_duration(duration, self._limits)
        warnings = self._display.warnings
        if scan.cut_off or self._lacks_end:
            warnings += (_CUT_OFF,)
        self._scan = scan
        self.probe = VideoProbe(self._display.size, times, duration, warnings=warnings, has_sound=stream.has_sound)

    def _from_first_frame(self, scan: Scan) -> Scan:
        """A recording may begin between keyframes, with packets that show nothing."""
        first = self._stream.first_pts
        if scan.by_order:
            first = scan.keyframes[0] if len(scan.keyframes) else None
        pts = scan.pts if first is None else scan.pts[np.searchsorted(scan.pts, first) :]
        if not len(pts):
            raise RequestError(_NOTHING_DECODES)
        return dataclasses.replace(scan, pts=pts)

    # ---- Decoding

    def frames(self, times: Sequence[float]) -> Iterator[Picture]:
        converters = Converters()
        shown: tuple[DecodedFrame, Picture] | None = None
        repeats = Counter(self._scan.pts[self._frame_indices(times)].tolist())
        with contextlib.closing(self._decode(repeats)) as frames:
            for decoded, count in zip(frames, repeats.values(), strict=True):
                if self._display.grow_to(decoded):
                    # The sampled keyframes missed this size. Seeing the other frames now saves a new plan for each.
                    for later in frames:
                        self._display.grow_to(later)
                    self.probe = dataclasses.replace(self.probe, size=self._display.size)
                    raise ProbeChanged
                # A frame that stays on screen keeps its picture, since two threads cannot convert it at once.
                if shown is None or shown[0] is not decoded:
                    shown = decoded, self._display.picture(decoded, converters)
                yield from itertools.repeat(shown[1], count)

    def sound(self, rate: int, check_cancelled: CheckCancelled) -> AudioItem:
        if not self._stream.has_sound:
            raise NoSound("the file has no sound")
        first_frame_time = float(int(self._scan.pts[0]) * self._stream.time_base)
        return AudioFile(self._content, rate, self._limits, check_cancelled, first_frame_time)

    def _decode(self, wanted_pts: Iterable[int]) -> Generator[DecodedFrame, None, None]:
        alpha_track = self._stream.alpha_track
        colours = FrameDecoder(self._open_track, self._scan)
        alphas = FrameDecoder(functools.partial(self._open_track, alpha_track), self._scan)
        with contextlib.closing(colours), contextlib.closing(alphas):
            for pts in wanted_pts:
                found = colours.frame_at(pts)
                if isinstance(found, DecodedFrame) and alpha_track is not None:
                    alpha = alphas.frame_at(pts)
                    found = found._replace(alpha=alpha.frame) if isinstance(alpha, DecodedFrame) else alpha
                if isinstance(found, Gap):
                    self._correct_probe(colours, found)
                    raise ProbeChanged
                yield found

    # ---- Correcting the probe

    def _correct_probe(self, decoder: FrameDecoder, gap: Gap) -> None:
        """Each call tries harder than the one before, so that a caller plans again only a few times."""
        if self._scan_is_quick:
            self._scan_is_quick = False
            assumed = self._scan.pts
            self._set_probe(self._scan_all_packets())
            if not np.array_equal(assumed, self._scan.pts):
                return
        self._repairs += 1
        pts = self._scan.pts
        if self._repairs <= LOCAL_REPAIRS:
            self._keep_frames((pts <= gap.before) | (pts >= gap.after))
        elif self._repairs == LOCAL_REPAIRS + 1:
            decoded = np.fromiter((found for found, _ in decoder.from_start()), np.int64)
            in_order = decoded[decoded == np.maximum.accumulate(decoded)]
            # Without keyframes, later calls decode just as this did, and so find the same frames.
            self._scan = self._scan.without_keyframes()
            self._keep_frames(np.isin(pts, in_order))
        else:
            raise RequestError("the video is damaged, or changed while it was read: it does not decode the same twice")

    def _keep_frames(self, good: npt.NDArray[np.bool_]) -> None:
        """`good` is [frames]. The clip then runs from its first good frame to the end of its last."""
        if not good.any():
            raise RequestError(_NOTHING_DECODES)
        probe = self.probe
        kept = np.flatnonzero(good)
        start = probe.times[kept[0]]
        end = np.append(probe.times, probe.duration)[kept[-1] + 1]
        self._scan = dataclasses.replace(self._scan, pts=self._scan.pts[kept])
        self.probe = dataclasses.replace(
            probe,
            size=self._display.size,
            times=probe.times[kept] - start,
            duration=float(end - start),
            warnings=probe.warnings if DAMAGED in probe.warnings else (*probe.warnings, DAMAGED),
        )
