"""What precedes attention: the norms of queries and keys, their rotation, and the write to the cache."""

import triton
import triton.language as tl


@triton.jit
def _weigh(x, factor, weight, channels, live):
    """Rounds twice to the weight's type, as the reference does with a weight of 16 bits."""
    scaled = (x * factor).to(weight.dtype.element_ty).to(tl.float32)
    weights = tl.load(weight + channels, mask=live, other=0.0).to(tl.float32)
    return (scaled * weights).to(weight.dtype.element_ty).to(tl.float32)


@triton.jit
def _store(targets, x, live):
    kind: tl.constexpr = targets.dtype.element_ty
    if kind == tl.float8e4nv:  # It has no infinity.
        x = tl.clamp(x, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(targets, x.to(kind), mask=live)


@triton.jit
def _move_heads(
    source, target, first, weight, eps, angles, STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr, NORM: tl.constexpr, TILE: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Copies TILE heads of a row, normalised if NORM, with channels i and PAIRS + i turned by `angles`."""
    heads = first + tl.arange(0, TILE)[:, None]
    sources = source + heads * STRIDE
    targets = target + heads * DIM
    squares = tl.zeros([TILE], tl.float32)
    if PAIRS > 0:
        pairs = tl.arange(0, HALF)[None, :]
        turned = (heads < HEADS) & (pairs < PAIRS)
        a = tl.load(sources + pairs, mask=turned, other=0.0).to(tl.float32)
        b = tl.load(sources + PAIRS + pairs, mask=turned, other=0.0).to(tl.float32)
        cos = tl.load(angles + pairs, mask=pairs < PAIRS, other=0.0)
        sin = tl.load(angles + PAIRS + pairs, mask=pairs < PAIRS, other=0.0)
        squares += tl.sum(a * a + b * b, 1)
    if 2 * PAIRS < DIM:
        others = 2 * PAIRS + tl.arange(0, WIDTH)[None, :]
        kept = (heads < HEADS) & (others < DIM)
        c = tl.load(sources + others, mask=kept, other=0.0).to(tl.float32)
        squares += tl.sum(c * c, 1)
    if NORM:
        factor = (1.0 / tl.sqrt(squares / DIM + eps))[:, None]
    if PAIRS > 0:
        if NORM:
            a = _weigh(a, factor, weight, pairs, pairs < PAIRS)
            b = _weigh(b, factor, weight, PAIRS + pairs, pairs < PAIRS)
        _store(targets + pairs, a * cos - b * sin, turned)
        _store(targets + PAIRS + pairs, b * cos + a * sin, turned)
    if 2 * PAIRS < DIM:
        if NORM:
            c = _weigh(c, factor, weight, others, others < DIM)
        _store(targets + others, c, kept)


@triton.jit(do_not_specialize=["slots"])
def prepare(
    queries, keys, values, out, cached_keys, cached_values, slots, table, q_weight, k_weight, q_eps, k_eps,
    Q_ROW: tl.constexpr, Q_HEAD: tl.constexpr, K_ROW: tl.constexpr, K_HEAD: tl.constexpr, V_ROW: tl.constexpr,
    V_HEAD: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    NORM: tl.constexpr, TILE: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, tiles of query heads + tiles of KV heads). HALF and WIDTH are powers of two for PAIRS and DIM."""
    Q_TILES: tl.constexpr = (HEADS + TILE - 1) // TILE
    row = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    angles = table + row * (2 * PAIRS)
    if tile < Q_TILES:
        _move_heads(
            queries + row * Q_ROW, out + row * (HEADS * DIM), tile * TILE, q_weight, q_eps, angles,
            Q_HEAD, HEADS, DIM, PAIRS, NORM, TILE, HALF, WIDTH,
        )  # fmt: skip
    else:
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            first = (tile - Q_TILES) * TILE
            place = slot * (KV_HEADS * DIM)
            _move_heads(
                keys + row * K_ROW, cached_keys + place, first, k_weight, k_eps, angles,
                K_HEAD, KV_HEADS, DIM, PAIRS, NORM, TILE, HALF, WIDTH,
            )  # fmt: skip
            _move_heads(
                values + row * V_ROW, cached_values + place, first, k_weight, k_eps, angles,
                V_HEAD, KV_HEADS, DIM, 0, False, TILE, HALF, WIDTH,
            )  # fmt: skip
