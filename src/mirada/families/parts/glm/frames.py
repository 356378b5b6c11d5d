"""The frames that GLM sees of a video."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from mirada.families.parts.video.frames import MOST_FRAMES, FrameOptions

BY_LENGTH = FrameOptions(fps=math.inf, min_frames=1, max_frames=640)
"""GLM-4.6V's: until a user gives a rate, it follows from the video's length."""


def pick_frames(total: int, rate: float, options: FrameOptions, longest: float) -> Sequence[int]:
    """Unless max_frames is given, a video gets no more frames than one of `longest` seconds."""
    if options.num_frames:
        indices = _spread(total - 1, min(options.num_frames, options.max_frames))
    elif options.fps == BY_LENGTH.fps:
        indices = _by_length(total, rate, options.max_frames)
    else:
        most = options.max_frames if options.max_frames < MOST_FRAMES else max(1, int(longest * options.fps))
        indices = _at_rate(total, rate, options.fps, most)
    indices = np.unique(indices)
    least = min(options.min_frames, options.max_frames)
    if len(indices) < least:
        indices = np.unique(_spread(total - 1, least))
    picked: list[int] = indices.tolist()
    return picked


def _spread(last: int, count: int) -> npt.NDArray[np.int64]:
    return np.linspace(0, last, count).astype(np.int64)


def _at_rate(total: int, rate: float, fps: float, most: int) -> npt.NDArray[np.int64]:
    """The first frame at or after each moment."""
    seconds = total / rate
    if seconds * fps <= most:
        places = np.arange(max(1, int(seconds * fps))) * rate / fps
    else:
        places = np.arange(total) if most >= total else np.linspace(0, seconds, most) * rate
    return np.minimum(np.ceil(places), total - 1).astype(np.int64)


def _rate_for(seconds: float) -> int:
    if seconds <= 30:
        return 6
    return 2 if seconds <= 300 else 1


def _by_length(total: int, rate: float, most: int) -> npt.NDArray[np.int64]:
    """It steps through the video's whole seconds, and spreads the frames evenly if that gives another number."""
    seconds = total / rate
    fps = _rate_for(seconds)
    count = max(1, min(int(seconds * fps), most))
    times = np.arange(total) * (1 / rate)
    moment = 1 / fps
    found = [0]
    while moment < int(seconds) and len(found) <= count:
        index = max(found[-1] + 1, int(times.searchsorted(moment)))
        if index >= total:
            break
        found.append(index)
        moment += 1 / fps  # It is summed as in the reference, where the rounding decides between frames.
    if total < count or len(found) > count:
        return _spread(total - 1, count)
    return np.array(found) if len(found) == count else _spread(found[-1], count)
