"""Chooses experts, and groups the rows by expert, without the host knowing the result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mirada.ops.interface import Router, Routing

# `_group` looks through so many pairs at once.
_FEW_PAIRS = 256
_MANY_PAIRS = 4096


@triton.jit
def _route(
    logits, bias, wanted, wanted_stride, gain, chosen, weights, EXPERTS: tl.constexpr, COUNT: tl.constexpr,
    RENORMALISE: tl.constexpr, SIGMOID: tl.constexpr, BLOCK: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, BLOCK)
    places = tl.arange(0, PLACES)
    free = experts < EXPERTS
    values = tl.load(logits + row * EXPERTS + experts, free, other=float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = 1.0 / (1.0 + tl.exp(-values))
    else:
        scores = tl.exp(values - tl.max(values, 0))
        scores /= tl.sum(scores, 0)
    if bias is not None:
        values = scores + tl.load(bias + experts, free, other=0.0)
    values = tl.where(values == values, values, float("-inf"))  # A row of padding may hold NaN.
    picks = tl.zeros((PLACES,), tl.int32)
    shares = tl.zeros((PLACES,), tl.float32)
    for place in range(COUNT):
        best = tl.max(tl.where(free, values, float("-inf")), 0)
        pick = tl.min(tl.where(free & (values == best), experts, EXPERTS - 1), 0)
        free = free & (experts != pick)
        picks = tl.where(places == place, pick, picks)
        shares = tl.where(places == place, tl.sum(tl.where(experts == pick, scores, 0.0), 0), shares)
    if RENORMALISE:
        shares /= tl.maximum(tl.sum(shares, 0), 1e-20)
    if wanted is not None:
        left_out = tl.load(wanted + row * wanted_stride) == 0
        picks = tl.where(left_out, EXPERTS, picks)
        shares = tl.where(left_out, 0.0, shares)
    tl.store(chosen + row * COUNT + places, picks, places < COUNT)
    tl.store(weights + row * COUNT + places, shares * gain, places < COUNT)


def route(logits: Tensor, router: Router, wanted: Tensor | None = None) -> Routing:
    logits = logits.contiguous()
    rows, experts = logits.shape
    count = router.picks
    chosen = logits.new_empty((rows, count), dtype=torch.int32)
    weights = logits.new_empty((rows, count), dtype=torch.float32)
    block = 1 << (experts - 1).bit_length()
    places = 1 << (count - 1).bit_length()
    _route[(rows,)](
        logits, router.bias, wanted, 0 if wanted is None else wanted.stride(0), float(router.gain), chosen, weights,
        experts, count, router.renormalise, router.sigmoid, max(block, 2), max(places, 2), num_warps=1,
    )  # fmt: skip
    return Routing(chosen, weights)


@triton.jit(do_not_specialize=["pair_count", "rows"])
def _group(chosen, order, tiles, pair_count, rows, BLOCK: tl.constexpr):
    """One program for each expert, and a last one for the pairs that have none, whose tiles are empty."""
    expert = tl.program_id(0)
    places = tl.arange(0, BLOCK)
    before = tl.zeros((BLOCK,), tl.int32)
    own = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pair_count, BLOCK):
        picks = tl.load(chosen + start + places, start + places < pair_count, other=expert + 1)
        before += (picks < expert).to(tl.int32)
        own += (picks == expert).to(tl.int32)
    first = tl.sum(before, 0)
    end = first + tl.sum(own, 0)

    # Each earlier expert needs at most a tile for each of its pairs, and at most one more than it can fill.
    first_tile = tl.minimum(first, first // rows + expert)
    end_tile = tl.minimum(end, end // rows + expert + 1)
    real = expert < tl.num_programs(0) - 1
    for start in range(first_tile, end_tile, 32):
        numbers = start + tl.arange(0, 32)
        tl.store(tiles + 3 * numbers, tl.where(real, expert, 0), numbers < end_tile)
        tl.store(tiles + 3 * numbers + 1, first + (numbers - first_tile) * rows, numbers < end_tile)
        tl.store(tiles + 3 * numbers + 2, tl.where(real, end, 0), numbers < end_tile)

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
    order = chosen.new_empty((pairs,))
    tiles = chosen.new_empty((min(pairs, pairs // rows + experts + 1), 3))
    block, warps = (_FEW_PAIRS, 4) if pairs <= 4 * _FEW_PAIRS else (_MANY_PAIRS, 16)
    _group[(experts + 1,)](chosen.contiguous(), order, tiles, pairs, rows, block, num_warps=warps)
    return order, tiles
