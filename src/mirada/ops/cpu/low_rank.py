"""Lays adapters' updates out for the native kernel. `csrc/matmul/low_rank.h` describes the layout."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

from mirada.core.adapters import ModuleUpdate
from mirada.ops.cpu.memory import Arena
from mirada.ops.cpu.packing import Bands
from mirada.ops.interface import Matrix, Ops
from mirada.ops.low_rank import LowRanks, LowRankSizes

PANEL = 16
STEP = 8
_LARGEST = 32767 - 16  # Rounding to 12 bits must not overflow.
_HIGH_HALF = 65536.0

Floats = npt.NDArray[np.float32]


class NativeLowRanks(LowRanks):
    """Decoding waits for memory, so unless the arithmetic is float32, the weights are 12-bit integers."""

    def __init__(self, sizes: LowRankSizes, arena: Arena, integer: bool, run_kernel: Callable[..., None]) -> None:
        self._integer = integer
        self._run_kernel = run_kernel
        self._parts = len(sizes.parts)
        self._bounds = np.array(sizes.bounds, np.int32)
        outputs = _padded(max(sizes.parts), PANEL)
        rank = _padded(sizes.rank, PANEL)
        weights = rank * (_padded(sizes.inputs, STEP) + outputs)
        room = rank + (weights * 3 // 8 if integer else weights) + 2 * outputs
        self._words = arena.zeros((sizes.slots * self._parts, room), np.int32)
        self._headers = np.zeros((sizes.slots * self._parts, 2), np.int32)

    def put(self, slot: int, updates: Sequence[ModuleUpdate]) -> None:
        for index, update in enumerate(updates, slot * self._parts):
            pieces: list[npt.NDArray[Any]] = []
            if update.down is not None and update.up is not None:
                pieces += self._scales_and_matrices(update.down, update.up)
            if update.gains is not None and update.offsets is not None:
                pieces += [_in_whole_panels(update.gains), _in_whole_panels(update.offsets)]
            start = 0
            for piece in pieces:
                words = piece.reshape(-1).view(np.int32)
                self._words[index, start : start + len(words)] = words
                start += len(words)
            self._headers[index] = 0 if update.down is None else len(update.down), update.gains is not None

    def apply(self, x: Tensor, y: Tensor, slots: Tensor) -> None:
        self._run_kernel(x, None, self._words, self._headers, self._bounds, self._integer, slots, y)

    def linear(self, ops: Ops, x: Tensor, matrix: Matrix, slots: Tensor) -> Tensor:
        if isinstance(matrix, Bands):  # The kernel takes one matrix.
            return super().linear(ops, x, matrix, slots)
        y = ops.empty(len(x), int(self._bounds[-1]))
        self._run_kernel(x, matrix, self._words, self._headers, self._bounds, self._integer, slots, y)
        return y

    def _scales_and_matrices(self, down: Floats, up: Floats) -> list[npt.NDArray[Any]]:
        """`down` is [rank, inputs] and `up` is [outputs, rank]."""
        if not self._integer:
            return [
                _in_whole_panels(np.ones(len(down), np.float32)),
                _in_panels(_in_steps(down)),
                _in_panels(_in_steps(up)),
            ]
        down_scales = _scales(np.abs(down).max(axis=1))
        up_scales = _scales(np.abs(up).max(axis=0))
        scales = (down_scales / _HIGH_HALF) * (up_scales / _HIGH_HALF)
        matrices = (down / down_scales[:, None], up / up_scales)
        return [_in_whole_panels(scales), *(_in_panels(_rounded(_in_steps(matrix))) for matrix in matrices)]


def _scales(largest: Floats) -> Floats:
    return np.maximum(largest / _LARGEST, np.finfo(np.float32).tiny)


def _in_steps(matrix: Floats) -> Floats:
    """[outputs, inputs] -> [outputs, steps, STEP], with zeros up to whole panels and steps."""
    outputs, inputs = matrix.shape
    padded = np.zeros((_padded(outputs, PANEL), _padded(inputs, STEP)), np.float32)
    padded[:outputs, :inputs] = matrix
    return padded.reshape(len(padded), -1, STEP)


def _rounded(steps: Floats) -> npt.NDArray[np.int16]:
    """[outputs, steps, STEP] -> [outputs, steps, 6]. The kernel reads the first six with the last two's bits in them,
    so they are rounded to the nearest number that ends in those bits."""
    last = np.rint(steps[..., 6:] / 16).astype(np.int16)
    nibbles = np.concatenate([last >> 8, last >> 4, last], axis=2) & 15
    return (np.rint((steps[..., :6] - nibbles) / 16).astype(np.int16) << 4) | nibbles


def _in_panels(steps: npt.NDArray[Any]) -> npt.NDArray[np.int32]:
    """[outputs, steps, values] -> [panels, lines, PANEL] words."""
    words = steps.view(np.int32).reshape(len(steps) // PANEL, PANEL, -1)
    return np.ascontiguousarray(words.transpose(0, 2, 1))


def _in_whole_panels(values: Floats) -> Floats:
    padded = np.zeros(_padded(len(values), PANEL), np.float32)
    padded[: len(values)] = values
    return padded


def _padded(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
