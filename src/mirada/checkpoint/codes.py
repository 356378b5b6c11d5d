"""Quantised matrices, and the values that they stand for."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mirada.checkpoint.quantization import Block

FP8_LARGEST = 448.0
_CHUNK = 1 << 21  # values looked up at once; their indices take as much room as they do
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of eight neighbouring outputs in their word: the even ones come first


@dataclass(frozen=True)
class Fp8:
    """Block-scaled FP8. Nothing is dequantised until `values` is read."""

    codes: Tensor
    """[rows, columns] float8_e4m3fn"""
    scales: Tensor
    """One for each block. Those at the edges may be cut short."""
    block: Block

    def t(self) -> "Fp8":
        return Fp8(self.codes.t(), self.scales.t(), (self.block[1], self.block[0]))

    def __getitem__(self, rows: slice | Tensor) -> "Fp8":
        return Fp8(self.codes[rows], self.row_scales()[rows], (1, self.block[1]))

    def row_scales(self) -> Tensor:
        """[rows, blocks in a row] float32"""
        return self.scales.float()[torch.arange(len(self.codes), device=self.scales.device) // self.block[0]]

    @cached_property
    def values(self) -> Tensor:
        (rows, columns), size, device = self.codes.shape, self.block[1], self.codes.device
        if self.codes.is_meta:
            return torch.empty(rows, columns, device=device)
        # Looking the bytes up is several times faster than torch's own conversion on a CPU.
        table = torch.arange(256, device=device).byte().view(self.codes.dtype).float()
        values = torch.empty(rows, columns, dtype=torch.float32, device=device)
        chunks = zip(self.codes.view(torch.uint8).flatten().split(_CHUNK), values.view(-1).split(_CHUNK), strict=True)
        for codes, out in chunks:
            torch.index_select(table, 0, codes.int(), out=out)
        scales, whole = self.row_scales(), columns // size
        values[:, : whole * size].view(rows, whole, size).mul_(scales[:, :whole, None])
        values[:, whole * size :].mul_(scales[:, -1:])
        return values

    def is_finite(self) -> bool:
        # The two codes of NaN are the largest signed byte and the largest unsigned one.
        if self.codes.view(torch.int8).max() == 127 or self.codes.view(torch.uint8).max() == 255:
            return False
        return bool((self.scales.float() * FP8_LARGEST).isfinite().all())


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
            matrix, rows = matrix[rows], slice(0, rows.stop - rows.start)
        scales = matrix.scales[groups_of(rows, matrix.block[0]), groups_of(columns, matrix.block[1])]
        return Fp8(matrix.codes[rows, columns].contiguous(), scales.contiguous(), matrix.block)
    if isinstance(matrix, FourBit) and columns.start % matrix.group == columns.stop % matrix.group == 0:
        groups = rows, groups_of(columns, matrix.group)
        return FourBit(matrix.values[rows, columns], matrix.steps[groups], matrix.floors[groups], matrix.group)
    return (matrix if isinstance(matrix, Tensor) else matrix.values)[rows, columns].contiguous()


def groups_of(span: slice, size: int) -> slice:
    """The groups of that size which it touches."""
    return slice(span.start // size, -(-span.stop // size))


def unpack_awq(codes: Tensor, zeros: Tensor, scales: Tensor) -> FourBit:
    """From [inputs, outputs / 8] and [groups, outputs / 8] int32, and [groups, outputs]."""
    values, steps = _nibbles(codes), scales.t().float().contiguous()
    floors = _nibbles(zeros).mul_(steps).neg_()
    values.view(*steps.shape, -1).mul_(steps[..., None]).add_(floors[..., None])
    return FourBit(values, steps, floors, len(codes) // len(scales))


def _nibbles(words: Tensor) -> Tensor:
    """[n, outputs / 8] -> [outputs, n] float32"""
    words = words.t().contiguous()
    out = torch.empty(len(words), 8, words.shape[1], dtype=torch.float32, device=words.device)
    for place, shift in enumerate(_AWQ_SHIFTS):
        out[:, place] = (words >> shift).bitwise_and_(15)
    return out.flatten(0, 1)
