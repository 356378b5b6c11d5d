"""A mixture of experts in four launches: group the rows, gate and up, down, and the weighted sum."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mirada.checkpoint.formats.codes import Coded
from mirada.core.errors import CheckpointError
from mirada.ops.activation import Activation
from mirada.ops.cuda.codes import with_order
from mirada.ops.cuda.kernels.activations import activate
from mirada.ops.cuda.kernels.coded import WORDS, Codes, coded_tile_product
from mirada.ops.cuda.kernels.routing import grouped, route
from mirada.ops.cuda.kernels.tiles import EXACT_TILE, Tile, operand, sum_parts, tile_product
from mirada.ops.cuda.matrices import Storage, widened
from mirada.ops.interface import Expert, Projection, Routing

__all__ = ["experts", "pack_experts", "route"]

# For few, some and many rows of an average expert.
_PLAIN = (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 128, 64, 8, 3))
_FP8 = (Tile(16, 64, 128, 4, 4), Tile(64, 128, 128, 4, 3), Tile(64, 128, 128, 4, 3))
_WIDENED = (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 3), Tile(64, 128, 64, 4, 3))
_CODED = (Tile(16, 64, 128, 4, 3), Tile(32, 128, 128, 4, 3), Tile(64, 128, 128, 4, 2))
_TILES = {torch.float8_e4m3fn: _FP8, torch.uint8: _WIDENED}


class Stacks(NamedTuple):
    gate_up: Storage
    down: Storage

    def tensors(self) -> list[Tensor]:
        return self.gate_up.tensors() + self.down.tensors()

    def weights_of(self, index: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """One expert's gate, up and down."""
        gate_up = widened(*self.gate_up.at(index), dtype)
        return gate_up[0::2], gate_up[1::2], widened(*self.down.at(index), dtype)


def pack_experts(
    experts: Iterable[Expert], dtype: torch.dtype, device: torch.device, alternating: bool = True
) -> Stacks:
    """Rows of gate and up alternate, so that a tile holds each beside its partner. If not, all of up come first."""
    count = operator.length_hint(experts)
    if not count:
        experts = list(experts)
        count = len(experts)
    for index, (gate, up, down) in enumerate(experts):
        if any(part.bias is not None for part in (gate, up, down)):
            raise ValueError("experts with biases are not supported on a GPU")
        if index == 0:
            stacks = Stacks(
                Storage.empty([gate, up], dtype, device, count), Storage.empty([down], dtype, device, count)
            )
        stacks = Stacks(_ready_for(stacks.gate_up, gate, up), _ready_for(stacks.down, down))
        hidden = stacks.down.weight.shape[2]
        stacks.gate_up.at(index).fill(slice(0, None, 2) if alternating else slice(hidden, None), gate)
        stacks.gate_up.at(index).fill(slice(1, None, 2) if alternating else slice(hidden), up)
        stacks.down.at(index).fill(slice(None), down)
    return stacks


def _ready_for(stack: Storage, *parts: Projection) -> Storage:
    """Any expert may be the first whose columns are reordered: GPTQ leaves those alone that it never saw used."""
    coded = [part.stored for part in parts if isinstance(part.stored, Coded)]
    if not isinstance(stack.weight, Codes) or all(matrix.order is None for matrix in coded):
        return stack
    if not coded[0].has_order_of(coded[-1]):
        raise CheckpointError("an expert's gate and up have different activation orders, which a GPU does not support")
    return Storage(with_order(stack.weight), None) if stack.weight.order is None else stack


