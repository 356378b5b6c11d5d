"""The few forms in which a quantised matrix reaches a back end, whatever format it was stored in."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

FP8_LARGEST = 448.0
_LOOKED_UP_AT_ONCE = 1 << 21  # The indices of values take as much room as the values do.

BlockShape = tuple[int, int]
"""Rows and columns."""


@dataclass(frozen=True)
class Fp8:
    """Block-scaled FP8. Nothing is dequantised until `values` is read."""

    codes: Tensor
    """[rows, columns] float8_e4m3fn"""
    scales: Tensor
    """[blocks down, blocks across]. Blocks at the edges may be cut short."""
    block: BlockShape

    def t(self) -> "Fp8":
        return Fp8(self.codes.t(), self.scales.t(), (self.block[1], self.block[0]))

    def __getitem__(self, rows: slice | Tensor) -> "Fp8":
        return Fp8(self.codes[rows], self.row_scales()[rows], (1, self.block[1]))

    def row_scales(self) -> Tensor:
        """[rows, blocks across] float32"""
        return self.scales.float()[torch.arange(len(self.codes), device=self.scales.device) // self.block[0]]

    @cached_property
    def values(self) -> Tensor:
        """[rows, columns] float32"""
        rows, columns = self.codes.shape
        if self.codes.is_meta:
            return torch.empty(rows, columns, device=self.codes.device)
        values = self._unscaled()
        scales = self.row_scales()
        width = self.block[1]
        whole_blocks = columns // width
        values[:, : whole_blocks * width].view(rows, whole_blocks, width).mul_(scales[:, :whole_blocks, None])
        values[:, whole_blocks * width :].mul_(scales[:, -1:])
        return values

    def is_finite(self) -> bool:
        # The two codes of NaN are the largest signed byte and the largest unsigned one.
        if self.codes.view(torch.int8).max() == 127 or self.codes.view(torch.uint8).max() == 255:
            return False
        return bool((self.scales.float() * FP8_LARGEST).isfinite().all())

    def _unscaled(self) -> Tensor:
        """Looking the bytes up is several times faster than torch's own conversion on a CPU."""
        device = self.codes.device
        table = torch.arange(256, device=device).byte().view(self.codes.dtype).float()
        values = torch.empty(self.codes.shape, dtype=torch.float32, device=device)
        sources = self.codes.view(torch.uint8).flatten().split(_LOOKED_UP_AT_ONCE)
        for source, target in zip(sources, values.view(-1).split(_LOOKED_UP_AT_ONCE), strict=True):
            torch.index_select(table, 0, source.int(), out=target)
        return values


class FourBit(NamedTuple):
    """All in float32. A value is floor + step * code, for a code from 0 to 15."""

    values: Tensor
    """[outputs, inputs]"""
    steps: Tensor
    """[outputs, groups]"""
    floors: Tensor
    """[outputs, groups]"""
    group: int


AnyMatrix = Tensor | Fp8 | FourBit


def cut(matrix: AnyMatrix, rows: slice, columns: slice) -> AnyMatrix:
    """It stays quantised unless the cut goes through a group of inputs."""
    if isinstance(matrix, Fp8) and columns.start % matrix.block[1] == 0:
        if rows.start % matrix.block[0]:
            # The cut goes through blocks, so each row gets scales of its own.
            matrix = matrix[rows]
            rows = slice(0, rows.stop - rows.start)
        scales = matrix.scales[groups_of(rows, matrix.block[0]), groups_of(columns, matrix.block[1])]
        return Fp8(matrix.codes[rows, columns].contiguous(), scales.contiguous(), matrix.block)
    if isinstance(matrix, FourBit) and columns.start % matrix.group == 0 and columns.stop % matrix.group == 0:
        groups = groups_of(columns, matrix.group)
        values = matrix.values[rows, columns]
        return FourBit(values, matrix.steps[rows, groups], matrix.floors[rows, groups], matrix.group)
    values = matrix if isinstance(matrix, Tensor) else matrix.values
    return values[rows, columns].contiguous()


def groups_of(span: slice, size: int) -> slice:
    """The groups of that size which it touches."""
    return slice(span.start // size, math.ceil(span.stop / size))


def span_of(groups: slice, size: int, total: int) -> slice:
    """What those groups of that size cover of `total` places. The last group may be cut short."""
    return slice(groups.start * size, min(total, groups.stop * size))
