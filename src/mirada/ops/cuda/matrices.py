"""Packed weights and their products: cuBLAS for plain ones, Triton for FP8."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.checkpoint.codes import Fp8
from mirada.core.errors import CheckpointError
from mirada.ops.cuda import fp8
from mirada.ops.cuda.tiles import GROUP
from mirada.ops.interface import Projection


class Storage(NamedTuple):
    """One matrix on the card, or a stack of them."""

    weight: Tensor
    """[..., outputs, inputs]"""
    scales: Tensor | None
    """[..., inputs / GROUP, outputs] float32, for FP8. With one for each output, rows join and interleave freely."""

    @classmethod
    def empty(cls, parts: Sequence[Projection], dtype: torch.dtype, device: torch.device, *stack: int) -> "Storage":
        """Room for the rows of all `parts`. FP8 in blocks of another width than GROUP is dequantised."""
        outputs, inputs = sum(_shape(part)[0] for part in parts), _shape(parts[0])[1]
        if not all(map(_kept, parts)):
            return cls(torch.empty(*stack, outputs, inputs, dtype=dtype, device=device), None)
        codes = torch.empty(*stack, outputs, inputs, dtype=fp8.storage_type(dtype, device), device=device)
        return cls(codes, torch.empty(*stack, -(-inputs // GROUP), outputs, dtype=torch.float32, device=device))

    def at(self, index: int) -> "Storage":
        return Storage(self.weight[index], None if self.scales is None else self.scales[index])

    def fill(self, rows: slice, part: Projection) -> None:
        # Moved first, so that it is the card that converts and transposes.
        if self.scales is None:
            self.weight[rows] = part.weight.to(self.weight.device)
        elif kept := _kept(part):
            self.weight.view(torch.uint8)[rows] = kept.codes.view(torch.uint8).to(self.weight.device)
            self.scales[:, rows] = kept.row_scales().to(self.weight.device).t()
        else:
            raise CheckpointError("only some experts of a layer are in FP8, which is not supported on a GPU")


@dataclass(frozen=True)
class Packed:
    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    gated: bool
    """Whether the first half of the outputs is a gate."""
    outputs: int
    """The gate's included."""
    dtype: torch.dtype
    """That of the activations."""


def pack(
    projections: Sequence[Projection], gate: Projection | None, dtype: torch.dtype, device: torch.device
) -> Packed:
    parts = [gate, *projections] if gate else projections
    storage, first = Storage.empty(parts, dtype, device), 0
    biased = any(part.bias is not None for part in parts)
    bias = torch.zeros(len(storage.weight), dtype=dtype, device=device) if biased else None
    for part in parts:
        rows = slice(first, first + _shape(part)[0])
        storage.fill(rows, part)
        if bias is not None and part.bias is not None:
            bias[rows] = part.bias.to(device)
        first = rows.stop
    return Packed(*storage, bias, gate is not None, first, dtype)


def product(x: Tensor, matrix: Packed, add_to: Tensor | None = None) -> Tensor:
    """x W + b over all outputs, a gate's included. With `add_to`, it is added to that in place."""
    if matrix.scales is not None:
        return fp8.product(x, matrix.weight, matrix.scales, matrix.bias, add_to)
    if add_to is None:
        return F.linear(x, matrix.weight, matrix.bias)
    if matrix.bias is None:
        return add_to.addmm_(x, matrix.weight.t())
    return add_to.add_(F.linear(x, matrix.weight, matrix.bias))


def embed(table: Packed, ids: Tensor) -> Tensor:
    if table.scales is None:
        return F.embedding(ids, table.weight)
    values = F.embedding(ids, table.weight.view(torch.uint8)).view(torch.float8_e4m3fn).float()
    scales = table.scales.t().index_select(0, ids)[..., None].expand(-1, -1, GROUP).flatten(1)
    return (values * scales[:, : values.shape[1]]).to(table.dtype)


def _kept(part: Projection) -> Fp8 | None:
    return part.stored if isinstance(part.stored, Fp8) and part.stored.block[1] == GROUP else None


def _shape(part: Projection) -> torch.Size:
    return (part.stored.codes if isinstance(part.stored, Fp8) else part.stored).shape
