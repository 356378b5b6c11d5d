"""Which frames of a video a model sees. A family picks places on an even grid; the frames are those on screen then."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from mirada.checkpoint.config import Config
from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import VideoProbe

MOST_FRAMES = 100_000
MOST_FPS = 1000
_MORE_THAN_A_GROUP = 128  # A family may pick frames in whole groups, but none in groups this large.
_SHORTEST_SECONDS = 1e-9  # Metadata may end a video at its first frame.
_JITTER_SECONDS = 0.0011  # Some containers round times to milliseconds.

Indices = npt.NDArray[np.intp]


@dataclass(frozen=True)
class FrameOptions:
    fps: float
    min_frames: int
    max_frames: int
    num_frames: int | None = None
    """Wins over `fps`."""
    do_sample_frames: bool | None = None
    start: float = 0
    end: float = math.inf
    """In seconds: the part of the video that is looked at."""
    asked: bool = False
    """Whether the user, not the checkpoint, chose a rate or a number."""
    fps_asked: bool = False
    """Whether the user chose `fps`, and has given no number of frames since."""

    NAMES = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "start", "end")

    @classmethod
    def read(cls, processor: Config, fps: float, min_frames: int, max_frames: int) -> Self:
        """From a checkpoint's video processor, given the family's defaults."""
        fps = processor.number("fps", fps)
        processor.require(0 < fps <= MOST_FPS, "fps", f"above 0 and at most {MOST_FPS}")
        return cls(
            fps=fps,
            num_frames=processor.count("num_frames") if "num_frames" in processor else None,
            min_frames=processor.count("min_frames", min_frames),
            max_frames=processor.count("max_frames", max_frames),
        )

    def override(self, given: Mapping[str, Any]) -> Self:
        """Takes its own names from `given`. A rate replaces an earlier number of frames, and the reverse;
        either replaces an earlier wish for all frames."""
        changes = {name: given[name] for name in self.NAMES if name in given}
        _check_options(changes)
        if "fps" in given:
            changes |= {"num_frames": None, "fps_asked": True}
        if "num_frames" in given:
            changes["fps_asked"] = False
            changes.setdefault("max_frames", max(self.max_frames, given["num_frames"]))
        if "fps" in given or "num_frames" in given or "max_frames" in given:
            changes["asked"] = True
            if self.do_sample_frames is False:
                changes.setdefault("do_sample_frames", None)
        return dataclasses.replace(self, **changes)


def _check_options(given: Mapping[str, Any]) -> None:
    if "fps" in given and "num_frames" in given:
        raise RequestError("give fps or num_frames, not both; to cap a rate, give fps and max_frames", "fps")
    for name, value in given.items():
        if name == "fps":
            check.positive(name, value, MOST_FPS)
        elif name in ("start", "end"):
            check.number(name, value, 0)
        elif name == "do_sample_frames":
            check.flag(name, value)
        else:
            check.integer(name, value, 1, MOST_FRAMES)


Picker = Callable[[int, float, FrameOptions], Sequence[int]]
"""From a video's number of frames and its rate, the indices to keep, as the reference would for a constant rate."""


@dataclass(frozen=True)
class Frames:
    times: tuple[float, ...]
    rate: float
    """Frames kept per second of the video."""
    warnings: tuple[str, ...]


def choose_frames(probe: VideoProbe, options: FrameOptions, picker: Picker) -> Frames:
    """A file is sampled. Frames that are given one by one are all kept, unless the metadata or the user says so."""
    probe = _part_of(probe, options.start, options.end)
    seconds = max(probe.duration - probe.start, _SHORTEST_SECONDS)
    times = probe.times
    warnings = probe.warnings
    if _should_sample(probe, options):
        times = times[_sample(probe, options, picker)]
        warnings += _sampling_warnings(probe, options, picker, len(times), seconds)
    elif options.asked:
        warnings += ("do_sample_frames is false, so all frames are used, whatever fps and the frame counts say",)
    if len(times) > MOST_FRAMES:
        raise RequestError(f"{len(times)} frames are more than the limit of {MOST_FRAMES}; give fps or num_frames")
    return Frames(tuple(times.tolist()), len(times) / seconds, warnings)


