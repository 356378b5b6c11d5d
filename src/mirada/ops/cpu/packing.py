"""Lays matrices out for the kernels, in the format that the precision and their role call for."""

import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.checkpoint.formats.codes import UNIT_SPAN, Coded, alike
from mirada.ops.cpu.memory import Arena
from mirada.ops.interface import Matrix, Projection, Role

_ROTATED = ("int8", "bytes")
_SMALLEST_GROUP = 16
_FITTED_GROUP = 32
_SAMPLED_ROWS = 256

Precision = Literal["float32", "int16", "int12", "int8", "int4"]

# Only "bytes" has 8-bit activations. By default a tower does not get them, since it would then misread small print.
# AVX2's bytes stop at 90, which costs a decoder too much, and there its MLPs' down projections alone would add a third
# to the KL in 8 bits. Matrices without a role are small or sensitive, and keep 16 bits.
_BYTE_TOWER: dict[Role | None, str] = {"tower": "bytes", "tower_out": "bytes"}
_DECODER: tuple[Role | None, ...] = ("decoder", "decoder_value", "decoder_down", "embedding", "vocabulary")
# The bits follow the KL that each role adds for its size, within the room that llama.cpp's Q4_K_M takes.
_CODED_DECODER: dict[Role | None, str] = {
    "decoder": "codes4",
    "embedding": "codes4",
    "decoder_down": "codes5",
    "decoder_value": "codes6",
    "vocabulary": "codes6",
}
_FORMATS: dict[Precision, dict[Role | None, str]] = {
    "int12": dict.fromkeys((*_BYTE_TOWER, *_DECODER), "int12"),
    "int8": _BYTE_TOWER | dict.fromkeys(_DECODER, "int8") | {"decoder_down": "int12"},
    "int4": _BYTE_TOWER | _CODED_DECODER,
}
# Where one instruction multiplies whole bytes, they have a scale for each small group, and serve a decoder too. To pay
# for that, a tower's attention projects its output in 12 bits: that is a twelfth of its work, and a quarter of its KL.
_WITH_BYTE_DOT: dict[Precision, dict[Role | None, str]] = {
    "int8": {"tower_out": "int12", **dict.fromkeys(_DECODER, "bytes")},
}
# Q4_K_M gives more bits to a model whose width is no multiple of its blocks. Those are mostly small models, which
# suffer most from rounding, so int4 does likewise.
_ONE_BIT_WIDER = {"codes4": "codes5", "codes5": "codes6"}
# Not down projections: their largest columns meet their largest activations, so gains would nearly double their KL.
_WITH_GAINS = ("decoder", "decoder_value")


class PackedMatrix(NamedTuple):
    matrix: Matrix
    arrays: tuple[npt.NDArray[Any], ...]
    """The matrix points into these, and keeps nothing else but its sizes and format."""


