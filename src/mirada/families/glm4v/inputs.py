"""The size at which GLM sees a picture, and the frames that it sees of a clip."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from mirada.core.media import Size
from mirada.families.frames import MOST_FRAMES, FrameOptions
from mirada.families.qwen3_vl.layout import ClipBudget

BY_LENGTH = FrameOptions(fps=math.inf, min_frames=1, max_frames=640)
"""GLM-4.6V's: until a user gives a rate, it follows from the clip's length."""


class PairBudget(ClipBudget):
    """An image counts as the two frames that it is repeated to."""

    def fit(self, size: Size, step: int, frames: int = 1) -> Size:
        return super().fit(size, step, max(frames, 2))


def pick(total: int, rate: float, options: FrameOptions, longest: float) -> Sequence[int]:
    """Unless max_frames is given, a clip gets no more frames than one of `longest` seconds."""
    if options.num_frames:
        indices = _spread(total - 1, min(options.num_frames, options.max_frames))
    elif options.fps == BY_LENGTH.fps:
        indices = _by_length(total, rate, options.max_frames)
    else:
        most = options.max_frames if options.max_frames < MOST_FRAMES else max(1, int(longest * options.fps))
        indices = _at_rate(total, rate, options.fps, most)
    if len(indices := np.unique(indices)) < (least := min(options.min_frames, options.max_frames)):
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


def _by_length(total: int, rate: float, most: int) -> npt.NDArray[np.int64]:
    """It steps through the clip's whole seconds, and spreads the frames evenly if that gives another number."""
    seconds = total / rate
    fps = 6 if seconds <= 30 else 2 if seconds <= 300 else 1
    count = max(1, min(int(seconds * fps), most))
    times, moment, found = np.arange(total) * (1 / rate), 1 / fps, [0]
    while moment < int(seconds) and len(found) <= count:
        if (index := max(found[-1] + 1, int(times.searchsorted(moment)))) >= total:
            break
        found.append(index)
        moment += 1 / fps  # summed as in the reference, where the rounding decides between frames
    if total < count or len(found) > count:
        return _spread(total - 1, count)
    return np.array(found) if len(found) == count else _spread(found[-1], count)
