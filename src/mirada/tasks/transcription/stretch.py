"""Finds the pauses in a recording by the loudness of its bands of frequencies, and cuts it there."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from mirada.core.media import Samples

FRAMES_PER_SECOND = 50

# These are in seconds. Loudness is smoothed over the first to find speech, and over the second to find pauses.
SYLLABLE = 0.1
PAUSE = 0.5
LONG_SILENCE = 1.0
"""A longer silence at either end of a stretch is left out, but for the margin."""
MARGIN = 0.3
SHORTEST_REST = 3.0
"""A cut leaves at least so much for the recording's last window."""
SHORTEST_STEADY = 2.0
"""A shorter stretch is never taken for steady noise."""

INAUDIBLE = 1e-9
"""This is about the power of the last bit of a 16-bit sample."""
EARLINESS_DB = 0.7
"""A cut that is a second earlier must be this much quieter, since short windows waste the encoder."""
BAND_EDGES = (4, 14, 24, 40, 60, 90)
"""The lowest frequency of each band, in steps of 50 Hz."""
STEADY_RISE = 2.2
"""In steady noise, no band rises to so many times its median power."""
PAUSE_SHARE = 0.12
"""A pause has less than this share of the mean power."""
BACKGROUND_PERCENTILE = 5
"""A band's background is this percentile of its power in a window."""
BACKGROUND_RISE = 4
"""Steady noise seldom reaches so many times the background's power."""

Power = npt.NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Stretch:
    """Samples [start, stop) of a recording."""

    recording: Samples
    rate: int
    start: int
    stop: int
    silence: float | Power = INAUDIBLE
    """The power at or below which nothing is being said, in each band."""

    @property
    def samples(self) -> Samples:
        return self.recording[self.start : self.stop]

    @property
    def seconds(self) -> float:
        return (self.stop - self.start) / self.rate

    @property
    def times(self) -> tuple[float, float]:
        return self.start / self.rate, self.stop / self.rate

    def part(self, start: float, end: float = np.inf) -> Self:
        """The part between two times, which are in seconds from this one's start. It never reaches outside."""
        first = self._sample_at(start)
        last = self._sample_at(end)
        return dataclasses.replace(self, start=first, stop=max(first, last))

    def through(self, later: Self) -> Self:
        """From this one's start to a later one's end."""
        return dataclasses.replace(self, stop=later.stop)

    def cut_at(self, time: float) -> list[Self]:
        """What comes before and after, each trimmed, unless it is all silence."""
        return [side for side in (self.part(0, time).trimmed(), self.part(time).trimmed()) if side]

    def with_own_silence(self) -> Self:
        """Silence is what stays near the background in every band. How loud anything else is has no bearing on it."""
        # Sound without pauses shows no background.
        if self.seconds < SHORTEST_STEADY or self.is_steady():
            return self
        background = np.percentile(self._bands(SYLLABLE), BACKGROUND_PERCENTILE, axis=0)
        return dataclasses.replace(self, silence=np.maximum(INAUDIBLE, BACKGROUND_RISE * background))

    def sounding_seconds(self) -> float:
        return len(self._sounding_times()) / FRAMES_PER_SECOND

    def is_steady(self) -> bool:
        """Like hum or hiss. Speech makes some band of frequencies rise, even under noise that is louder."""
        if self.seconds < SHORTEST_STEADY:
            return False
        bands = self._bands(PAUSE)
        return bool((bands.max(axis=0) < STEADY_RISE * np.median(bands, axis=0) + INAUDIBLE).all())

    def trimmed(self) -> Self | None:
        """Without a long silence at either end; None if that is all it is."""
        sounding = self._sounding_times()
        if not len(sounding):
            return None
        start = sounding[0] - MARGIN if sounding[0] > LONG_SILENCE else 0
        end = sounding[-1] + MARGIN if sounding[-1] < self.seconds - LONG_SILENCE else np.inf
        return self.part(start, end)

    def pause_between(self, earliest: float, latest: float, best: float) -> float:
        """The quietest moment, or one nearly as quiet that is nearer to `best`. All are seconds from the start."""
        power = self._power(PAUSE)
        times = (np.arange(len(power)) + 0.5) / FRAMES_PER_SECOND
        # Below this power, all pauses are as good as each other.
        floor = max(INAUDIBLE, power.max() / 1e4)
        cost = 10 * np.log10(np.maximum(power, floor)) + EARLINESS_DB * abs(times - best)
        allowed = (times >= earliest) & (times <= latest)
        return float(times[np.where(allowed, cost, np.inf).argmin()])

    def is_pause(self, time: float) -> bool:
        power = self._power(PAUSE)
        frame = min(int(time * FRAMES_PER_SECOND), len(power) - 1)
        return bool(power[frame] < PAUSE_SHARE * power.mean())

    def _sample_at(self, time: float) -> int:
        within = min(max(time, 0), self.seconds)
        return self.start + round(within * self.rate)

    def _sounding_times(self) -> npt.NDArray[np.float64]:
        return np.flatnonzero((self._bands(SYLLABLE) > self.silence).any(axis=1)) / FRAMES_PER_SECOND

    def _bands(self, smoothing: float) -> Power:
        """[frames, bands], without any constant offset."""
        frames = self._frames()
        frames = frames - frames.mean(axis=1, keepdims=True)
        taper = np.hanning(frames.shape[1])
        spectra = abs(np.fft.rfft(frames * taper)) ** 2 / (len(taper) * (taper @ taper) / 2)
        edges = [edge for edge in BAND_EDGES if edge < spectra.shape[1]]
        bands = np.add.reduceat(spectra, edges, axis=1)
        return np.stack([_smoothed(band, smoothing) for band in bands.T], axis=1)

    def _frames(self) -> Samples:
        """[frames, samples]"""
        size = self.rate // FRAMES_PER_SECOND
        samples = self.samples
        if len(samples) < size:
            return np.zeros((1, size), np.float32)
        return samples[: len(samples) // size * size].reshape(-1, size)

    def _power(self, smoothing: float) -> Power:
        """[frames], without any constant offset."""
        return _smoothed(self._frames().var(axis=1, dtype=np.float64), smoothing)


def _smoothed(power: Power, seconds: float) -> Power:
    reach = round(seconds * FRAMES_PER_SECOND / 2)
    weights = np.hanning(2 * reach + 3)[1:-1]
    return np.convolve(np.pad(power, reach, "reflect"), weights / weights.sum(), "valid")


def windows(recording: Samples, rate: int, longest: float) -> Iterator[Stretch]:
    """Cuts a recording into windows of at most `longest` seconds. Only silence lies between them."""
    rest = Stretch(recording, rate, 0, len(recording))
    while rest.seconds:
        ahead = rest.part(0, longest).with_own_silence()
        sound = ahead.trimmed()
        if sound is None:
            reached = ahead.stop
        elif sound.start > ahead.start:
            reached = sound.start
        else:
            if ahead.stop < rest.stop:
                latest = max(0.8 * longest, min(longest - PAUSE / 2, rest.seconds - SHORTEST_REST))
                ahead = ahead.part(0, ahead.pause_between(longest / 2, latest, longest))
            yield ahead.trimmed() or ahead
            reached = ahead.stop
        rest = dataclasses.replace(rest, start=reached)