class Bands:
    """Matrices with the same inputs, whose outputs lie side by side."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        ends = list(itertools.accumulate(matrix.outputs for matrix in matrices))
        self.outputs: int = ends[-1]
        self.placed = [(matrix, slice(end - matrix.outputs, end)) for matrix, end in zip(matrices, ends, strict=True)]


def bands_of(matrix: Matrix, out: Tensor) -> list[tuple[Matrix, Tensor]]:
    """The matrices that the kernels know, each with its columns of `out`, [rows, outputs]."""
    if isinstance(matrix, Bands):
        return [(band, out[:, columns]) for band, columns in matrix.placed]
    return [(matrix, out)]


class Packer:
    def __init__(self, module: ModuleType, kernels: Any, precision: Precision) -> None:
        self._module = module
        self._kernels = kernels
        self._precision = precision
        self._arena = Arena()
        self._formats = _FORMATS.get(precision, {})
        if module.has_byte_dot:
            self._formats = self._formats | _WITH_BYTE_DOT.get(precision, {})

    def pack_bands(self, projections: Sequence[Projection]) -> Matrix:
        """Neighbours that are stored alike share a matrix. One for all would take the room of the widest."""
        runs = [list(run) for _, run in itertools.groupby(projections, self._layout)]
        matrices = [self.pack(run, None, run[0].role).matrix for run in runs]
        return matrices[0] if len(matrices) == 1 else Matrix(Bands(matrices))

    def pack(self, projections: Sequence[Projection], gate: Projection | None, role: Role | None) -> PackedMatrix:
        parts = [[gate], projections] if gate else [projections]
        everything = [projection for part in parts for projection in part]
        kept = self._kept_codes(everything, role)
        outputs = sum(projection.stored.shape[0] for projection in projections)
        inputs = projections[0].stored.shape[1]
        name = self._format(role, outputs, inputs)
        packing = self._kept_packing(kept[0]) if kept else self._packing(name, inputs)
        panel = self._module.panel
        panels = math.ceil(outputs / panel)
        scales, bias = self._arena.zeros((2, panels, len(parts), panel), np.float32)
        words = self._arena.zeros((panels, len(parts), packing.lines, panel), np.int32)
        order = None if not kept or kept[0].order is None else kept[0].order.numpy().astype(np.int32)
        has_gains = not kept and name.startswith("codes") and role in _WITH_GAINS
        gains = _column_gains(everything) if has_gains else None
        matrix = self._module.Matrix(words, scales, bias, order, gains, packing, outputs)
        for index, part in enumerate(parts):
            first = 0
            for projection in part:
                end = first + projection.stored.shape[0]
                if kept:
                    self._kernels.pack_codes(*_code_sources(kept.pop(0)), matrix, index, first)
                else:
                    self._kernels.pack(_source(projection.weight), matrix, index, first)
                if projection.bias is not None:
                    bias[:, index].flat[first:end] = projection.bias.float().numpy()
                first = end
        arrays = tuple(array for array in (words, scales, bias, order, gains) if array is not None)
        return PackedMatrix(Matrix(matrix), arrays)

    def _kept_codes(self, projections: Sequence[Projection], role: Role | None) -> list[Coded] | None:
        """The weights in one layout that the kernels have, unless they are to be widened and rounded again."""
        coded = None if self._precision == "float32" else alike([projection.stored for projection in projections])
        if not coded or _packed_group(coded[0]) < _SMALLEST_GROUP:
            return None
        bits = coded[0].bits
        if bits == 8 and self._formats.get(role, "").startswith(("bytes", "codes")):
            return None  # That was asked for, and is faster or smaller.
        if bits == 4 and _packed_group(coded[0]) == _SMALLEST_GROUP:
            bits = 5
        elif bits == 6 and coded[0].offsets is not None:
            bits = 8
        return [matrix.recoded(bits, matrix.group) for matrix in coded]

    def _kept_packing(self, coded: Coded) -> Any:
        grouping = self._module.Grouping(_packed_group(coded), coded.offsets is not None, coded.units is not None)
        # Rotating such weights would take them off their codes.
        return self._module.Packing(self._module.Format[f"codes{coded.bits}"], False, grouping, coded.shape[1])

    def _format(self, role: Role | None, outputs: int, inputs: int) -> str:
        """For weights that are rounded here."""
        name = self._formats.get(role, "float32" if self._precision == "float32" else "int16")
        has_odd_width = inputs % UNIT_SPAN or (role == "decoder_down" and outputs % UNIT_SPAN)
        return _ONE_BIT_WIDER.get(name, name) if has_odd_width else name

    def _packing(self, name: str, inputs: int) -> Any:
        coded = name.startswith("codes")
        grouping = self._module.Grouping(_FITTED_GROUP if coded else 0, False, coded)
        return self._module.Packing(self._module.Format[name], coded or name in _ROTATED, grouping, inputs)

    def _layout(self, projection: Projection) -> object:
        stored = projection.stored
        if not isinstance(stored, Coded):
            return self._format(projection.role, *stored.shape)
        order = None if stored.order is None else stored.order.tolist()
        return stored.bits, stored.group, stored.offsets is None, stored.units is None, order


def _column_gains(projections: Sequence[Projection]) -> npt.NDArray[np.float32]:
    """[inputs]: what to move from each column of the weights into its activations.

    A rotation spreads the rounding error evenly over the columns. For activations of one size, it then does the least
    harm if each column is divided by the square root of its length. A sample of the rows tells that well enough.
    """
    stride = math.ceil(sum(len(projection.weight) for projection in projections) / _SAMPLED_ROWS)
    sample = np.concatenate([projection.weight[::stride].float().numpy() for projection in projections])
    peak = float(np.abs(sample).max()) or 1.0
    squares = np.square(sample / peak).mean(axis=0)
    # The sample may have missed all of a column's large weights.
    gains: npt.NDArray[np.float32] = np.sqrt(np.sqrt(squares + (squares.mean() / 100 or np.float32(1))))
    return gains


def _packed_group(coded: Coded) -> int:
    """The kernels' groups divide a span, so a larger group has its scale repeated."""
    return UNIT_SPAN if coded.group >= coded.shape[1] else math.gcd(coded.group, UNIT_SPAN)


def _code_sources(coded: Coded) -> tuple[Any, ...]:
    offsets = None if coded.offsets is None else _source(coded.offsets)
    units = None if coded.units is None else _source(coded.units.flatten(1))
    return coded.codes.contiguous().numpy(), _source(coded.scales), offsets, units, coded.group


def _source(weight: Tensor) -> npt.NDArray[Any]:
    """As the kernels read it. NumPy has no bfloat16, so int16 stands for its bits."""
    if weight.dtype == torch.bfloat16:
        return weight.contiguous().view(torch.int16).numpy()
    return (weight if weight.dtype == torch.float16 else weight.float()).contiguous().numpy()
