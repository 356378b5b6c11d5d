"""Packed weights and their products."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.ops.interface import Projection


@dataclass(frozen=True)
class Packed:
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None
    gated: bool
    """Whether the first half of the outputs is a gate."""
    outputs: int
    """The gate's included."""


def pack(
    projections: Sequence[Projection], gate: Projection | None, dtype: torch.dtype, device: torch.device
) -> Packed:
    parts = [gate, *projections] if gate else projections
    sizes = [len(part.weight) for part in parts]
    weight = torch.empty(sum(sizes), parts[0].weight.shape[1], dtype=dtype, device=device)
    for rows, part in zip(weight.split(sizes), parts, strict=True):
        rows.copy_(part.weight)
    bias = None
    if any(part.bias is not None for part in parts):
        biases = [torch.zeros(size) if p.bias is None else p.bias for p, size in zip(parts, sizes, strict=True)]
        bias = torch.cat([values.to(device, dtype) for values in biases])
    return Packed(weight, bias, gate is not None, sum(sizes))


def product(x: Tensor, matrix: Packed, add_to: Tensor | None = None) -> Tensor:
    """x W + b over all outputs, a gate's included. With `add_to`, it is added to that in place."""
    if add_to is None:
        return F.linear(x, matrix.weight, matrix.bias)
    if matrix.bias is None:
        return add_to.addmm_(x, matrix.weight.t())
    return add_to.add_(F.linear(x, matrix.weight, matrix.bias))


def embed(table: Packed, ids: Tensor) -> Tensor:
    return F.embedding(ids, table.weight)