def stated_rate(rate: float) -> float:
    """A rate that came out of a division, without that division's error."""
    return float(Fraction(rate).limit_denominator(10**6))


def _should_sample(probe: VideoProbe, options: FrameOptions) -> bool:
    if options.do_sample_frames is not None:
        return options.do_sample_frames
    if probe.sampled is not None:
        return not probe.sampled
    return options.asked


def _part_of(probe: VideoProbe, start: float, end: float) -> VideoProbe:
    """The frames that appear from `start` up to `end`, at their own times; if none does, the one on screen."""
    if start == 0 and end >= probe.duration:
        return probe
    check.that(start < end, "start", f"before end, {end:g}", start)
    check.that(start < probe.duration, "start", f"before the end of the clip, at {probe.duration:g} seconds", start)
    first, last = np.searchsorted(probe.times, [start - _SHORTEST_SECONDS, end - _SHORTEST_SECONDS]).tolist()
    check.that(last > 0, "end", f"after the first frame, at {probe.times[0]:g} seconds", end)
    times = probe.times[min(first, last - 1) : last]
    until = float(probe.times[last]) if last < len(probe.times) else probe.duration
    return dataclasses.replace(probe, times=times, start=float(times[0]), duration=until)


def _sample(probe: VideoProbe, options: FrameOptions, picker: Picker) -> Indices:
    """In a file, a frame lasts until the next. Frames that were picked unevenly, or from a part of a video, say
    nothing of the time between and after them, so none stands in for another."""
    times = probe.times
    total = len(times)
    span = max(probe.duration - float(times[0]), _SHORTEST_SECONDS)
    uneven = probe.given and np.abs(times - times[0] - np.arange(total) * span / total).max() > _JITTER_SECONDS
    if uneven:
        span = min(span, float(times[-1] - times[0]) * total / (total - 1)) or span
    rate = stated_rate(total / span)
    if uneven and not options.num_frames and rate <= options.fps and total <= options.max_frames:
        return np.arange(total)
    interval = span / total
    moments = times[0] + np.asarray(picker(total, rate, options)) * interval + min(_JITTER_SECONDS, interval / 2)
    indices: Indices = np.searchsorted(times, moments, side="right") - 1
    return _without_repeats(indices, total) if uneven else indices


def _without_repeats(indices: Indices, total: int) -> Indices:
    """A repeat moves on to the next of the `total` frames, leaving enough for those after it."""
    order = np.arange(len(indices))
    moved: Indices = np.minimum(np.maximum.accumulate(indices - order), total - len(indices)) + order
    return moved


def _sampling_warnings(
    probe: VideoProbe, options: FrameOptions, picker: Picker, count: int, seconds: float
) -> tuple[str, ...]:
    """Where keeping `count` frames may not be what the user expects."""
    warnings = []
    if options.num_frames and options.num_frames != count:
        warnings.append(f"num_frames is {options.num_frames}, but {count} frames are used")
    if options.fps_asked and _is_capped(probe, options, picker, count):
        used = f"a cap on frames leaves {count}, or {count / seconds:.3g} a second"
        warnings.append(f"fps is {options.fps:g}, but {used}; raise max_frames, or give start and end")
    if options.do_sample_frames is None and probe.sampled is None and count < len(probe.times):
        used = f"{count} of the {len(probe.times)} frames given are used"
        warnings.append(f"{used}, as fps or a frame count says; do_sample_frames=False keeps all")
    return tuple(warnings)


def _is_capped(probe: VideoProbe, options: FrameOptions, picker: Picker, count: int) -> bool:
    """Whether a higher cap would give more than `count` frames. Families round differently, so the picker is asked."""
    higher = dataclasses.replace(options, max_frames=count + _MORE_THAN_A_GROUP)
    return count < len(probe.times) and count < len(_sample(probe, higher, picker))
