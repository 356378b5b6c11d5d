"""Leaves out what is not speech, and cuts the rest at its pauses. The detector's probabilities decide both."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from mirada.core.media import Samples

RATE = 16_000
FRAME = 512
"""The samples that the detector gives one probability."""
FRAME_SECONDS = FRAME / RATE

# Speech is a run of frames above the first probability that reaches the second.
MAYBE_SPEECH = 0.2
LIKELY_SPEECH = 0.5
SURELY_SPEECH = 0.9
"""A note or a knock seldom gets there, and even a single word nearly always does."""

# These are in seconds.
MARGIN = 0.4
"""The model hears so much on either side of speech."""
LONGEST_PAUSE = 1.5
"""A longer one is left out, but for the margins."""
LONGEST_FALSE_ALARM = 1.5
"""So much likely speech counts even if none of it is sure."""
LONGEST_DOUBT = 6.0
PAUSE = 0.4
"""Probabilities are smoothed over this to find a place to cut."""
SHORTEST_REST = 3.0
"""A cut leaves at least so much for the recording's last window."""
LONGEST_PHRASE = 7.0
SHORTEST_PHRASE = 1.5

USUALLY_SURE = 0.4
"""The detector is sure of more than this share of true speech."""
CLEAR_PAUSE = 0.05
"""Below this probability of speech, all pauses are as good as each other."""
EARLINESS = 0.3
"""A cut that is a second earlier needs so much lower log odds of speech, since short windows waste the encoder."""

# These say which of the sound that is left out deserves a warning.
FAINTEST = 1e-3
SOFTEST_VOICE = 0.03
"""As a share of the usual level of the recording's speech."""
ABOVE_BACKGROUND = 2
LEAST_UNHEARD = 1.0
"""In seconds."""

