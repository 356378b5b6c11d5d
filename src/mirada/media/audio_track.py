"""One track of sound. It is decoded once to count its samples, since headers lie, and again for their values."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
import numpy.typing as npt
from av.container import InputContainer
from av.stream import Stream

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import AudioProbe
from mirada.media.audio_header import LOSSLESS, is_cut_off, wav_share
from mirada.media.audio_item import BLOCK, AudioItem, Block, NoSound, check_form, check_length
from mirada.media.audio_mix import Mixer, as_floats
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
from mirada.media.memory import rule_out_memory
from mirada.media.sources import Content, open_file

_COMMON = ("wav", "mp3", "flac", "ogg", "m4a", "webm", "aac", "aiff")
FORMATS = (*_COMMON, "w64", "caf", "au", "amr", "ac3", "eac3", "loas", "wv", "ape", "tta", "nistsphere", *CONTAINERS)
UNKNOWN_FORMAT = f"not audio in a known format (such as {', '.join(_COMMON)}), or its header is lost"

_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_SLACK = 0.1  # seconds by which a stamp may be off before that counts as a gap, or as an overlap
_RESTART = 1  # a stamp that goes back by more seconds than this starts a new clock

_DAMAGED = "the audio is damaged: some of it does not decode, and the rest is used"
_CUT_OFF = "the audio is cut off: its file ends too early, and what remains is used"
_UNFINISHED = "the audio is longer than its header says, and all of it is used"
_GAPS = "the audio has gaps, which are filled with silence"
_EARLY = "the sound starts before the video's first frame, and that part is left out"


class _Piece(NamedTuple):
    frame: av.AudioFrame
    shift: int
    """So many samples of silence come before it; if negative, so many of its own are left out."""


class AudioTrack(AudioItem):
    def __init__(
        self,
        content: Content,
        place: int,
        rate: int,
        limits: Limits,
        go_on: Callable[[], None],
        origin: float | None,
        start: float | None,
    ) -> None:
        """`place` counts the file's tracks of sound. On the file's clock, `origin` is the time of a video's first
        frame, which the sound then keeps to, and `start` is that of the earliest of several tracks."""
        super().__init__(go_on)
        self._content, self._place, self._limits = content, place, limits
        self._origin, self._start = origin, start
        self._warnings: dict[str, None] = {}
        self.values = 0
        """The samples in all its channels, at its own rate."""
        counts: Counter[int] = Counter()
        for frame, shift in self._pieces():
            counts[frame.sample_rate] += frame.samples + shift
            self.values += frame.samples * frame.layout.nb_channels
        if not counts:
            raise NoSound("the audio has no samples: it is empty, damaged or cut off")
        samples = math.ceil(sum(Fraction(count * rate, own) for own, count in counts.items()))
        self.probe = AudioProbe(samples, rate, tuple(self._warnings))

    def _blocks(self) -> Iterator[Block]:
        for (rate, *_), pieces in itertools.groupby(self._pieces(), _form):
            mixer = Mixer()
            held: list[npt.NDArray[Any]] = []
            length = 0
            for frame, shift in pieces:
                if held and (shift > 0 or length >= BLOCK):
                    yield Block(mixer.mix(as_floats(np.concatenate(held, axis=1))), rate)
                    held, length = [], 0
                for start in range(0, shift, BLOCK):
                    yield Block(np.zeros(min(BLOCK, shift - start), np.float32), rate)
                held.append(_by_channel(frame)[:, max(0, -shift) :])
                length += frame.samples
            yield Block(mixer.mix(as_floats(np.concatenate(held, axis=1))), rate)

    def _pieces(self) -> Iterator[_Piece]:
        with open_file(self._content, self._limits) as file:
            if (share := wav_share(file)) > 1:
                self._warnings[_UNFINISHED] = None
            options = {"ignore_length": "1"} if share > 1 else None
            with open_container(file, FORMATS, UNKNOWN_FORMAT, self._limits, options) as container:
                stream = container.streams.audio[self._place]
                seconds, values, checked = 0.0, 0, 0
                for piece, seconds in self._placed(container, self._frames(container, stream)):
                    values += piece.frame.samples * piece.frame.layout.nb_channels
                    if piece.shift > 0 or values > checked:
                        checked = values + BLOCK
                        check_length(seconds - _SLACK, values, self._limits)
                        self._go_on()
                    if piece.frame.samples + piece.shift:
                        yield piece
                check_length(seconds - _SLACK, values, self._limits)
                if seconds and _EARLY not in self._warnings and is_cut_off(container, stream, seconds, share):
                    self._warnings[_CUT_OFF] = None
                if lacks_its_end(container, self._content, self._limits):
                    self._warnings[_CUT_OFF] = None

    def _placed(self, container: InputContainer, frames: Iterator[av.AudioFrame]) -> Iterator[tuple[_Piece, float]]:
        """Each frame where a player would sound it, and the seconds up to its end."""
        longest_gap = JUMP_SECONDS if is_format(container, "mpegts", "mpeg") else math.inf
        origin, seconds, timed = self._origin, 0.0, not is_format(container, *LOSSLESS)
        for frame in frames:
            shift = 0
            if timed and (time := frame.time) is not None:
                if origin is None:
                    origin = min([time, *starts(moving_pictures(container))])
                    origin = origin if self._start is None else min(origin, self._start)
                late = time - origin - seconds
                if seconds and not -_RESTART <= late <= longest_gap:
                    origin += late
                elif not seconds or late > _SLACK or (late < -_SLACK and self._origin is not None):
                    shift = max(round(late * frame.sample_rate), -frame.samples)
                if seconds and shift > 0:
                    self._warnings[_GAPS] = None
                elif not seconds and late < -_SLACK:
                    self._warnings[_EARLY] = None
            seconds += (frame.samples + shift) / frame.sample_rate
            yield _Piece(frame, shift), seconds

    def _frames(self, container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
        """Passes over a little damage, as a player does."""
        keep_only(container, stream)
        stream.codec_context.thread_count = 1
        if is_format(container, "caf") and stream.codec_context.name in ("alac", "flac"):
            stream.codec_context.options = {"flags2": "+skip_manual"}  # else a short last packet is trimmed twice
        good = bad = 0
        form = None
        try:
            for packet in container.demux(stream):
                try:
                    frames = stream.decode(packet)
                except av.FFmpegError:
                    rule_out_memory()
                    self._warnings[_DAMAGED], bad = None, bad + 1
                    self._go_on()
                    continue
                for frame in frames:
                    if form != (form := (frame.sample_rate, frame.layout.nb_channels)):
                        check_form(*form)
                    good += 1
                    yield frame
        except READ_ERRORS:
            rule_out_memory()
            self._warnings[_DAMAGED] = None
        if bad > good > 0:
            raise RequestError("the audio is damaged: most of it does not decode")


def _form(piece: _Piece) -> tuple[int, str, int]:
    return piece.frame.sample_rate, piece.frame.format.name, piece.frame.layout.nb_channels


def _by_channel(frame: av.AudioFrame) -> npt.NDArray[Any]:
    kind, channels = _TYPES[frame.format.name.removesuffix("p")], frame.layout.nb_channels
    if frame.format.is_planar:
        return np.array([np.frombuffer(memoryview(plane), kind, frame.samples) for plane in frame.planes])
    return np.frombuffer(memoryview(frame.planes[0]), kind, frame.samples * channels).reshape(-1, channels).T


def starts(streams: Iterable[Stream]) -> list[float]:
    """In seconds on the file's clock, of those that state one."""
    return [float(s.start_time * s.time_base) for s in streams if s.start_time is not None and s.time_base]