@triton.jit
def _product(
    x, x_scales, weight, scales, out, order, tiles, outputs, inputs, width, weight_stride, scales_stride,
    PER_ROW: tl.constexpr, GATE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Row p of `out` is row p // PER_ROW of x times the weight of pair p's expert. GATE is an activation, or None.

    With BITS, `weight` and `scales` are the words and lines of `Codes`.
    """
    across = tl.cdiv(outputs, OUTPUTS)
    tile = tiles + 3 * (tl.program_id(0) // across)
    part = tl.program_id(0) % across
    expert = tl.load(tile).to(tl.int64)
    first = tl.load(tile + 1)
    end = tl.load(tile + 2)
    if first < end:
        inside = first + tl.arange(0, ROWS) < end
        pairs = tl.load(order + first + tl.arange(0, ROWS), inside, other=0)
        rows = (pairs // PER_ROW).to(tl.int64)
        columns = part * OUTPUTS + tl.arange(0, OUTPUTS)
        own_weight = weight + expert * weight_stride
        steps = tl.cdiv(inputs, INPUTS)
        if BITS:
            lines = scales + expert * scales_stride
            y = coded_tile_product(
                x, rows, inside, own_weight, lines, columns, outputs, inputs, 0, steps, BITS, GROUP, STAGES
            )
        elif scales is None:
            y = tile_product(
                x, None, rows, inside, own_weight, None, columns, outputs, inputs, 0, steps, INPUTS, STAGES
            )
        else:
            own_scales = scales + expert * scales_stride
            y = tile_product(
                x, x_scales, rows, inside, own_weight, own_scales, columns, outputs, inputs, 0, steps, INPUTS, STAGES
            )
        if GATE is None:
            _store(out, y, pairs, inside, columns, width)
        else:
            gate, up = tl.split(tl.reshape(y, (ROWS, OUTPUTS // 2, 2)))
            halves = part * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
            _store(out, activate(gate, GATE) * up, pairs, inside, halves, width)


@triton.jit
def _store(out, y, rows, row_inside, columns, width):
    target = out + rows.to(tl.int64)[:, None] * width + columns[None, :]
    tl.store(target, y.to(out.dtype.element_ty), row_inside[:, None] & (columns < width)[None, :])


def experts(x: Tensor, experts: Stacks, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
    rows, per_row = routing.chosen.shape
    count, width, hidden = experts.down.weight.shape
    if not rows:
        return add_to
    pairs = rows * per_row
    # The two products share their tiles of rows, so a coded one, which needs more shared memory, decides.
    deciding = experts.gate_up if isinstance(experts.gate_up.weight, Codes) else experts.down
    tile = _tile_for(pairs / count, x.dtype, deciding.weight)
    groups = grouped(routing.chosen, count, tile.rows)
    inner = x.new_empty((pairs, hidden))
    parts = x.new_empty((rows, per_row, width))
    _multiply(x, experts.gate_up, inner, routing.chosen, groups, activation, tile)
    _multiply(inner, experts.down, parts, routing.chosen, groups, None, tile)
    sum_parts(parts, routing.weights.contiguous(), None, add_to, add=True)
    return add_to


def _tile_for(rows_per_expert: float, dtype: torch.dtype, weight: Tensor | Codes) -> Tile:
    if dtype == torch.float32:
        return EXACT_TILE
    few, some, many = _CODED if isinstance(weight, Codes) else _TILES.get(weight.dtype, _PLAIN)
    if rows_per_expert <= 16:
        return few
    return some if rows_per_expert <= 96 else many


def _multiply(
    x: Tensor, stack: Storage, out: Tensor, chosen: Tensor, groups: tuple[Tensor, Tensor], gate: str | None, tile: Tile
) -> None:
    """x has a row for each row of `chosen`, or for each of its pairs."""
    weight, scales = stack
    order, tiles = groups
    count, outputs, inputs = weight.shape
    bits = group = 0
    if isinstance(weight, Codes):
        if weight.order is not None:
            orders = weight.order[chosen.clamp(max=count - 1)].view(len(x), -1)
            x = x.gather(1, orders.long()).view(-1, inputs)
        bits = weight.bits
        group = weight.group
        tile = tile._replace(inputs=16 // bits * WORDS)
        scales = weight.lines
        weight = weight.words
    _product[(tiles.shape[0] * -(-outputs // tile.outputs),)](
        *operand(x, weight), weight, scales, out, order, tiles, outputs, inputs, out.shape[-1], weight.stride(0),
        0 if scales is None else scales.stride(0), chosen.numel() // len(x), gate, bits, group,
        tile.rows, tile.outputs, tile.inputs, tile.stages, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