Probabilities = npt.NDArray[np.float32]
Flags = npt.NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class SpeechTrack:
    """The frames of a recording that the model is to hear, one after the other. The arrays have an entry for each."""

    recording: Samples
    frames: npt.NDArray[np.intp]
    """Their numbers in the recording. Where one is skipped, the track has a *join*."""
    probabilities: Probabilities
    is_speech: Flags
    is_filtered: bool = True

    @classmethod
    def of_speech(cls, recording: Samples, probabilities: Probabilities) -> Self:
        """`probabilities` are the detector's, one for each frame that the recording has begun."""
        is_speech = np.zeros(len(probabilities), bool)
        is_kept = np.zeros(len(probabilities), bool)
        margin = round(MARGIN / FRAME_SECONDS)
        for runs in _passages(probabilities):
            for start, stop in runs:
                is_speech[start:stop] = True
            is_kept[max(0, runs[0][0] - margin) : runs[-1][1] + margin] = True
        return cls(recording, np.flatnonzero(is_kept), probabilities[is_kept], is_speech[is_kept])

    @classmethod
    def of_all(cls, recording: Samples, probabilities: Probabilities) -> Self:
        """All sound counts as speech, and the probabilities only say where to cut."""
        count = len(probabilities)
        return cls(recording, np.arange(count), probabilities, np.ones(count, bool), is_filtered=False)

    def whole(self) -> "Stretch":
        # The recording may end within its last frame.
        missing = max(0, (int(self.frames[-1]) + 1) * FRAME - len(self.recording)) if len(self.frames) else 0
        return Stretch(self, 0, len(self.frames) * FRAME - missing)

    def unheard(self) -> list[tuple[float, float]]:
        """The times of the sound that is left out although it might be a voice, unlike silence, hiss and hum."""
        sound = self.recording[: len(self.recording) // FRAME * FRAME].reshape(-1, FRAME)
        # A deviation needs a copy of its samples, so it is taken of a few at a time.
        levels = np.concatenate([part.std(axis=1) for part in np.array_split(sound, len(sound) // 1024 + 1)])
        is_whole = self.frames < len(levels)
        spoken = levels[self.frames[is_whole & self.is_speech]]
        least = max(FAINTEST, SOFTEST_VOICE * float(np.median(spoken))) if len(spoken) else FAINTEST
        is_left_out = np.ones(len(levels), bool)
        is_left_out[self.frames[is_whole]] = False
        times = []
        for start, stop in _runs(is_left_out):
            gap = levels[start:stop]
            loud = start + np.flatnonzero(gap > max(least, ABOVE_BACKGROUND * np.quantile(gap, 0.1)))
            if len(loud) * FRAME_SECONDS >= LEAST_UNHEARD:
                times.append((int(loud[0]) * FRAME_SECONDS, int(loud[-1] + 1) * FRAME_SECONDS))
        return times

    def in_recording(self, sample: int) -> int:
        frame, within = divmod(sample, FRAME)
        return int(self.frames[frame]) * FRAME + within


@dataclass(frozen=True, eq=False)
class Stretch:
    """Samples [start, stop) of a track. Its methods count seconds from its start, as the model does."""

    track: SpeechTrack
    start: int
    stop: int

    @property
    def samples(self) -> Samples:
        parts = [self.track.recording[slice(*piece._bounds)] for piece in self.pieces()]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @property
    def seconds(self) -> float:
        return (self.stop - self.start) / RATE

    @property
    def times(self) -> tuple[float, float]:
        """Its start and end in the recording. If it has a join, they are more than `seconds` apart."""
        start, stop = self._bounds
        return start / RATE, stop / RATE

    def part(self, start: float, end: float = np.inf) -> Self:
        """The part between two times. It never reaches outside."""
        first = self._sample_at(start)
        last = self._sample_at(end)
        return dataclasses.replace(self, start=first, stop=max(first, last))

    def through(self, later: Self) -> Self:
        """From this one's start to a later one's end."""
        return dataclasses.replace(self, stop=later.stop)

    def pieces(self) -> list[Self]:
        """Its parts between joins."""
        joins = np.flatnonzero(np.diff(self.track.frames[self._frames]) > 1) + self._frames.start + 1
        edges = [self.start, *(FRAME * joins).tolist(), self.stop]
        return [dataclasses.replace(self, start=start, stop=stop) for start, stop in itertools.pairwise(edges)]

    def speech(self) -> list[Self]:
        """Its parts that are speech."""
        runs = []
        for piece in self.pieces() if self.seconds else []:
            for first, last in _runs(self.track.is_speech[piece._frames]):
                start = max(piece.start, (piece._frames.start + first) * FRAME)
                stop = min(piece.stop, (piece._frames.start + last) * FRAME)
                runs.append(dataclasses.replace(self, start=start, stop=stop))
        return runs

    def speech_seconds(self) -> float:
        return sum(run.seconds for run in self.speech())

    def is_false_alarm(self) -> bool:
        """Whether the detector would not have taken it for speech, were there none beside it."""
        return self.track.is_filtered and _is_false_alarm(self.track.probabilities[self._frames])

    def is_doubtful(self) -> bool:
        """Whether it has little speech, and the detector is unsure of most of that, as of a melody like a voice."""
        probabilities = self.track.probabilities[self._frames][self.track.is_speech[self._frames]]
        is_unsure = np.count_nonzero(probabilities > SURELY_SPEECH) < USUALLY_SURE * len(probabilities)
        return self.track.is_filtered and bool(is_unsure) and self.speech_seconds() <= LONGEST_DOUBT

    def trimmed(self, margin: float = MARGIN) -> Self | None:
        """From its first speech to its last, with a margin. None if it has none."""
        runs = self.speech()
        if not runs:
            return None
        reach = round(margin * RATE)
        start = max(self.start, runs[0].start - reach)
        return dataclasses.replace(self, start=start, stop=min(self.stop, runs[-1].stop + reach))

    def cut_at(self, time: float) -> list[Self]:
        """What comes before and after, each trimmed, unless it has no speech."""
        return [side for side in (self.part(0, time).trimmed(), self.part(time).trimmed()) if side]

    def pause_between(self, earliest: float, latest: float, best: float) -> float:
        """The moment that is least like speech, or one nearly as good that is nearer to `best`."""
        probabilities = self.track.probabilities[self._frames].clip(CLEAR_PAUSE, 1 - 1e-4)
        reach = round(PAUSE / FRAME_SECONDS / 2)
        weights = np.hanning(2 * reach + 3)[1:-1]
        log_odds = np.pad(np.log(probabilities / (1 - probabilities)), reach, "edge")
        times = (np.arange(self._frames.start, self._frames.stop) + 0.5) * FRAME_SECONDS - self.start / RATE
        cost = np.convolve(log_odds, weights / weights.sum(), "valid") + EARLINESS * abs(times - best)
        allowed = (times >= earliest) & (times <= latest)
        return float(times[np.where(allowed, cost, np.inf).argmin()])

    def is_pause(self, time: float) -> bool:
        frame = min(self._sample_at(time), self.stop - 1) // FRAME
        return bool(self.track.probabilities[frame] < LIKELY_SPEECH)

    @property
    def _frames(self) -> slice:
        """Those of the track that it touches."""
        return slice(self.start // FRAME, math.ceil(self.stop / FRAME))

    @property
    def _bounds(self) -> tuple[int, int]:
        """Its first sample in the recording, and the one after its last."""
        stop = self.track.in_recording(self.stop - 1) + 1 if self.stop else self.track.in_recording(0)
        return self.track.in_recording(self.start) if self.seconds else stop, stop

    def _sample_at(self, time: float) -> int:
        within = min(max(time, 0), self.seconds)
        return self.start + round(within * RATE)


def _passages(probabilities: Probabilities) -> list[list[list[int]]]:
    """The runs of speech, in groups that have no long pause."""
    passages: list[list[list[int]]] = []
    for start, stop in _runs(probabilities > MAYBE_SPEECH):
        if probabilities[start:stop].max() > LIKELY_SPEECH:
            if not passages or (start - passages[-1][-1][1]) * FRAME_SECONDS > LONGEST_PAUSE:
                passages.append([])
            passages[-1].append([start, stop])
    return [runs for runs in passages if not _is_false_alarm(probabilities[runs[0][0] : runs[-1][1]])]


def _is_false_alarm(probabilities: Probabilities) -> bool:
    likely_seconds = np.count_nonzero(probabilities > LIKELY_SPEECH) * FRAME_SECONDS
    return bool(probabilities.max() <= SURELY_SPEECH and likely_seconds <= LONGEST_FALSE_ALARM)


def _runs(flags: Flags) -> list[list[int]]:
    """The start and stop of each run that is true."""
    runs: list[list[int]] = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    return runs


def windows(rest: Stretch, longest: float) -> Iterator[Stretch]:
    """Cuts a stretch into windows of at most `longest` seconds. No speech lies between them."""
    while rest.seconds:
        ahead = rest.part(0, longest)
        if ahead.stop < rest.stop:
            latest = max(0.8 * longest, min(longest - PAUSE / 2, rest.seconds - SHORTEST_REST))
            ahead = ahead.part(0, ahead.pause_between(longest / 2, latest, longest))
        if window := ahead.trimmed():
            yield window
        rest = dataclasses.replace(rest, start=ahead.stop)


def between_pauses(window: Stretch) -> list[Stretch]:
    """Cuts a window to the length of subtitles, as far as it has pauses, for a model that tells no times."""
    if window.seconds > LONGEST_PHRASE:
        time = window.pause_between(SHORTEST_PHRASE, window.seconds - SHORTEST_PHRASE, window.seconds / 2)
        if window.is_pause(time):
            return [phrase for side in window.cut_at(time) for phrase in between_pauses(side)]
    return [window]
