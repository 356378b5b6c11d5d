"""Which of a video's tokens are dropped. The plan fixes how many; the pixels decide which."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from PIL import Image

from mirada.core.media import MediaPlan, Unit


def dropped_count(plan: MediaPlan, rate: float) -> int:
    """The first unit is always kept whole."""
    if plan.type != "video" or plan.sound is not None:
        return 0
    return min(int(plan.tokens * rate), plan.tokens - plan.first_unit_tokens)


def least_changed(units: Sequence[Unit], count: int) -> npt.NDArray[np.int64]:
    """The indices, rising, of the `count` tokens whose pixels differ least from those of the unit before."""
    if not count:
        return np.empty(0, np.int64)
    changes = np.concatenate([_change(before, after) for before, after in itertools.pairwise(units)])
    # Among equals the later ones go, so that what is kept of a still scene is together at its start.
    from_the_end = np.argsort(changes[::-1], kind="stable")[:count]
    indices = len(changes) - 1 - from_the_end
    return np.sort(indices).astype(np.int64) + units[0].tokens


def _change(before: Unit, after: Unit) -> npt.NDArray[np.int64]:
    """[tokens]: how much each token's pixels differ. A unit's tokens are square cells of its frames, row by row."""
    frames, height, width, _ = after.data.shape
    rows = round(math.sqrt(after.tokens * height / width))
    columns = after.tokens // rows
    side = height // rows
    earlier = before.data
    if earlier.shape != after.data.shape:
        earlier = np.stack([np.asarray(Image.fromarray(frame).resize((width, height))) for frame in earlier])
    difference = np.abs(after.data.astype(np.int16) - earlier)[:, : rows * side, : columns * side]
    cells = difference.reshape(frames, rows, side, columns, side * 3)
    sums: npt.NDArray[np.int64] = cells.sum(axis=(0, 2, 4), dtype=np.int64).ravel()
    return sums
