"""Lays matrices out for the kernels, in the format that the precision and their role call for."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.checkpoint.formats.codes import Coded
from mirada.ops.cpu.memory import Arena
from mirada.ops.interface import Matrix, Projection, Role

INT4_GROUP = 32
_ROTATED = ("int8", "int4", "bytes")

Precision = Literal["float32", "int16", "int12", "int8", "int4"]

# Only "bytes" has 8-bit activations. By default a tower does not get them, since it would then misread small print.
# AVX2's bytes stop at 90, which costs a decoder too much, and there its MLPs' down projections alone would add a third
# to the KL in 8 bits. Matrices without a role are small or sensitive, and keep 16 bits.
_BYTE_TOWER: dict[Role | None, str] = {"tower": "bytes", "tower_out": "bytes"}
_FORMATS: dict[Precision, dict[Role | None, str]] = {
    "int12": dict.fromkeys(get_args(Role), "int12"),
    "int8": _BYTE_TOWER | {"decoder": "int8", "decoder_down": "int12", "vocabulary": "int8"},
    "int4": _BYTE_TOWER | {"decoder": "int4", "decoder_down": "int4", "vocabulary": "int8"},
}
# Where one instruction multiplies whole bytes, they have a scale for each small group, and serve a decoder too. To pay
# for that, a tower's attention projects its output in 12 bits: that is a twelfth of its work, and a quarter of its KL.
_WITH_BYTE_DOT: dict[Precision, dict[Role | None, str]] = {
    "int8": {"tower_out": "int12", "decoder": "bytes", "decoder_down": "bytes", "vocabulary": "bytes"},
    "int4": {"vocabulary": "bytes"},
}


class PackedMatrix(NamedTuple):
    matrix: Matrix
    arrays: tuple[npt.NDArray[Any], ...]
    """The matrix points into these, and keeps nothing else but its sizes and format."""


class Packer:
    def __init__(self, module: ModuleType, kernels: Any, precision: Precision) -> None:
        self._module = module
        self._kernels = kernels
        self._precision = precision
        self._arena = Arena()
        self._formats = _FORMATS.get(precision, {})
        if module.has_byte_dot:
            self._formats = self._formats | _WITH_BYTE_DOT.get(precision, {})

    def pack(self, projections: Sequence[Projection], gate: Projection | None, role: Role | None) -> PackedMatrix:
        parts = [[gate], projections] if gate else [projections]
        kept_group = self._kept_group([projection for part in parts for projection in part])
        outputs = sum(len(projection.weight) for projection in projections)
        packing = self._packing(role, kept_group, projections[0].weight.shape[1])
        panel = self._module.panel
        panels = math.ceil(outputs / panel)
        scales, bias = self._arena.zeros((2, panels, len(parts), panel), np.float32)
        words = self._arena.zeros((panels, len(parts), packing.lines, panel), np.int32)
        matrix = self._module.Matrix(words, scales, bias, packing, outputs)
        for index, part in enumerate(parts):
            first = 0
            for projection in part:
                weight = projection.weight
                grid = projection.stored if kept_group and isinstance(projection.stored, Coded) else None
                steps = _source(grid.scales) if grid else None
                floors = _source(grid.full_offsets()) if grid else None
                self._kernels.pack(_source(weight), steps, floors, matrix, index, first)
                if projection.bias is not None:
                    bias[:, index].flat[first : first + len(weight)] = projection.bias.float().numpy()
                first += len(weight)
        return PackedMatrix(Matrix(matrix), (words, scales, bias))

    def _kept_group(self, projections: Sequence[Projection]) -> int | None:
        """Weights that all come in 4 bits, in groups of one size, keep those groups. This is that size."""
        groups = {_four_bit_group(projection) for projection in projections}
        if len(groups) > 1 or self._precision == "float32":
            return None
        return groups.pop()

    def _packing(self, role: Role | None, kept_group: int | None, inputs: int) -> Any:
        if kept_group:  # Rotating such weights would take them off their grid.
            return self._module.Packing(self._module.Format.int4, False, kept_group, inputs)
        name = self._formats.get(role, "float32" if self._precision == "float32" else "int16")
        group = INT4_GROUP if name == "int4" else 0
        return self._module.Packing(self._module.Format[name], name in _ROTATED, group, inputs)


def _four_bit_group(projection: Projection) -> int | None:
    stored = projection.stored
    if not isinstance(stored, Coded) or stored.bits != 4 or stored.order is not None or stored.group % 32:
        return None
    return stored.group if bool((stored.scales >= 0).all()) else None


def _source(weight: Tensor) -> npt.NDArray[Any]:
    """As the kernels read it. NumPy has no bfloat16, so int16 stands for its bits."""
    if weight.dtype == torch.bfloat16:
        return weight.contiguous().view(torch.int16).numpy()
    return (weight if weight.dtype == torch.float16 else weight.float()).contiguous().numpy()
