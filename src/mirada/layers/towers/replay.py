"""Puts a tower's inputs in buffers that stay, padded to a size that the back end replays."""

from collections.abc import Callable, Iterator

from torch import Tensor

from mirada.layers.towers.patches import Patches
from mirada.ops.replay import Replays

MOST_UNITS = 32
PATCHES_PER_WINDOW = 32  # This is half of a usual window, which leaves room for the small ones at the edges.

States = Callable[[Tensor, Patches], Iterator[Tensor]]
"""Gives the state after each block, and overwrites its first argument."""
Taps = frozenset[int]


class TowerReplays:
    def __init__(self, replays: Replays) -> None:
        self._replays = replays
        self._buffers: _Buffers | None = None

    def __call__(self, states: States, x: Tensor, patches: Patches, taps: Taps) -> dict[int, Tensor]:
        """The states after the tapped blocks, valid until the next call. There are none if no replay serves.

        x is [patches, width], and stays as it is. The first call records all the sizes that are to be warmed up.
        """
        if not self._replays.most_rows:
            return {}
        if self._buffers is None:
            self._buffers = _Buffers(x, patches, self._replays.most_rows)
            for rows in self._replays.warm_up_sizes:
                self._replay(states, x[:rows], _first_patches(patches, rows), taps, rows)
        size = self._replays.size_for(len(x))
        if size is None or not self._buffers.holds(patches, size):
            return {}
        return self._replay(states, x, patches, taps, size)

    def _replay(self, states: States, x: Tensor, patches: Patches, taps: Taps, rows: int) -> dict[int, Tensor]:
        assert self._buffers
        padded, padded_patches = self._buffers.fill(x, patches, rows)
        outputs = {layer: self._buffers.output(layer)[:rows] for layer in taps}

        def blocks() -> list[Tensor]:
            each = enumerate(states(padded, padded_patches))
            return [outputs[layer].copy_(state) for layer, state in each if layer in taps]

        results = self._replays.run((rows, taps), blocks, overwrites=[padded])
        return {layer: state[: len(x)] for layer, state in zip(sorted(taps), results, strict=True)}


class _Buffers:
    """All sizes share them. Padding belongs to no segment, so no real row sees it."""

    def __init__(self, x: Tensor, patches: Patches, rows: int) -> None:
        self._windowed = patches.window_starts is not patches.unit_starts
        self._x = x.new_empty(rows, x.shape[1])
        self._unit_starts = patches.unit_starts.new_empty(MOST_UNITS + 1)
        self._window_starts = patches.unit_starts.new_empty(self._most_bounds(rows))
        self._rotary = None if patches.rotary is None else patches.rotary.new_empty(rows, patches.rotary.shape[1])
        self._outputs: dict[int, Tensor] = {}

    def holds(self, patches: Patches, rows: int) -> bool:
        return len(patches.unit_starts) <= MOST_UNITS + 1 and len(patches.window_starts) <= self._most_bounds(rows)

    def fill(self, x: Tensor, patches: Patches, rows: int) -> tuple[Tensor, Patches]:
        unit_starts = _fill_bounds(self._unit_starts, patches.unit_starts)
        window_starts = unit_starts
        if self._windowed:
            window_starts = _fill_bounds(self._window_starts[: self._most_bounds(rows)], patches.window_starts)
        rotary = None
        if self._rotary is not None and patches.rotary is not None:
            rotary = _fill_rows(self._rotary[:rows], patches.rotary)
        return _fill_rows(self._x[:rows], x), Patches(unit_starts, window_starts, rotary)

    def output(self, layer: int) -> Tensor:
        if layer not in self._outputs:
            self._outputs[layer] = self._x.new_empty(self._x.shape)
        return self._outputs[layer]

    def _most_bounds(self, rows: int) -> int:
        return MOST_UNITS + 1 + (rows // PATCHES_PER_WINDOW if self._windowed else 0)


def _first_patches(patches: Patches, rows: int) -> Patches:
    """Any batch serves for recording, so this keeps only as many segments as always fit."""
    unit_starts = patches.unit_starts[: MOST_UNITS + 1].clamp(max=rows)
    window_starts = patches.window_starts[: MOST_UNITS + 1].clamp(max=rows)
    return Patches(unit_starts, window_starts, None if patches.rotary is None else patches.rotary[:rows])


def _fill_rows(buffer: Tensor, values: Tensor) -> Tensor:
    buffer[: len(values)].copy_(values)
    buffer[len(values) :].zero_()
    return buffer


def _fill_bounds(buffer: Tensor, starts: Tensor) -> Tensor:
    """The spare segments are empty."""
    buffer[: len(starts)].copy_(starts)
    buffer[len(starts) :].copy_(starts[-1:])
    return buffer
