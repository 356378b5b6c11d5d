"""Rotary positions: the table of a step, and turning heads by it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TABLE_ROWS = 8
_HEADS = 16


@triton.jit(do_not_specialize=["rows", "axis_stride", "row_stride"])
def _table(
    positions,
    frequencies,
    axes,
    out,
    rows,
    axis_stride,
    row_stride,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (pair < PAIRS)
    axis = tl.load(axes + pair, pair < PAIRS, other=0).to(tl.int64)
    position = tl.load(positions + axis * axis_stride + row * row_stride, inside, other=0.0)
    angle = position * tl.load(frequencies + pair, pair < PAIRS, other=0.0)
    tl.store(out + row * (2 * PAIRS) + pair, tl.cos(angle), inside)
    tl.store(out + row * (2 * PAIRS) + PAIRS + pair, tl.sin(angle), inside)


@triton.jit
def _rotate(
    x,
    table,
    row_stride,
    head_stride,
    table_stride,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1).to(tl.int64) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (pair < PAIRS)
    cos = tl.load(table + row * table_stride + pair, pair < PAIRS, other=0.0)
    sin = tl.load(table + row * table_stride + PAIRS + pair, pair < PAIRS, other=0.0)
    place = x + row * row_stride + head * head_stride + pair
    a = tl.load(place, inside, other=0.0).to(tl.float32)
    b = tl.load(place + PAIRS, inside, other=0.0).to(tl.float32)
    tl.debug_barrier()  # Several warps may hold the same element, and all must read it before one writes.
    tl.store(place, (a * cos - b * sin).to(x.dtype.element_ty), inside)
    tl.store(place + PAIRS, (b * cos + a * sin).to(x.dtype.element_ty), inside)


def table(positions: Tensor, frequencies: Tensor, axes: Tensor) -> Tensor:
    rows = positions.shape[1]
    pairs = frequencies.shape[0]
    out = torch.empty((rows, 2 * pairs), dtype=torch.float32, device=positions.device)
    block = 1 << (pairs - 1).bit_length()
    _table[(-(-rows // _TABLE_ROWS),)](
        positions, frequencies, axes, out, rows, *positions.stride(), pairs, _TABLE_ROWS, block
    )
    return out


def rotate(x: Tensor, table: Tensor) -> None:
    """The last axes of both have no gaps."""
    rows, heads, _ = x.shape
    pairs = table.shape[1] // 2
    block = 1 << (pairs - 1).bit_length()
    _rotate[rows, -(-heads // _HEADS)](x, table, x.stride(0), x.stride(1), table.stride(0), heads, pairs, _HEADS, block)
