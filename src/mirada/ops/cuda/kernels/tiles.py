"""The kernels that FP8 products and experts share.

A weight is [outputs, inputs], of the activations' type or in FP8 with scales [inputs / GROUP, outputs]. FP8 comes as
float8_e4m3fn, to be multiplied with quantised activations, or as bytes, to be widened to the activations' type.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = 128
"""The inputs that share a scale."""
_GROUP = tl.constexpr(GROUP)
_QUANTISED_ROWS = 16
_SUMMED_COLUMNS = 512


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    """Divides GROUP."""
    warps: int
    stages: int


EXACT_TILE = Tile(16, 32, 32, 4, 2)
"""For float32, which no tensor core multiplies exactly."""


@triton.jit
def tile_product(
    x, x_scales, rows, row_inside, weight, scales, columns, outputs, inputs, first, last,
    INPUTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """These `rows` (int64) of x times these `columns` of the output, over inputs `first` to `last`, in float32.

    `first` and `last` count steps of INPUTS. Either kind of scales may be None.
    """
    places = tl.arange(0, INPUTS)
    column_inside = columns < outputs
    left = x + rows[:, None] * inputs + places[None, :]
    right = weight + columns.to(tl.int64)[None, :] * inputs + places[:, None]
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    # Stages that are named on the loop also fetch the scales ahead.
    for step in tl.range(first, last, num_stages=STAGES):
        start = step * INPUTS
        inside = start + places < inputs
        a = tl.load(left + start, row_inside[:, None] & inside[None, :], other=0.0)
        b = tl.load(right + start, inside[:, None] & column_inside[None, :], other=0.0)
        if scales is None:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            group = start // _GROUP
            scale = tl.load(scales + group * outputs + columns, column_inside, other=0.0)
            if x_scales is None:
                # In the places of a float16's sign, exponent and mantissa, a code's bits give 1/256 of its value.
                bits = b.to(tl.uint16)
                widened = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
                part = tl.dot(a, widened.to(tl.float32).to(a.dtype), input_precision="ieee")
                total += part * (scale * 256.0)[None, :]
            else:
                x_scale = tl.load(x_scales + rows * tl.cdiv(inputs, _GROUP) + group, row_inside, other=0.0)
                total += tl.dot(a, b) * x_scale[:, None] * scale[None, :]
    return total


@triton.jit(do_not_specialize=["row_count"])
def _quantise(x, codes, scales, row_count, inputs, ROWS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * _GROUP + tl.arange(0, _GROUP)
    places = rows[:, None] * inputs + columns[None, :]
    inside = (rows < row_count)[:, None] & (columns < inputs)[None, :]
    values = tl.load(x + places, inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448.0
    tl.store(codes + places, (values / scale[:, None]).to(codes.dtype.element_ty), inside)  # The cast saturates.
    tl.store(scales + rows * tl.num_programs(1) + tl.program_id(1), scale, rows < row_count)


def operand(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """[rows, inputs] as `tile_product` takes it beside this weight, and its scales [rows, inputs / GROUP] if any."""
    x = x.contiguous()
    if weight.dtype != torch.float8_e4m3fn:
        return x, None
    rows, inputs = x.shape
    groups = -(-inputs // GROUP)
    codes = weight.new_empty((rows, inputs))
    scales = x.new_empty((rows, groups), dtype=torch.float32)
    _quantise[-(-rows // _QUANTISED_ROWS), groups](x, codes, scales, rows, inputs, _QUANTISED_ROWS)
    return codes, scales


@triton.jit
def _sum_parts(parts, shares, bias, out, stride, width, COUNT: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(COUNT):
        part = tl.load(parts + (row * COUNT + index) * width + columns, inside, other=0.0).to(tl.float32)
        if shares is not None:
            share = tl.load(shares + row * COUNT + index)
            part = tl.where(share == 0, 0.0, part * share)  # A part without a share may never have been written.
        total += part
    if bias is not None:
        total += tl.load(bias + columns, inside, other=0.0).to(tl.float32)
    if ADD:
        total += tl.load(out + row * stride + columns, inside, other=0.0).to(tl.float32)
    tl.store(out + row * stride + columns, total.to(out.dtype.element_ty), inside)


def sum_parts(parts: Tensor, shares: Tensor | None, bias: Tensor | None, out: Tensor, add: bool) -> None:
    """Sums [rows, count, width], weighted by [rows, count], in a fixed order, and stores that in `out` or adds it."""
    rows, count, width = parts.shape
    grid = (rows, -(-width // _SUMMED_COLUMNS))
    _sum_parts[grid](parts, shares, bias, out, out.stride(0), width, count, add, _SUMMED_COLUMNS)
