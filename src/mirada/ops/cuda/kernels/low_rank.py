"""Adapters' updates to a product, in two kernels: down to the rank, and up again.

A program serves one slot in one block of rows, and ends at once if no row of the block has that slot. So the grid does
not depend on which rows have which adapter, and a CUDA graph can hold it.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mirada.core.adapters import ModuleUpdate
from mirada.ops.low_rank import LowRanks, LowRankSizes

_ROWS = 16
_RANKS = 16
_INPUTS = 128
_OUTPUTS = 128
_MOST_SPLITS = 8  # The inputs are divided among so many programs, or a step of few rows would leave the card idle.


@triton.jit(do_not_specialize=["row_count"])
def _down(
    x, x_stride, slots, slot_stride, row_count, ranks, down, narrow,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, STEPS: tl.constexpr,
    ROWS: tl.constexpr, RANKS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Fills `narrow`, [rows, SPLITS, PARTS * RANK] float32, with the sums over each split's STEPS * INPUTS inputs."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    slot = tl.program_id(1)
    split = tl.program_id(2) % SPLITS
    first = tl.program_id(2) // SPLITS * RANKS
    own = tl.load(slots + rows * slot_stride, rows < row_count, other=-1) == slot
    rank = tl.load(ranks + slot * PARTS + first // RANK)
    if (tl.max(own.to(tl.int32), axis=0) > 0) & (first % RANK < rank):
        columns = first + tl.arange(0, RANKS)
        weights = down + (slot * (PARTS * RANK) + columns).to(tl.int64)[None, :] * WIDTH
        total = tl.zeros((ROWS, RANKS), tl.float32)
        for step in range(STEPS):
            places = (split * STEPS + step) * INPUTS + tl.arange(0, INPUTS)
            inside = places < WIDTH
            a = tl.load(x + rows[:, None] * x_stride + places[None, :], own[:, None] & inside[None, :], other=0.0)
            b = tl.load(weights + places[:, None], inside[:, None], other=0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
        tl.store(narrow + (rows[:, None] * SPLITS + split) * (PARTS * RANK) + columns[None, :], total, own[:, None])


@triton.jit(do_not_specialize=["row_count"])
def _up(
    narrow, slots, slot_stride, row_count, ranks, bounds, up, affine, y, y_stride,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, RANKS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    slot = tl.program_id(1)
    part = tl.program_id(2) % PARTS
    first = tl.load(bounds + part) + tl.program_id(2) // PARTS * OUTPUTS
    end = tl.load(bounds + part + 1)
    own = tl.load(slots + rows * slot_stride, rows < row_count, other=-1) == slot
    rank = tl.load(ranks + slot * PARTS + part)
    if (tl.max(own.to(tl.int32), axis=0) > 0) & (first < end) & (rank >= 0):
        columns = first + tl.arange(0, OUTPUTS)
        inside = columns < end
        targets = y + rows[:, None] * y_stride + columns[None, :]
        gains = tl.load(affine + 2 * slot * WIDTH + columns, inside, other=0.0)
        offsets = tl.load(affine + (2 * slot + 1) * WIDTH + columns, inside, other=0.0)
        total = tl.load(targets, own[:, None] & inside[None, :], other=0.0).to(tl.float32)
        total = total * gains[None, :] + offsets[None, :]
        for block in range(RANK // RANKS):
            if block * RANKS < rank:
                places = block * RANKS + tl.arange(0, RANKS)
                a = tl.zeros((ROWS, RANKS), tl.float32)
                for split in range(SPLITS):
                    sums = narrow + ((rows[:, None] * SPLITS + split) * PARTS + part) * RANK
                    a += tl.load(sums + places[None, :], own[:, None], other=0.0)
                weights = up + (slot * RANK + places).to(tl.int64)[:, None] * WIDTH
                b = tl.load(weights + columns[None, :], inside[None, :], other=0.0)
                total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
        tl.store(targets, total.to(y.dtype.element_ty), own[:, None] & inside[None, :])


class TritonLowRanks(LowRanks):
    def __init__(self, sizes: LowRankSizes, dtype: torch.dtype, device: torch.device) -> None:
        self._sizes = sizes
        self._rank = triton.cdiv(sizes.rank, _RANKS) * _RANKS
        parts = len(sizes.parts)
        outputs = sum(sizes.parts)
        self._bounds = torch.tensor(sizes.bounds, dtype=torch.int32, device=device)
        self._ranks = torch.full((sizes.slots, parts), -1, dtype=torch.int32, device=device)
        """It is -1 for a part that the slot leaves as it is, and 0 for one that has only gains and offsets."""
        self._down = torch.zeros(sizes.slots, parts, self._rank, sizes.inputs, dtype=dtype, device=device)
        self._up = torch.zeros(sizes.slots, self._rank, outputs, dtype=dtype, device=device)
        self._affine = torch.zeros(sizes.slots, 2, outputs, dtype=torch.float32, device=device)

    def put(self, slot: int, updates: Sequence[ModuleUpdate]) -> None:
        down, up, affine = self._down[slot].zero_(), self._up[slot].zero_(), self._affine[slot].zero_()
        affine[0] = 1
        bounds = self._sizes.bounds
        ranks = [-1] * len(updates)
        for part, update in enumerate(updates):
            columns = slice(bounds[part], bounds[part + 1])
            if update.gains is not None and update.offsets is not None:
                affine[0, columns] = torch.tensor(update.gains)
                affine[1, columns] = torch.tensor(update.offsets)
                ranks[part] = 0
            if update.down is not None and update.up is not None:
                ranks[part] = len(update.down)
                down[part, : ranks[part]] = torch.tensor(update.down, device=down.device)
                up[: ranks[part], columns] = torch.tensor(update.up, device=up.device).T
        self._ranks[slot] = torch.tensor(ranks)

    def apply(self, x: Tensor, y: Tensor, slots: Tensor) -> None:
        sizes = self._sizes
        x = x if x.stride(1) == 1 else x.contiguous()
        parts = len(sizes.parts)
        steps = triton.cdiv(sizes.inputs, _INPUTS * _MOST_SPLITS)
        splits = triton.cdiv(sizes.inputs, _INPUTS * steps)
        narrow = x.new_empty((len(x), splits, parts * self._rank), dtype=torch.float32)
        rows = (slots, 0 if len(slots) == 1 else 1, len(x), self._ranks)
        blocks = triton.cdiv(len(x), _ROWS)
        _down[blocks, sizes.slots, splits * parts * self._rank // _RANKS](
            x, x.stride(0), *rows, self._down, narrow,
            sizes.inputs, parts, self._rank, splits, steps, _ROWS, _RANKS, _INPUTS,
        )  # fmt: skip
        _up[blocks, sizes.slots, parts * triton.cdiv(max(sizes.parts), _OUTPUTS)](
            narrow, *rows, self._bounds, self._up, self._affine, y, y.stride(0),
            y.shape[1], parts, self._rank, splits, _ROWS, _RANKS, _OUTPUTS,
        )  # fmt: skip
