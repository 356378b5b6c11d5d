"""Sampling in two launches and without a sort.

The first finds the peak of each part of a row, which is all that a greedy row needs. In the second, a token is known
by its gap below the row's best logit. Every filter keeps the tokens up to some gap, and bisection finds that gap.
Gaps are not negative, so their bits, read as integers, are in the same order; those are the `keys` below.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PART = 1024
_BLOCK = 4096
_INFINITE_KEY = tl.constexpr(0x7F800000)


@triton.jit
def _read(values, places, count):
    """NaN counts as the least value."""
    x = tl.load(values + places, places < count, other=float("-inf")).to(tl.float32)
    return tl.where(x == x, x, float("-inf"))


@triton.jit
def _weigh(x, best, coldness, min_p, limit):
    """Keys and weights. A token beyond the `limit` or under `min_p` weighs nothing."""
    gaps = tl.abs(best - x)
    keys = gaps.to(tl.int32, bitcast=True)
    weights = tl.exp(-gaps * coldness)
    return keys, tl.where((keys <= limit) & (weights >= min_p), weights, 0.0)


@triton.jit
def _cut(values, count, best, coldness, limit, wanted, BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr):
    """The least key up to which there are `wanted` tokens, or that much weight. At most `limit`."""
    low = limit * 0
    while low < limit:
        middle = low + (limit - low) // 2
        amounts = tl.zeros([BLOCK], tl.float32)
        below = tl.zeros([BLOCK], tl.int32)
        above = tl.full([BLOCK], _INFINITE_KEY, tl.int32)
        for start in range(0, count, BLOCK):
            keys, weights = _weigh(_read(values, start + tl.arange(0, BLOCK), count), best, coldness, 0.0, middle)
            if BY_WEIGHT:
                amounts += weights
            else:
                amounts += tl.where(keys <= middle, 1.0, 0.0)
            below = tl.maximum(below, tl.where(keys <= middle, keys, 0))
            above = tl.minimum(above, tl.where(keys > middle, keys, _INFINITE_KEY))
        # Moving a bound to a key that occurs ends the search in about ten rounds rather than 31.
        if tl.sum(amounts.to(tl.float64), 0) >= wanted:
            limit = tl.max(below, 0)
        else:
            low = tl.min(above, 0)
    return limit


@triton.jit
def _total(values, count, best, coldness, limit, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float64)
    for start in range(0, count, BLOCK):
        _, weights = _weigh(_read(values, start + tl.arange(0, BLOCK), count), best, coldness, 0.0, limit)
        sums += weights.to(tl.float64)
    return tl.sum(sums, 0)


@triton.jit
def _draw(logits, size, best, coldness, min_p, limit, target, BLOCK: tl.constexpr):
    """The first token at which the weights' running sum passes `target`, or else the last that has any weight."""
    start = limit * 0
    found = start
    passed = target * 0
    before = passed
    while (start < size) & (passed <= target):
        _, weights = _weigh(_read(logits, start + tl.arange(0, BLOCK), size), best, coldness, min_p, limit)
        amount = tl.sum(weights.to(tl.float64), 0)
        found = tl.where(amount > 0, start, found)
        before = tl.where(amount > 0, passed, before)
        passed += amount
        start += BLOCK
    ids = found + tl.arange(0, BLOCK)
    _, shares = _weigh(_read(logits, ids, size), best, coldness, min_p, limit)
    beyond = (shares > 0) & (before + tl.cumsum(shares.to(tl.float64), 0) > target)
    return tl.minimum(tl.min(tl.where(beyond, ids, size), 0), tl.max(tl.where(shares > 0, ids, 0), 0))


@triton.jit
def _peaks(logits, work, size, PART: tl.constexpr, PARTS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    x = _read(logits + row * size, part * PART + tl.arange(0, PART), size)
    tl.store(work + row * (PARTS + size) + part, tl.max(x, 0))


@triton.jit(do_not_specialize=["parts"])
def _choose(logits, settings, work, out, size, parts, PART: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * size
    settings += row * 5
    work += row * (PARTS + size)
    peaks = _read(work, tl.arange(0, PARTS), parts)
    best = tl.max(peaks, 0)
    ids = tl.min(tl.where(peaks == best, tl.arange(0, PARTS), PARTS), 0) * PART + tl.arange(0, PART)
    token = tl.min(tl.where(_read(logits, ids, size) == best, ids, size - 1), 0)
    temperature = tl.load(settings)
    if (temperature > 0) & (tl.abs(best) < float("inf")):
        coldness = (1.0 / tl.maximum(temperature, 1e-30)).to(tl.float32)
        top_k = tl.load(settings + 1)
        top_p = tl.load(settings + 2)
        min_p = tl.load(settings + 3).to(tl.float32)
        limit = token * 0 + (_INFINITE_KEY - 1)
        if (top_k > 0) & (top_k <= parts):  # the k-th token is no further down than the k-th peak
            limit = _cut(work, parts, best, coldness, limit, top_k, False, PARTS)
        # The tokens that are still in the running are brought together, so that the searches read only those.
        kept = work + PARTS
        count = token * 0
        for start in range(0, size, BLOCK):
            x = _read(logits, start + tl.arange(0, BLOCK), size)
            _, weights = _weigh(x, best, coldness, min_p, limit)
            keep = (weights > 0).to(tl.int32)
            tl.store(kept + count + tl.cumsum(keep, 0) - 1, x, keep > 0)
            count += tl.sum(keep, 0)
        tl.debug_barrier()
        if (top_k > 0) & (top_k < count):
            limit = _cut(kept, count, best, coldness, limit, top_k, False, BLOCK)
        total = _total(kept, count, best, coldness, limit, BLOCK)
        if top_p < 1:
            limit = _cut(kept, count, best, coldness, limit, top_p * total, True, BLOCK)
            total = _total(kept, count, best, coldness, limit, BLOCK)
        token = _draw(logits, size, best, coldness, min_p, limit, tl.load(settings + 4) * total, BLOCK)
    tl.store(out + row, token.to(tl.int64))


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """As `Ops.sample`."""
    logits = logits.contiguous()
    settings = settings.to(logits.device, non_blocking=True).contiguous()
    rows, size = logits.shape
    parts = -(-size // _PART)
    padded = max(1 << (parts - 1).bit_length(), 32)
    work = logits.new_empty((rows, padded + size), dtype=torch.float32)
    out = logits.new_empty((rows,), dtype=torch.int64)
    _peaks[rows, parts](logits, work, size, _PART, padded)
    _choose[(rows,)](logits, settings, work, out, size, parts, _PART, padded, _BLOCK, num_warps=16)
    return out
