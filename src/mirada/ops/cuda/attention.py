"""Attention and its cache. Launches depend on shapes alone and read every bound on the device, so they can be captured.

Rows past `starts[-1]` are padding: their slot is -1, they write nothing to the cache, and they give zeros.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from mirada.ops.cuda.kernels import attention as attention_kernels
from mirada.ops.cuda.kernels import cache as cache_kernels
from mirada.ops.interface import Batch, Cache, NormWeights
from mirada.scheduler.caches.base import CacheKind

LOG2_E = math.log2(math.e)
MULTIPROCESSORS = 132  # An H100 has so many, which is near enough for other cards.
MOST_SPLITS = 32
HEADS_PER_PROGRAM = 8


class KeysAndValues(NamedTuple):
    """A layer's cache: [slots, kv heads, dim] each."""

    keys: Tensor
    values: Tensor


class _Tiling(NamedTuple):
    main: int
    rest: int
    """With `main`, the powers of two that hold a head's channels."""
    queries: int
    keys: int
    warps: int
    stages: int


def new_cache(kind: CacheKind, slots: int, dtype: torch.dtype, device: torch.device) -> Cache:
    return Cache(KeysAndValues(*torch.zeros(2, slots, kind.heads, kind.head_dim, dtype=dtype, device=device)))


def store_kv(keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None:
    _prepare(keys, keys, values, keys, 0, (), keys, 0, cache, batch)  # There are no queries or rotary.


def prepare_attention(
    qkv: Sequence[Tensor], norms: Sequence[NormWeights], table: Tensor, cache: Cache, batch: Batch
) -> Tensor:
    if any(norm.bias is not None for norm in norms):
        raise NotImplementedError("The norms of queries and keys must be RMS norms, without a bias.")
    queries, keys, values = qkv
    out = queries.new_empty(queries.shape)
    _prepare(queries, keys, values, out, out.shape[1], norms, table.contiguous(), table.shape[1] // 2, cache, batch)
    return out


def paged_attention(
    queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int = 0, ahead: Tensor | None = None
) -> Tensor:
    keys, values = cast(KeysAndValues, cache)
    rows, heads, dim = queries.shape
    kv_heads = keys.shape[1]
    sequences = batch.lengths.shape[0]
    group = heads // kv_heads
    thin = rows <= sequences
    tiling = _tiling(dim, queries.element_size(), keys.element_size(), group, 16 if thin else 128, True)
    tokens = tiling.queries // group
    # Several thin programs share a multiprocessor, and it takes that many to keep the memory busy.
    programs = 4 * MULTIPROCESSORS if thin else MULTIPROCESSORS
    busy_tiles = rows if thin else -(-rows // tokens)
    longest = window + tokens if window else batch.blocks.shape[1] * batch.block_size
    splits = max(1, min(programs // max(1, busy_tiles * kv_heads), -(-longest // tiling.keys), MOST_SPLITS))
    out = queries.new_empty(queries.shape)
    shares = queries.new_empty(rows * heads * splits * (dim + 4) if splits > 1 else 1, dtype=torch.float32)
    attention_kernels.attend[(rows // tokens + sequences + 1) * kv_heads, splits](
        queries, keys, values, out, shares, batch.starts, batch.lengths, batch.starts if ahead is None else ahead,
        batch.blocks, *batch.blocks.stride(), sequences, rows, scale * LOG2_E, *_strides(queries, keys, values),
        kv_heads, group, dim, tiling.main, tiling.rest, batch.block_size, window, batch.causal, ahead is not None,
        tiling.queries, tiling.keys,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if splits > 1:
        attention_kernels.merge[(rows * heads,)](
            shares,
            out,
            splits,
            dim,
            _power_of_two(dim),
            _power_of_two(MOST_SPLITS),
        )
    return out


def attention(queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
    rows, heads, dim = queries.shape
    kv_heads = keys.shape[1]
    segments = starts.shape[0] - 1
    group = heads // kv_heads
    tiling = _tiling(
        dim, queries.element_size(), keys.element_size(), group, 64 if rows <= 64 * segments else 128, False
    )
    out = queries.new_empty(queries.shape)
    # There are no shares, lengths, rows ahead or blocks: `out` and `starts` stand in for them, unread.
    attention_kernels.attend[((rows // (tiling.queries // group) + segments + 1) * kv_heads,)](
        queries, keys, values, out, out, starts, starts, starts, starts, 0, 0, segments, rows, scale * LOG2_E,
        *_strides(queries, keys, values), kv_heads, group, dim, tiling.main, tiling.rest, 0, 0, False, False,
        tiling.queries, tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


def _prepare(
    queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, heads: int, norms: Sequence[NormWeights],
    table: Tensor, pairs: int, cache: Cache, batch: Batch,
) -> None:  # fmt: skip
    rows, kv_heads, dim = keys.shape
    (q_weight, _, q_eps), (k_weight, _, k_eps) = norms or [NormWeights(keys, None, 0.0)] * 2
    cache_kernels.prepare[rows, -(-heads // HEADS_PER_PROGRAM) + -(-kv_heads // HEADS_PER_PROGRAM)](
        queries, keys, values, out, *cast(KeysAndValues, cache), batch.slots, table, q_weight, k_weight, q_eps, k_eps,
        *_strides(queries, keys, values), heads, kv_heads, dim, pairs, bool(norms), HEADS_PER_PROGRAM,
        _power_of_two(pairs), _power_of_two(dim), num_warps=2,
    )  # fmt: skip


def _strides(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[int, ...]:
    """Between rows and between heads, for each."""
    q = queries.stride()
    k = keys.stride()
    v = values.stride()
    if not q[2] == k[2] == v[2] == 1:
        raise ValueError("The channels of a head must be contiguous.")
    return q[0], q[1], k[0], k[1], v[0], v[1]


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@functools.cache
def _tiling(dim: int, itemsize: int, stored_size: int, group: int, wanted: int, paged: bool) -> _Tiling:
    """The tile nearest to `wanted` queries that fits in registers and shared memory."""
    # tl.dot takes no fewer than 16 channels. On sm_90, Triton 3.6 multiplies a tile of so few FP8 values wrongly.
    narrowest = 64 if stored_size == 1 else 16
    main = max(narrowest, _power_of_two(dim + 1) // 2)
    rest = max(narrowest, _power_of_two(dim - main)) if dim > main else 0
    if rest == main:
        main = 2 * main
        rest = 0
    width = main + rest
    least = _power_of_two(group)
    if itemsize == 4:  # Without tensor cores, the operands of a product are in registers.
        return _Tiling(main, rest, max(min(wanted, 32), least), 16 if width >= 128 else 32, 8, 1)
    if width > 256:
        return _Tiling(main, rest, max(min(wanted, 32), least), 16, 8, 2)
    if width > 128:
        return _Tiling(main, rest, max(min(wanted, 64), least), 32, 4, 3)
    queries = max(wanted, least)
    # Looking up blocks takes half of the stages. Thin tiles do without more, so that four share a multiprocessor.
    return _Tiling(main, rest, queries, 64, 8 if queries > 64 else 4, 5 if paged and queries > 64 else 3)
