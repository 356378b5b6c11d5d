"""FlashInfer's attention, over the same cache as our own kernels, which still write it.

FlashInfer plans on the host, which a CUDA graph cannot hold. So captured steps use our kernels, as do float32, an FP8
cache, the head sizes that FlashInfer lacks, and layers in which rows may see ahead. Otherwise the host waits for the
card to read the bounds: once in a decoder step, and in each layer of a vision tower.
"""

import importlib
import threading
from typing import Any, cast

import torch
from torch import Tensor

from mirada.ops.cuda import attention as own
from mirada.ops.cuda.attention import KeysAndValues, new_cache, prepare_attention, store_kv
from mirada.ops.cuda.graphs import is_for_graph
from mirada.ops.interface import Batch, Cache

__all__ = ["attention", "new_cache", "paged_attention", "prepare_attention", "store_kv"]

HEAD_DIMS = (64, 128, 256)
WORKSPACE_BYTES = 128 << 20


class _PlannedWrapper:
    """One of FlashInfer's wrappers, and what it was last planned for."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.rows = 0
        self.subject: object = None
        self.layers: set[int] = set()


class _PlannedWrappers(threading.local):
    """Each engine steps on a thread of its own."""

    def __init__(self) -> None:
        self._plans: dict[object, _PlannedWrapper] = {}
        self._workspaces: dict[torch.device, Tensor] = {}

    def get(self, wrapper: str, device: torch.device, *fixed: object) -> _PlannedWrapper:
        key = (wrapper, device, *fixed)
        if key not in self._plans:
            if device not in self._workspaces:
                self._workspaces[device] = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
            make = getattr(importlib.import_module("flashinfer"), wrapper)
            self._plans[key] = _PlannedWrapper(make(self._workspaces[device], "NHD"))
        return self._plans[key]


_plans = _PlannedWrappers()


def paged_attention(
    queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int = 0, ahead: Tensor | None = None
) -> Tensor:
    keys, values = cast(KeysAndValues, cache)
    if not (batch.causal and ahead is None and keys.dtype == queries.dtype and _suits(queries)):
        return own.paged_attention(queries, cache, batch, scale, window, ahead)
    sizes = (queries.shape[1], *keys.shape[1:], batch.block_size)
    dtype = queries.dtype
    plan = _plans.get("BatchPrefillWithPagedKVCacheWrapper", queries.device, sizes, dtype, scale, window)
    # A batch is refilled in place, so the sign of a new step is that a layer comes round again.
    if plan.subject is not batch or keys.data_ptr() in plan.layers:
        plan.subject = None
        plan.layers = set()
        starts, *pages = _page_table(batch, window)
        plan.rows = int(starts[-1])
        if plan.rows:
            plan.wrapper.plan(
                starts, *pages, *sizes, causal=True, sm_scale=scale, window_left=window - 1, q_data_type=dtype
            )
        plan.subject = batch
    plan.layers.add(keys.data_ptr())
    return _run(plan, queries, tuple(x.unflatten(0, (-1, batch.block_size)) for x in (keys, values)))


def attention(queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
    if not _suits(queries):
        return own.attention(queries, keys, values, starts, scale)
    sizes = (queries.shape[1], *keys.shape[1:])
    dtype = queries.dtype
    plan = _plans.get("BatchPrefillWithRaggedKVCacheWrapper", queries.device, sizes, dtype, scale)
    bounds = starts.cpu().unique_consecutive()
    listed = bounds.tolist()
    if plan.subject != listed:
        plan.subject = None
        plan.rows = listed[-1]
        if plan.rows:
            plan.wrapper.plan(bounds, bounds, *sizes, causal=False, sm_scale=scale, q_data_type=dtype)
        plan.subject = listed
    return _run(plan, queries, keys[: plan.rows], values[: plan.rows])


def _suits(queries: Tensor) -> bool:
    return not is_for_graph() and queries.element_size() == 2 and queries.shape[2] in HEAD_DIMS


def _page_table(batch: Batch, window: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For the sequences that have rows: where their rows start, where their pages start, those pages, and the tokens
    in each one's last page. Pages before the window are left out."""
    starts = batch.starts.cpu()
    size = batch.block_size
    present = starts.diff() > 0
    counts = starts.diff()[present]
    lengths = batch.lengths.cpu()[present]
    ends = (lengths + size - 1) // size
    begins = (lengths - counts + 1 - window).clamp(min=0) // size if window else torch.zeros_like(ends)
    places = torch.arange(max(ends.tolist(), default=0))
    pages = batch.blocks[:, : len(places)].cpu()[present][(places >= begins[:, None]) & (places < ends[:, None])]
    page_starts = torch.cat([ends.new_zeros(1), (ends - begins).cumsum(0, dtype=torch.int32)])
    return starts.unique_consecutive(), page_starts, pages, (lengths - 1) % size + 1


def _run(plan: _PlannedWrapper, queries: Tensor, *stored: object) -> Tensor:
    """FlashInfer takes no padding rows."""
    out = queries.new_empty(queries.shape)
    if plan.rows:
        plan.wrapper.run(queries[: plan.rows], *stored, out=out[: plan.rows])
    if plan.rows < len(out):
        out[plan.rows :] = 0
    return out
