"""Replays a tower's blocks, padded to one of a few numbers of patches."""

import logging
from collections.abc import Callable

from torch import Tensor

from mirada.layers.patches import Patches
from mirada.ops.interface import Ops

logger = logging.getLogger(__name__)

MOST_PATCHES = 6144  # beyond this, the blocks take longer than launching them does
LEAST_STEP = 256
MOST_UNITS = 32
PATCHES_PER_WINDOW = 32  # half of a usual one, which leaves room for the small ones at the edges

Taps = tuple[int, ...]
Blocks = Callable[[Tensor, Patches, Taps], list[Tensor]]
"""The states after the tapped blocks. It may overwrite its first argument."""


def bucket(patches: int) -> int:
    """Padding adds at most a quarter, except to the smallest."""
    step = max(LEAST_STEP, 2 ** (patches - 1).bit_length() // 8)
    return -(-patches // step) * step


class TowerReplays:
    def __init__(self, ops: Ops) -> None:
        self._capture = ops.separate_capture()
        self._replays: dict[tuple[int, Taps], Callable[[], list[Tensor]]] = {}
        self._buffers: tuple[Tensor, Patches] | None = None
        self._failed = False

    def forget(self) -> None:
        """The blocks have changed, so each bucket is captured again when it is next used."""
        self._replays.clear()

    def __call__(self, blocks: Blocks, x: Tensor, patches: Patches, taps: Taps) -> list[Tensor] | None:
        """What `blocks` gives, valid until the next call, or None where it must run uncaptured. x stays as it is."""
        rows = bucket(len(x))
        if self._failed or rows > MOST_PATCHES or not (filled := self._fill(x, patches, rows)):
            return None
        if (rows, taps) not in self._replays:
            try:
                self._replays[rows, taps] = self._capture(lambda: blocks(filled[0].clone(), filled[1], taps))
            except Exception as error:
                self._failed = True
                reason = f"{type(error).__name__}: {error}".partition("\n")[0]
                logger.warning("The encoder could not be captured, so it runs op by op (%s)", reason)
                return None
        return [state[: len(x)] for state in self._replays[rows, taps]()]

    def _fill(self, x: Tensor, patches: Patches, rows: int) -> tuple[Tensor, Patches] | None:
        """Padding belongs to no segment, so no real row sees it."""
        windowed = patches.window_starts is not patches.unit_starts
        bounds = MOST_UNITS + 1 + windowed * rows // PATCHES_PER_WINDOW
        if len(patches.unit_starts) > MOST_UNITS + 1 or len(patches.window_starts) > bounds:
            return None
        inputs, kept = self._buffers = self._buffers or _new_buffers(x, patches)
        unit_starts = window_starts = _refill(kept.unit_starts, patches.unit_starts, patches.unit_starts[-1:])
        if windowed:
            window_starts = _refill(kept.window_starts[:bounds], patches.window_starts, patches.window_starts[-1:])
        rotary = None if kept.rotary is None or patches.rotary is None else _refill(kept.rotary[:rows], patches.rotary)
        return _refill(inputs[:rows], x), Patches(unit_starts, window_starts, rotary)


def _new_buffers(x: Tensor, patches: Patches) -> tuple[Tensor, Patches]:
    unit_starts = patches.unit_starts.new_empty(MOST_UNITS + 1)
    window_starts = unit_starts.new_empty(len(unit_starts) + MOST_PATCHES // PATCHES_PER_WINDOW)
    rotary = None if patches.rotary is None else patches.rotary.new_empty(MOST_PATCHES, patches.rotary.shape[1])
    return x.new_empty(MOST_PATCHES, x.shape[1]), Patches(unit_starts, window_starts, rotary)


def _refill(buffer: Tensor, values: Tensor, padding: Tensor | None = None) -> Tensor:
    buffer[: len(values)].copy_(values)
    rest = buffer[len(values) :]
    if padding is None:
        rest.zero_()
    else:
        rest.copy_(padding)
    return buffer
