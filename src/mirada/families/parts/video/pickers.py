"""The ways to pick a video's frames that several families share. Each is a `Picker`, or gives one."""

import functools
from collections.abc import Sequence

import numpy as np

from mirada.families.parts.video.frames import FrameOptions, Picker


def pick_evenly(total: int, rate: float, options: FrameOptions) -> Sequence[int]:
    """From the first frame to the last."""
    count = _frames_wanted(total, rate, options)
    indices: list[int] = np.linspace(0, total - 1, count).round().astype(int).tolist()
    return indices


def in_groups_of(group: int) -> Picker:
    """It picks whole groups where the video has that many frames, evenly spaced from the first."""
    return functools.partial(_pick_in_groups, group=group)


def _pick_in_groups(total: int, rate: float, options: FrameOptions, group: int) -> Sequence[int]:
    if options.num_frames:
        groups = max(round(options.num_frames / group), 1)
        count = min(groups * group, options.max_frames, total)
    else:
        count = _frames_wanted(total, rate, options)
        if count >= group:
            count -= count % group
    indices: list[int] = (np.arange(count) * (total / count)).astype(np.float32).astype(int).tolist()
    return indices


def _frames_wanted(total: int, rate: float, options: FrameOptions) -> int:
    count = options.num_frames or max(int(total / rate * options.fps), options.min_frames)
    return min(count, options.max_frames, total)
