"""Turns the ticks of a file's clock into seconds from its first frame."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
import numpy.typing as npt

from mirada.core.errors import RequestError

NO_RATE = "the video does not state its frame rate; put it in a container such as MP4, or pass (frames, metadata)"


def seconds_of(
    stamps: npt.NDArray[np.int64], hold: int, tick: Fraction, stated: Sequence[Fraction]
) -> tuple[npt.NDArray[np.float64], float]:
    """The frames' times and the clip's duration. `hold` is the last frame's ticks, and `stated` the header's rates."""
    ticks, count = stamps.astype(np.float64) - float(stamps[0]), len(stamps)
    rate = _constant_rate(ticks, tick, stated) if count > 1 else _lone_rate(hold, tick, stated)
    if rate is not None and hold * tick * rate < 1.5:
        return np.arange(count) / float(rate), _duration(count, rate)
    last = hold or float(np.median(np.diff(ticks)))
    return ticks * tick.numerator / tick.denominator, float((ticks[-1] + last) * tick.numerator / tick.denominator)


def _lone_rate(hold: int, tick: Fraction, stated: Sequence[Fraction]) -> Fraction:
    if hold > 0:
        return _constant_rate(np.array([0.0, hold]), tick, stated) or 1 / (hold * tick)
    if not stated:
        raise RequestError(NO_RATE)
    return stated[0]


def _constant_rate(ticks: npt.NDArray[np.float64], tick: Fraction, stated: Sequence[Fraction]) -> Fraction | None:
    measured = (len(ticks) - 1) / (Fraction(max(ticks[-1], 1.0)) * tick)
    # Stamps are rounded to a tick, or to a millisecond if the clip has ever been in Matroska.
    slack = float(min(max(tick, Fraction(1, 1000)), 1 / measured / 4) / tick)
    numbers = np.arange(len(ticks))
    for rate in _likely_rates(measured, stated):
        if np.abs(ticks - numbers * float(1 / (rate * tick))).max() <= slack:
            return rate
    return None


def _likely_rates(measured: Fraction, stated: Sequence[Fraction]) -> Iterator[Fraction]:
    if measured in stated:
        yield measured
    for rate in stated:
        # Headers round too: Matroska turns 60000/1001 into 19001/317.
        yield from (usual for usual in _usual_rates(rate) if abs(usual / rate - 1) < 1e-5)
    yield from stated
    yield from _usual_rates(measured)
    yield measured


def _usual_rates(near: Fraction) -> list[Fraction]:
    rates = [Fraction(round(near)), round(near * Fraction(1001, 1000)) * Fraction(1000, 1001)]
    return sorted(filter(None, rates), key=lambda rate: abs(rate - near))


def _duration(count: int, rate: Fraction) -> float:
    """Of the floats next to the true duration, one that gives the rate back, if any does."""
    nearest = float(count / rate)
    around = (nearest, math.nextafter(nearest, 0), math.nextafter(nearest, math.inf))
    return min(around, key=lambda duration: abs(count / duration - float(rate)))
