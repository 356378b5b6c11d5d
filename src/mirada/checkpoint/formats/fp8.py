"""Block FP8: a matrix of 8-bit floats, and beside it a scale for each block of rows and columns."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.base import Quantization, repeated
from mirada.checkpoint.formats.codes import BlockShape, Fp8, span_of
from mirada.checkpoint.tensors import StoredTensors, not_finite
from mirada.core.errors import CheckpointError

SCALES = "_scale_inv"
"""What follows a matrix's name in that of its scales. Despite the name, they multiply."""
_RANDOM_SPREAD = 64  # The standard deviation of random codes is a seventh of the largest code.


@dataclass(frozen=True)
class BlockFp8(Quantization):
    rows: int
    columns: int

    methods = ("fp8",)
    kind_of_checkpoint = "an FP8 checkpoint"

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require(config.get("fmt", "e4m3") == "e4m3", "fmt", "e4m3")
        key = "weight_block_size"
        config.require(key in config, key, "given, as only block-scaled FP8 is supported")
        block = config.integers(key)
        config.require(len(block) == 2 and min(block) > 0, key, "two sizes")
        return cls(*block)

    @property
    def block(self) -> BlockShape:
        return self.rows, self.columns

    def stored_names(self, name: str) -> list[str]:
        return [name, name + SCALES]

    def holds(self, tensors: StoredTensors, name: str, shape: tuple[int, ...]) -> bool:
        return name + SCALES in tensors.names

    def read(self, tensors: StoredTensors, name: str, shape: tuple[int, ...], *part: int | slice) -> Fp8:
        codes_part = list(part)
        if part:
            rows, columns = part[-2:]
            assert isinstance(rows, slice) and isinstance(columns, slice)
            codes_part[-2:] = span_of(rows, self.rows, shape[-2]), span_of(columns, self.columns, shape[-1])
        codes = tensors.read(name, shape, *codes_part)
        scales = tensors.read(name + SCALES, self._scales_shape(shape), *part)
        if codes.dtype != torch.float8_e4m3fn:
            raise CheckpointError(f"tensor {name} has FP8 scales, but is not a matrix of FP8 values")
        matrix = Fp8(codes, scales, self.block)
        if not codes.is_meta and not matrix.is_finite():
            raise not_finite(name)
        return matrix

    def random_matrix(self, noise: Tensor, shape: tuple[int, ...]) -> Fp8:
        codes = (noise * _RANDOM_SPREAD).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = torch.full(self._scales_shape(shape), 1 / (_RANDOM_SPREAD * math.sqrt(shape[1])))
        return Fp8(repeated(codes, shape).view(torch.float8_e4m3fn), scales, self.block)

    def _scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *stack, rows, columns = shape
        return *stack, math.ceil(rows / self.rows), math.ceil(columns / self.columns)
