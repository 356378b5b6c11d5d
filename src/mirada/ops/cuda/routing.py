"""Chooses experts, and groups the rows by expert, without the host knowing the result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mirada.ops.interface import Routing

_FEW_PAIRS, _MANY_PAIRS = 256, 4096  # looked through at once


@triton.jit
def _route(
    logits, chosen, weights,
    EXPERTS: tl.constexpr, COUNT: tl.constexpr, RENORMALISE: tl.constexpr, BLOCK: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    experts, places = tl.arange(0, BLOCK), tl.arange(0, PLACES)
    free = experts < EXPERTS
    values = tl.load(logits + row * EXPERTS + experts, free, other=float("-inf")).to(tl.float32)
    values = tl.where(values == values, values, float("-inf"))  # a row of padding may hold NaN, which equals nothing
    largest = tl.max(values, 0)
    picks, shares = tl.zeros((PLACES,), tl.int32), tl.zeros((PLACES,), tl.float32)
    for place in range(COUNT):
        best = tl.max(tl.where(free, values, float("-inf")), 0)
        pick = tl.min(tl.where(free & (values == best), experts, EXPERTS - 1), 0)
        free = free & (experts != pick)
        picks = tl.where(places == place, pick, picks)
        shares = tl.where(places == place, tl.exp(best - largest), shares)
    if RENORMALISE:
        shares /= tl.sum(shares, 0)
    else:
        shares /= tl.sum(tl.exp(values - largest), 0)
    tl.store(chosen + row * COUNT + places, picks, places < COUNT)
    tl.store(weights + row * COUNT + places, shares, places < COUNT)


def route(logits: Tensor, count: int, renormalise: bool) -> Routing:
    logits, (rows, experts) = logits.contiguous(), logits.shape
    chosen = logits.new_empty((rows, count), dtype=torch.int32)
    weights = logits.new_empty((rows, count), dtype=torch.float32)
    block, places = 1 << (experts - 1).bit_length(), 1 << (count - 1).bit_length()
    _route[(rows,)](logits, chosen, weights, experts, count, renormalise, max(block, 2), max(places, 2), num_warps=1)
    return Routing(chosen, weights)


@triton.jit(do_not_specialize=["pair_count", "rows"])
def _group(chosen, order, tiles, pair_count, rows, BLOCK: tl.constexpr):
    """One program for each expert."""
    expert, places = tl.program_id(0), tl.arange(0, BLOCK)
    before, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pair_count, BLOCK):
        picks = tl.load(chosen + start + places, start + places < pair_count, other=expert + 1)
        before += (picks < expert).to(tl.int32)
        own += (picks == expert).to(tl.int32)
    first = tl.sum(before, 0)
    end = first + tl.sum(own, 0)

    # Each earlier expert needs at most a tile for each of its pairs, and at most one more than it can fill.
    first_tile = tl.minimum(first, first // rows + expert)
    end_tile = tl.minimum(end, end // rows + expert + 1)
    for start in range(first_tile, end_tile, 32):
        numbers = start + tl.arange(0, 32)
        tl.store(tiles + 3 * numbers, expert, numbers < end_tile)
        tl.store(tiles + 3 * numbers + 1, first + (numbers - first_tile) * rows, numbers < end_tile)
        tl.store(tiles + 3 * numbers + 2, end, numbers < end_tile)

    for start in range(0, pair_count, BLOCK):
        mine = tl.load(chosen + start + places, start + places < pair_count, other=expert + 1) == expert
        tl.store(order + first + tl.cumsum(mine.to(tl.int32), 0) - 1, start + places, mine)
        first += tl.sum(mine.to(tl.int32), 0)


def grouped(chosen: Tensor, experts: int, rows: int) -> tuple[Tensor, Tensor]:
    """Sorts by expert the pairs of a row and one of its experts, and cuts them into tiles of one expert and `rows`.

    Gives each pair's index in `chosen`, and for each tile its expert, its first pair and the end of the expert's
    pairs. The number of tiles depends on shapes alone, so some are empty.
    """
    pairs = chosen.numel()
    order, tiles = chosen.new_empty((pairs,)), chosen.new_empty((min(pairs, pairs // rows + experts), 3))
    block, warps = (_FEW_PAIRS, 4) if pairs <= 4 * _FEW_PAIRS else (_MANY_PAIRS, 16)
    _group[(experts,)](chosen.contiguous(), order, tiles, pairs, rows, block, num_warps=warps)
    return order, tiles
