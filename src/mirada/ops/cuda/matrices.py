"""Packed weights and their products, by cuBLAS or Triton as `plans.py` decides."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.checkpoint.formats.codes import Coded, Fp8
from mirada.core.errors import CheckpointError
from mirada.ops.activation import Activation
from mirada.ops.cuda import codes
from mirada.ops.cuda.coded_plans import coded_plan
from mirada.ops.cuda.kernels import activations, coded, products
from mirada.ops.cuda.kernels.coded import Codes
from mirada.ops.cuda.kernels.tiles import GROUP
from mirada.ops.cuda.plans import plan_for
from mirada.ops.interface import Projection


class Storage(NamedTuple):
    """One matrix on the card, or a stack of them."""

    weight: Tensor | Codes
    """[..., outputs, inputs]"""
    scales: Tensor | None
    """[..., inputs / GROUP, outputs] float32, for FP8. With one for each output, rows join and interleave freely."""

    @classmethod
    def empty(cls, parts: Sequence[Projection], dtype: torch.dtype, device: torch.device, *stack: int) -> "Storage":
        """Holds the rows of all `parts`. FP8 in blocks of another width than GROUP is dequantised."""
        if kept := codes.empty_codes([part.stored for part in parts], dtype, device, *stack):
            return cls(kept, None)
        outputs = sum(_shape(part)[0] for part in parts)
        inputs = _shape(parts[0])[1]
        if not all(map(_kept_fp8, parts)):
            return cls(torch.empty(*stack, outputs, inputs, dtype=dtype, device=device), None)
        weight = torch.empty(*stack, outputs, inputs, dtype=storage_type(dtype, device), device=device)
        return cls(weight, torch.empty(*stack, -(-inputs // GROUP), outputs, dtype=torch.float32, device=device))

    def at(self, index: int) -> "Storage":
        return Storage(self.weight[index], None if self.scales is None else self.scales[index])

    def tensors(self) -> list[Tensor]:
        weight = self.weight
        held = (weight, self.scales) if isinstance(weight, Tensor) else (weight.words, weight.lines, weight.order)
        return [tensor for tensor in held if tensor is not None]

    def fill(self, rows: slice, part: Projection) -> None:
        # Moved first, so that it is the card that converts and transposes.
        if isinstance(self.weight, Codes):
            if not codes.holds(self.weight, part.stored):
                raise CheckpointError("the experts of a layer are quantised differently, which a GPU does not support")
            codes.fill(self.weight, rows, cast(Coded, part.stored))
        elif self.scales is None:
            self.weight[rows] = part.weight.to(self.weight.device)
        elif kept := _kept_fp8(part):
            self.weight.view(torch.uint8)[rows] = kept.codes.view(torch.uint8).to(self.weight.device)
            self.scales[:, rows] = kept.row_scales().to(self.weight.device).t()
        else:
            raise CheckpointError("only some experts of a layer are in FP8, which is not supported on a GPU")


class PackedBands(NamedTuple):
    """Matrices that no one layout holds, such as coded and plain ones. Their outputs lie side by side."""

    matrices: tuple["Packed", ...]


@dataclass(frozen=True)
class Packed:
    weight: Tensor | Codes | PackedBands
    """[outputs, inputs]"""
    scales: Tensor | None = None
    bias: Tensor | None = None
    gated: bool = False
    """Whether the first half of the outputs is a gate."""


def pack(
    projections: Sequence[Projection], gate: Projection | None, dtype: torch.dtype, device: torch.device
) -> Packed:
    parts = [gate, *projections] if gate else projections
    runs = [list(run) for _, run in itertools.groupby(parts, _band_of)]
    if len(runs) > 1:
        return Packed(PackedBands(tuple(pack(run, None, dtype, device) for run in runs)), gated=gate is not None)
    storage = Storage.empty(parts, dtype, device)
    first = 0
    biased = any(part.bias is not None for part in parts)
    bias = torch.zeros(storage.weight.shape[0], dtype=dtype, device=device) if biased else None
    for part in parts:
        rows = slice(first, first + _shape(part)[0])
        storage.fill(rows, part)
        if bias is not None and part.bias is not None:
            bias[rows] = part.bias.to(device)
        first = rows.stop
    return Packed(*storage, bias, gate is not None)


def linear(x: Tensor, matrix: Packed, activation: Activation | None = None, add_to: Tensor | None = None) -> Tensor:
    """As `Ops.linear`."""
    plain = activation is None and not matrix.gated
    weight = matrix.weight
    if isinstance(weight, PackedBands):
        y = torch.cat([linear(x, band) for band in weight.matrices], dim=1)
    else:
        if isinstance(weight, Codes):
            x = x if weight.order is None else x.index_select(1, weight.order)
            plan = coded_plan(x, weight)
            multiply = functools.partial(coded.product, x, weight, matrix.bias)
        else:
            plan = plan_for(x, weight)
            multiply = functools.partial(products.product, x, weight, matrix.scales, matrix.bias)
        if plan is None:
            values = coded.widen(weight) if isinstance(weight, Codes) else weight
            if plain and add_to is not None and matrix.bias is None:
                return add_to.addmm_(x, values.t())
            y = F.linear(x, values, matrix.bias)
        elif plain or plan.runs == 1:
            return multiply(activation, matrix.gated, add_to, plan)
        else:
            # An activation needs the whole sum, which no program has when the inputs are split among several.
            y = multiply(None, False, None, plan)
    if not plain:
        y = activations.activated(y, activation, matrix.gated)
    return y if add_to is None else add_to.add_(y)


def embed(table: Packed, ids: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(table.weight, Codes):
        return codes.in_order_of_inputs(table.weight, coded.widen(table.weight, ids))
    weight = cast(Tensor, table.weight)
    if table.scales is None:
        return F.embedding(ids, weight)
    return widened(F.embedding(ids, weight.view(torch.uint8)), table.scales.index_select(1, ids), dtype)


def widened(weight: Tensor | Codes, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values of a `Storage` of one matrix."""
    if isinstance(weight, Codes):
        return codes.values_of(weight)
    if scales is None:
        return weight
    factors = scales.t()[..., None].expand(-1, -1, GROUP).flatten(1)
    return (weight.view(torch.float8_e4m3fn).float() * factors[:, : weight.shape[1]]).to(dtype)


def storage_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """How to keep FP8 weights, which decides how they are multiplied."""
    capable = device.type != "cpu" and torch.cuda.get_device_capability(device) >= (8, 9)
    return torch.float8_e4m3fn if capable and dtype != torch.float32 else torch.uint8


def plain_product(x: Tensor, matrix: Packed) -> Tensor:
    """[rows, inputs] -> [rows, outputs] in PyTorch alone, with the bias but before any gate."""
    if isinstance(matrix.weight, PackedBands):
        return torch.cat([plain_product(x, band) for band in matrix.weight.matrices], dim=1)
    return F.linear(x, widened(matrix.weight, matrix.scales, x.dtype), matrix.bias)


def _band_of(part: Projection) -> object:
    """Coded parts are joined whatever their bits and groups, since another launch would cost more than it saves."""
    if not isinstance(part.stored, Coded):
        return None
    return [] if part.stored.order is None else part.stored.order.tolist()


def _kept_fp8(part: Projection) -> Fp8 | None:
    return part.stored if isinstance(part.stored, Fp8) and part.stored.block[1] == GROUP else None


def _shape(part: Projection) -> torch.Size:
    return part.stored.shape
