"""Products with FP8 weights, with their bias, activation and sum in the same kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mirada.ops.activation import Activation
from mirada.ops.cuda.kernels.activations import activate
from mirada.ops.cuda.kernels.tiles import Tile, operand, sum_parts, tile_product

# Programs go down this many tiles of rows before moving on, so that they find the weights in the L2 cache.
_BAND = tl.constexpr(16)


class ProductPlan(NamedTuple):
    tile: Tile
    runs: int = 1
    """The inputs are split among so many programs, whose sums another kernel adds."""


@triton.jit
def tile_columns(tile, outputs, GATED: tl.constexpr, OUTPUTS: tl.constexpr):
    """The rows of the weight that make up a tile. With a gate, each of the gate's stands before its partner."""
    lanes = tl.arange(0, OUTPUTS)
    if GATED:
        own = tile * (OUTPUTS // 2) + lanes // 2
        columns = tl.where(own < outputs // 2, own + lanes % 2 * (outputs // 2), outputs)
    else:
        columns = tile * OUTPUTS + lanes
    return columns


@triton.jit
def store_tile(
    total, bias, out, row_inside, tile, outputs, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr
):  # fmt: skip
    """Stores a tile of sums, [rows, columns] float32. `out` points to each of its rows."""
    OUTPUTS: tl.constexpr = total.shape[1]
    if bias is not None:
        columns = tile_columns(tile, outputs, GATED, OUTPUTS)
        total += tl.load(bias + columns, columns < outputs, other=0.0).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], OUTPUTS // 2, 2)))
        y = activate(gate, ACTIVATION) * up
        places = tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
        width = outputs // 2
    else:
        y = activate(total, ACTIVATION)
        places = tile * OUTPUTS + tl.arange(0, OUTPUTS)
        width = outputs
    target = out[:, None] + places[None, :]
    inside = row_inside[:, None] & (places < width)[None, :]
    if ADD:
        y += tl.load(target, inside, other=0.0).to(tl.float32)
    tl.store(target, y.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["row_count", "steps"])
def _product(
    x, x_scales, weight, scales, bias, out, stride, row_count,
    outputs: tl.constexpr, inputs: tl.constexpr, steps,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The grid's second axis splits the inputs into runs of `steps`. Their sums lie side by side in a row of `out`."""
    in_a_band = _BAND * tl.cdiv(outputs, OUTPUTS)
    top = tl.program_id(0) // in_a_band * _BAND
    place = tl.program_id(0) % in_a_band
    height = tl.minimum(tl.cdiv(row_count, ROWS) - top, _BAND)
    rows = (top + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tile = place // height
    columns = tile_columns(tile, outputs, GATED, OUTPUTS)
    first = tl.program_id(1) * steps
    last = tl.minimum(first + steps, tl.cdiv(inputs, INPUTS))
    total = tile_product(
        x, x_scales, rows, rows < row_count, weight, scales, columns, outputs, inputs, first, last, INPUTS, STAGES
    )
    targets = out + rows * stride + tl.program_id(1) * outputs
    store_tile(total, bias, targets, rows < row_count, tile, outputs, ACTIVATION, GATED, ADD)


def product(
    x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, activation: Activation | None, gated: bool,
    add_to: Tensor | None, plan: ProductPlan,
) -> Tensor:  # fmt: skip
    """As `Ops.linear`. x is [rows, inputs], `weight` is [outputs, inputs], and `scales` are as in `tiles.py`."""
    rows = x.shape[0]
    outputs, inputs = weight.shape
    add = add_to is not None
    width = outputs // 2 if gated else outputs
    out = x.new_empty((rows, width)) if add_to is None else add_to
    tile, runs = plan
    x = x.contiguous()
    if not rows:
        return out
    tiles = -(-rows // tile.rows) * -(-outputs // tile.outputs)
    all_steps = -(-inputs // tile.inputs)
    whole = runs == 1
    target = out if whole else x.new_empty((rows, runs, outputs), dtype=torch.float32)
    _product[tiles, runs](
        *operand(x, weight), weight, scales, bias if whole else None, target, target.stride(0),
        rows, outputs, inputs, -(-all_steps // runs), activation, gated, add and whole,
        tile.rows, tile.outputs, tile.inputs, tile.stages,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if not whole:
        sum_parts(target, None, bias, out, add)
    return out
