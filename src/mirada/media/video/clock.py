"""Turns the ticks of a file's clock into seconds from its first frame."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
import numpy.typing as npt

from mirada.core.errors import RequestError

NO_RATE = "the video does not state its frame rate; put it in a container such as MP4, or pass (frames, metadata)"


def frame_times(
    pts: npt.NDArray[np.int64], last_ticks: int, time_base: Fraction, stated_rates: Sequence[Fraction]
) -> tuple[npt.NDArray[np.float64], float]:
    """The frames' times, [frames], and the clip's duration. `pts` is [frames], and the last one lasts `last_ticks`.

    Frames at a constant rate get the exact times of that rate, without the rounding of the file's clock.
    """
    count = len(pts)
    ticks = pts.astype(np.float64) - float(pts[0])
    if count > 1:
        rate = _constant_rate(ticks, time_base, stated_rates)
    else:
        rate = _rate_of_one_frame(last_ticks, time_base, stated_rates)
    # A last frame that stays much longer than the others makes the rate a variable one.
    if rate is not None and last_ticks * time_base * rate < 1.5:
        return np.arange(count) / float(rate), _duration(count, rate)
    end = ticks[-1] + (last_ticks or float(np.median(np.diff(ticks))))
    times = ticks * time_base.numerator / time_base.denominator
    return times, float(end * time_base.numerator / time_base.denominator)


def _rate_of_one_frame(ticks: int, time_base: Fraction, stated_rates: Sequence[Fraction]) -> Fraction:
    if ticks > 0:
        return _constant_rate(np.array([0.0, ticks]), time_base, stated_rates) or 1 / (ticks * time_base)
    if not stated_rates:
        raise RequestError(NO_RATE)
    return stated_rates[0]


def _constant_rate(
    ticks: npt.NDArray[np.float64], time_base: Fraction, stated_rates: Sequence[Fraction]
) -> Fraction | None:
    """The likeliest rate that explains every time in `ticks`, which is [frames] and starts at 0."""
    measured = (len(ticks) - 1) / (Fraction(max(ticks[-1], 1.0)) * time_base)
    # Times are rounded to a tick, or to a millisecond if the clip has ever been in Matroska.
    rounding = max(time_base, Fraction(1, 1000))
    quarter_of_a_frame = 1 / measured / 4
    tolerance = float(min(rounding, quarter_of_a_frame) / time_base)
    numbers = np.arange(len(ticks))
    for rate in _likely_rates(measured, stated_rates):
        expected = numbers * float(1 / (rate * time_base))
        if np.abs(ticks - expected).max() <= tolerance:
            return rate
    return None


def _likely_rates(measured: Fraction, stated_rates: Sequence[Fraction]) -> Iterator[Fraction]:
    if measured in stated_rates:
        yield measured
    for rate in stated_rates:
        # Headers round too: Matroska turns 60000/1001 into 19001/317.
        yield from (usual for usual in _usual_rates(rate) if abs(usual / rate - 1) < 1e-5)
    yield from stated_rates
    yield from _usual_rates(measured)
    yield measured


def _usual_rates(near: Fraction) -> list[Fraction]:
    """The nearest whole rate, and the nearest of NTSC's kind, such as 29.97. The closer one comes first."""
    whole = Fraction(round(near))
    ntsc = round(near * Fraction(1001, 1000)) * Fraction(1000, 1001)
    return sorted((rate for rate in (whole, ntsc) if rate), key=lambda rate: abs(rate - near))


def _duration(count: int, rate: Fraction) -> float:
    """Of the floats next to the true duration, one that gives the rate back, if any does."""
    nearest = float(count / rate)
    around = (nearest, math.nextafter(nearest, 0), math.nextafter(nearest, math.inf))
    return min(around, key=lambda duration: abs(count / duration - float(rate)))
