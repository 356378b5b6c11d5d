"""Lays matrices out for the kernels, in the format that the precision and their role call for."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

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


class Packed(NamedTuple):
    matrix: Matrix
    arrays: tuple[npt.NDArray[Any], ...]
    """The matrix points into these, and keeps nothing else but its sizes and format."""


class Packer:
    def __init__(self, module: ModuleType, kernels: Any, precision: Precision) -> None:
        self._module, self._kernels, self._precision, self._arena = module, kernels, precision, Arena()
        self._formats = _FORMATS.get(precision, {})
        if module.has_byte_dot:
            self._formats = self._formats | _WITH_BYTE_DOT.get(precision, {})

    def pack(self, projections: Sequence[Projection], gate: Projection | None, role: Role | None) -> Packed:
        parts = [[gate], projections] if gate else [projections]
        groups = {projection.grid and projection.grid.group for part in parts for projection in part}
        kept = groups.pop() if len(groups) == 1 and self._precision != "float32" else None
        outputs, inputs = sum(len(p.weight) for p in projections), projections[0].weight.shape[1]
        packing, panels = self._packing(role, kept, inputs), math.ceil(outputs / self._module.panel)
        scales, bias = self._arena.zeros((2, panels, len(parts), self._module.panel), np.float32)
        words = self._arena.zeros((panels, len(parts), packing.lines, self._module.panel), np.int32)
        matrix = self._module.Matrix(words, scales, bias, packing, outputs)
        for index, part in enumerate(parts):
            first = 0
            for projection in part:
                weight, grid = projection.weight, projection.grid if kept else None
                levels = (_source(grid.steps), _source(grid.floors)) if grid else (None, None)
                self._kernels.pack(_source(weight), *levels, matrix, index, first)
                if projection.bias is not None:
                    bias[:, index].flat[first : first + len(weight)] = projection.bias.float().numpy()
                first += len(weight)
        return Packed(Matrix(matrix), (words, scales, bias))

    def _packing(self, role: Role | None, kept_group: int | None, inputs: int) -> Any:
        """Weights that come in 4 bits keep their groups, and cannot be rotated."""
        if kept_group:
            return self._module.Packing(self._module.Format.int4, False, kept_group, inputs)
        name = self._formats.get(role, "float32" if self._precision == "float32" else "int16")
        return self._module.Packing(self._module.Format[name], name in _ROTATED, INT4_GROUP * (name == "int4"), inputs)


def _source(weight: Tensor) -> npt.NDArray[Any]:
    if weight.dtype == torch.bfloat16:
        return weight.contiguous().view(torch.int16).numpy()
    return (weight if weight.dtype == torch.float16 else weight.float()).contiguous().numpy()
