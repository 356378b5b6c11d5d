"""One track of sound. It is decoded once to count its samples, since headers lie, and again for their values."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
import numpy.typing as npt
from av.container import InputContainer
from av.stream import Stream

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe
from mirada.media.audio.header import LOSSLESS, is_cut_off, wav_share
from mirada.media.audio.item import BLOCK_SAMPLES, AudioItem, NoSound, SampleBlock, check_format, check_length
from mirada.media.audio.mix import Downmix, as_floats
from mirada.media.cancelling import CheckCancelled
from mirada.media.containers import (
    CONTAINERS,
    JUMP_SECONDS,
    READ_ERRORS,
    is_format,
    keep_only,
    lacks_its_end,
    moving_pictures,
    open_container,
)
from mirada.media.fetch.sources import Content, open_file
from mirada.media.memory import rule_out_memory

_COMMON = ("wav", "mp3", "flac", "ogg", "m4a", "webm", "aac", "aiff")
FORMATS = (*_COMMON, "w64", "caf", "au", "amr", "ac3", "eac3", "loas", "wv", "ape", "tta", "nistsphere", *CONTAINERS)
UNKNOWN_FORMAT = f"not audio in a known format (such as {', '.join(_COMMON)}), or its header is lost"

_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_SLACK_SECONDS = 0.1  # A frame's time may be off by so much before that counts as a gap, or as an overlap.
_RESTART_SECONDS = 1  # A time that goes back by more than this starts a new clock.

DAMAGED = "the audio is damaged: some of it does not decode, and the rest is used"
_CUT_OFF = "the audio is cut off: its file ends too early, and what remains is used"
_UNFINISHED = "the audio is longer than its header says, and all of it is used"
_GAPS = "the audio has gaps, which are filled with silence"
_EARLY = "the sound start_times before the video's first frame, and that part is left out"


class _PlacedFrame(NamedTuple):
    frame: av.AudioFrame
    shift: int
    """So many samples of silence come before it; if negative, so many of its own are left out."""
    end: float
    """The seconds from the start of the sound to the end of this frame."""


class AudioTrack(AudioItem):
    def __init__(
        self,
        content: Content,
        number: int,
        rate: int,
        limits: Limits,
        check_cancelled: CheckCancelled,
        first_frame_time: float | None,
        common_start: float | None,
    ) -> None:
        """`number` counts the file's tracks of sound, from 0. The last two are seconds on the file's clock.

        `first_frame_time` is that of a video whose clock the sound keeps to. `common_start` is the start of the
        earliest of several tracks.
        """
        super().__init__(check_cancelled)
        self._content = content
        self._number = number
        self._limits = limits
        self._first_frame_time = first_frame_time
        self._common_start = common_start
        self._warnings: list[str] = []
        self.stored_samples = 0
        """The samples in all its channels, at its own rate."""
        samples_by_rate: Counter[int] = Counter()
        for frame, shift, _ in self._read():
            samples_by_rate[frame.sample_rate] += frame.samples + shift
            self.stored_samples += frame.samples * frame.layout.nb_channels
        if not samples_by_rate:
            raise NoSound("the audio has no samples: it is empty, damaged or cut off")
        seconds = sum(Fraction(count, own_rate) for own_rate, count in samples_by_rate.items())
        self.probe = AudioProbe(math.ceil(seconds * rate), rate, tuple(self._warnings))

    def blocks(self) -> Iterator[SampleBlock]:
        for (rate, _, _), frames in itertools.groupby(self._read(), _sample_format):
            downmix = Downmix()
            held: list[npt.NDArray[Any]] = []
            held_samples = 0
            for frame, shift, _ in frames:
                if held and (shift > 0 or held_samples >= BLOCK_SAMPLES):
                    yield _mixed(held, downmix, rate)
                    held = []
                    held_samples = 0
                for start in range(0, shift, BLOCK_SAMPLES):
                    yield SampleBlock(np.zeros(min(BLOCK_SAMPLES, shift - start), np.float32), rate)
                held.append(by_channel(frame)[:, max(0, -shift) :])
                held_samples += frame.samples
            yield _mixed(held, downmix, rate)

    def _read(self) -> Iterator[_PlacedFrame]:
        """One pass over the file."""
        with open_file(self._content, self._limits) as file:
            share = wav_share(file)
            options = None
            if share > 1:
                self._warn(_UNFINISHED)
                options = {"ignore_length": "1"}
            with open_container(file, FORMATS, UNKNOWN_FORMAT, self._limits, options) as container:
                stream = container.streams.audio[self._number]
                seconds = 0.0
                stored_samples = 0
                next_check = 0
                for placed in self._place(container, self._decode(container, stream)):
                    seconds = placed.end
                    stored_samples += placed.frame.samples * placed.frame.layout.nb_channels
                    if placed.shift > 0 or stored_samples > next_check:
                        next_check = stored_samples + BLOCK_SAMPLES
                        check_length(seconds - _SLACK_SECONDS, stored_samples, self._limits)
                        self._check_cancelled()
                    if placed.frame.samples + placed.shift:
                        yield placed
                check_length(seconds - _SLACK_SECONDS, stored_samples, self._limits)
                # Sound whose start was left out is shorter than its header says, though nothing is missing.
                if seconds and _EARLY not in self._warnings and is_cut_off(container, stream, seconds, share):
                    self._warn(_CUT_OFF)
                if lacks_its_end(container, self._content, self._limits):
                    self._warn(_CUT_OFF)

    def _place(self, container: InputContainer, frames: Iterator[av.AudioFrame]) -> Iterator[_PlacedFrame]:
        """Puts each frame where a player would sound it."""
        longest_gap = JUMP_SECONDS if is_format(container, "mpegts", "mpeg") else math.inf
        follows_times = not is_format(container, *LOSSLESS)
        keeps_to_video = self._first_frame_time is not None
        origin = self._first_frame_time
        seconds = 0.0
        for frame in frames:
            shift = 0
            time = frame.time if follows_times else None
            if time is not None:
                if origin is None:
                    origin = self._origin(container, time)
                late = time - origin - seconds
                is_first = not seconds
                if not is_first and not -_RESTART_SECONDS <= late <= longest_gap:
                    origin += late  # The clock has started anew.
                elif is_first or late > _SLACK_SECONDS or (late < -_SLACK_SECONDS and keeps_to_video):
                    shift = max(round(late * frame.sample_rate), -frame.samples)
                if not is_first and shift > 0:
                    self._warn(_GAPS)
                elif is_first and late < -_SLACK_SECONDS:
                    self._warn(_EARLY)
            seconds += (frame.samples + shift) / frame.sample_rate
            yield _PlacedFrame(frame, shift, seconds)

    def _origin(self, container: InputContainer, first_time: float) -> float:
        """Where a player's clock would start: with this track, the pictures or another track, whichever is first."""
        times = [first_time, *start_times(moving_pictures(container))]
        if self._common_start is not None:
            times.append(self._common_start)
        return min(times)

    def _decode(self, container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
        """Passes over a little damage, as a player does."""
        keep_only(container, stream)
        stream.codec_context.thread_count = 1
        if is_format(container, "caf") and stream.codec_context.name in ("alac", "flac"):
            stream.codec_context.options = {"flags2": "+skip_manual"}  # Otherwise a short last packet is trimmed twice.
        good_frames = 0
        bad_packets = 0
        checked_format = None
        try:
            for packet in container.demux(stream):
                try:
                    frames = stream.decode(packet)
                except av.FFmpegError:
                    rule_out_memory()
                    self._warn(DAMAGED)
                    bad_packets += 1
                    self._check_cancelled()
                    continue
                for frame in frames:
                    rate_and_channels = frame.sample_rate, frame.layout.nb_channels
                    if rate_and_channels != checked_format:
                        check_format(*rate_and_channels)
                        checked_format = rate_and_channels
                    good_frames += 1
                    yield frame
        except READ_ERRORS:
            rule_out_memory()
            self._warn(DAMAGED)
        if bad_packets > good_frames > 0:
            raise RequestError("the audio is damaged: most of it does not decode")

    def _warn(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.append(warning)


def _sample_format(placed: _PlacedFrame) -> tuple[int, str, int]:
    return placed.frame.sample_rate, placed.frame.format.name, placed.frame.layout.nb_channels


def _mixed(pieces: list[npt.NDArray[Any]], downmix: Downmix, rate: int) -> SampleBlock:
    """Each piece is [channels, samples]."""
    return SampleBlock(downmix.mix(as_floats(np.concatenate(pieces, axis=1))), rate)


def by_channel(frame: av.AudioFrame) -> npt.NDArray[Any]:
    """[channels, samples]"""
    dtype = _DTYPES[frame.format.name.removesuffix("p")]
    channels = frame.layout.nb_channels
    if frame.format.is_planar:
        return np.array([np.frombuffer(memoryview(plane), dtype, frame.samples) for plane in frame.planes])
    return np.frombuffer(memoryview(frame.planes[0]), dtype, frame.samples * channels).reshape(-1, channels).T


def start_times(streams: Iterable[Stream]) -> list[float]:
    """In seconds on the file's clock, of the streams that state one."""
    return [
        float(stream.start_time * stream.time_base)
        for stream in streams
        if stream.start_time is not None and stream.time_base
    ]
