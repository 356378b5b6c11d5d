"""Products with block-scaled FP8 weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mirada.ops.cuda.tiles import EXACT_TILE, Tile, operand, sum_parts, tile_product

_FEW, _SOME = Tile(16, 32, 128, 2, 5), Tile(64, 64, 128, 4, 3)
_MANY, _MANY_WIDENED = Tile(64, 128, 128, 4, 3), Tile(64, 128, 64, 4, 3)
_FULL_CARD = 128  # with fewer tiles than this, the inputs are split among programs too
_LEAST_STEPS = 4  # for each of those
_BAND = tl.constexpr(16)  # programs go down this many tiles of rows before moving on, to find weights in the L2 cache


@triton.jit(do_not_specialize=["row_count", "steps"])
def _product(
    x, x_scales, weight, scales, bias, out, stride, row_count, outputs, inputs, steps,
    ADD: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The grid's second axis splits the inputs into runs of `steps`. Their sums lie side by side in a row of `out`."""
    in_a_band = _BAND * tl.cdiv(outputs, OUTPUTS)
    top, place = tl.program_id(0) // in_a_band * _BAND, tl.program_id(0) % in_a_band
    height = tl.minimum(tl.cdiv(row_count, ROWS) - top, _BAND)
    rows = (top + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = place // height * OUTPUTS + tl.arange(0, OUTPUTS)
    first = tl.program_id(1) * steps
    last = tl.minimum(first + steps, tl.cdiv(inputs, INPUTS))
    total = tile_product(
        x, x_scales, rows, rows < row_count, weight, scales, columns, outputs, inputs, first, last, INPUTS, STAGES
    )
    target = out + rows[:, None] * stride + tl.program_id(1) * outputs + columns[None, :]
    inside = (rows < row_count)[:, None] & (columns < outputs)[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < outputs, other=0.0).to(tl.float32)[None, :]
    if ADD:
        total += tl.load(target, inside, other=0.0).to(tl.float32)
    tl.store(target, total.to(out.dtype.element_ty), inside)


def storage_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """How to keep FP8 weights, which decides how they are multiplied."""
    capable = device.type != "cpu" and torch.cuda.get_device_capability(device) >= (8, 9)
    return torch.float8_e4m3fn if capable and dtype != torch.float32 else torch.uint8


def product(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
    rows, (outputs, inputs), add = x.shape[0], weight.shape, add_to is not None
    out = x.new_empty((rows, outputs)) if add_to is None else add_to
    if not rows:
        return out
    tile = _tile(rows, x.dtype, weight.dtype)
    tiles, all_steps = -(-rows // tile.rows) * -(-outputs // tile.outputs), -(-inputs // tile.inputs)
    runs = 1
    while runs < 8 and tiles * runs < _FULL_CARD and all_steps >= 2 * runs * _LEAST_STEPS:
        runs *= 2
    whole = runs == 1
    target = out if whole else x.new_empty((rows, runs, outputs), dtype=torch.float32)
    _product[tiles, runs](
        *operand(x, weight), weight, scales, bias if whole else None, target, target.stride(0),
        rows, outputs, inputs, -(-all_steps // runs), add and whole, tile.rows, tile.outputs, tile.inputs, tile.stages,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if not whole:
        sum_parts(target, None, bias, out, add)
    return out


def _tile(rows: int, dtype: torch.dtype, stored: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return EXACT_TILE
    if rows <= 256:
        return _FEW if rows <= 32 else _SOME
    return _MANY_WIDENED if stored == torch.uint8 else _MANY
