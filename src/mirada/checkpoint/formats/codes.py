"""The few forms in which a quantised matrix reaches a back end, whatever format it was stored in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

FP8_LARGEST = 448.0
UNIT_SPAN = 256
"""The inputs that share one of `Coded.units`."""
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

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def t(self) -> "Fp8":
        return Fp8(self.codes.t(), self.scales.t(), (self.block[1], self.block[0]))

    def __getitem__(self, rows: slice | Tensor) -> "Fp8":
        return Fp8(self.codes[rows], self.row_scales()[rows], (1, self.block[1]))

    def scaled(self, factor: Tensor) -> "Fp8":
        return Fp8(self.codes, self.scales.float() * factor, self.block)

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


@dataclass(frozen=True)
class Coded:
    """Small integers on a line of their own for each group of inputs: a value is offset + scale * code.

    Nothing is dequantised until `values` is read. A table of evenly divisible values fits too: the 4-bit floats of
    NVFP4 are halves from -6 to 6, so they are 5-bit codes.
    """

    codes: Tensor
    """[rows, columns] uint8, each under 2^bits"""
    scales: Tensor
    """[rows, groups] float32, of either sign"""
    offsets: Tensor | None
    """[rows, groups] float32. None stands for -2^(bits - 1) * scales, so that the middle code is zero."""
    bits: int
    """4, 5, 6 or 8"""
    group: int
    """Neighbouring columns that share a scale. The last group may be cut short."""
    units: Tensor | None = None
    """[rows, columns / UNIT_SPAN, 2] float32, for a format whose scales and offsets are themselves codes. In each span,
    they are whole multiples, from -128 to 127, of its first and its second unit. Without offsets there is only the
    first. This changes no value, and lets a back end store the scales in half the room."""
    order: Tensor | None = None
    """[columns] int64, if the columns are sorted by group: column j belongs to input order[j]."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def t(self) -> Tensor:
        """Groups cannot run down the rows, so this gives values."""
        return self.values.t()

    def __getitem__(self, rows: slice | Tensor) -> "Coded":
        offsets = None if self.offsets is None else self.offsets[rows]
        units = None if self.units is None else self.units[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], offsets=offsets, units=units)

    def scaled(self, factor: Tensor) -> "Coded":
        offsets = None if self.offsets is None else self.offsets * factor
        units = None if self.units is None else self.units * factor
        return replace(self, scales=self.scales * factor, offsets=offsets, units=units)

    def full_offsets(self) -> Tensor:
        """[rows, groups] float32, also where they are implied."""
        return self.scales * -(1 << self.bits - 1) if self.offsets is None else self.offsets

    @cached_property
    def values(self) -> Tensor:
        """[rows, inputs] float32, in the order of the inputs."""
        values = self.codes.float()
        if self.offsets is None:
            values -= 1 << self.bits - 1
        for columns, groups in _whole_groups_and_rest(self.shape[1], self.group):
            grouped = values[:, columns].unflatten(1, (groups.stop - groups.start, -1))
            grouped *= self.scales[:, groups, None]
            if self.offsets is not None:
                grouped += self.offsets[:, groups, None]
        return values if self.order is None else values[:, self.order.argsort()]

    def columns(self, span: slice) -> "Coded | None":
        """Those inputs. None if they begin inside one group and go on into another, or are scattered by an order."""
        if span.start == 0 and span.stop == self.shape[1]:
            return self
        groups = groups_of(span, self.group)
        in_one_group = groups.stop - groups.start == 1
        if self.order is not None or (span.start % self.group and not in_one_group):
            return None
        offsets = None if self.offsets is None else self.offsets[:, groups]
        units = None
        if self.units is not None and span.start % UNIT_SPAN == 0:
            units = self.units[:, groups_of(span, UNIT_SPAN)]
        return Coded(self.codes[:, span], self.scales[:, groups], offsets, self.bits, self.group, units)

    def recoded(self, bits: int, group: int) -> "Coded":
        """The same values in at least as many bits, and in groups that divide these."""
        if (bits, group) == (self.bits, self.group):
            return self
        own = torch.arange(0, self.shape[1], group, device=self.scales.device) // self.group
        units = self.units if UNIT_SPAN % group == 0 else None
        if self.offsets is not None:
            return Coded(self.codes, self.scales[:, own], self.offsets[:, own], bits, group, units, self.order)
        codes = self.codes + ((1 << bits - 1) - (1 << self.bits - 1))  # The middle code stays zero.
        return Coded(codes, self.scales[:, own], None, bits, group, units, self.order)

    def has_order_of(self, other: "Coded") -> bool:
        if self.order is None or other.order is None:
            return self.order is other.order
        return torch.equal(self.order, other.order)


AnyMatrix = Tensor | Fp8 | Coded


def alike(matrices: Sequence[AnyMatrix]) -> list[Coded] | None:
    """The same values with one width of codes and one size of group, so that their rows can be joined. All or none of
    them then have offsets, and so with units. None unless all are coded, with their columns in the same order."""
    coded = [matrix for matrix in matrices if isinstance(matrix, Coded)]
    if len(coded) < len(matrices) or not all(matrix.has_order_of(coded[0]) for matrix in coded):
        return None
    bits = max(matrix.bits for matrix in coded)
    # One group over a whole row can be cut anywhere.
    groups = [matrix.group for matrix in coded if matrix.group < matrix.shape[1]]
    group = math.gcd(*groups) or coded[0].group
    coded = [matrix.recoded(bits, group) for matrix in coded]
    if any(matrix.offsets is not None for matrix in coded) and any(matrix.offsets is None for matrix in coded):
        return [replace(matrix, offsets=matrix.full_offsets(), units=None) for matrix in coded]
    if any(matrix.units is None for matrix in coded):
        return [replace(matrix, units=None) for matrix in coded]
    return coded


def cut(matrix: AnyMatrix, rows: slice, columns: slice) -> AnyMatrix:
    """It stays quantised unless the cut goes through a group of inputs."""
    if isinstance(matrix, Fp8) and columns.start % matrix.block[1] == 0:
        if rows.start % matrix.block[0]:
            # The cut goes through blocks, so each row gets scales of its own.
            matrix = matrix[rows]
            rows = slice(0, rows.stop - rows.start)
        scales = matrix.scales[groups_of(rows, matrix.block[0]), groups_of(columns, matrix.block[1])]
        return Fp8(matrix.codes[rows, columns].contiguous(), scales.contiguous(), matrix.block)
    if isinstance(matrix, Coded) and (kept := matrix[rows].columns(columns)):
        return kept
    values = matrix if isinstance(matrix, Tensor) else matrix.values
    return values[rows, columns].contiguous()


def _whole_groups_and_rest(columns: int, group: int) -> list[tuple[slice, slice]]:
    """The columns and the groups of each run whose groups have one size."""
    whole = columns // group
    runs = [(slice(0, whole * group), slice(0, whole)), (slice(whole * group, columns), slice(whole, whole + 1))]
    return [(span, groups) for span, groups in runs if span.start < span.stop]


def groups_of(span: slice, size: int) -> slice:
    """The groups of that size which it touches."""
    return slice(span.start // size, math.ceil(span.stop / size))


def span_of(groups: slice, size: int, total: int) -> slice:
    """What those groups of that size cover of `total` places. The last group may be cut short."""
    return slice(groups.start * size, min(total, groups.stop * size))
