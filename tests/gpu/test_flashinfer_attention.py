"""The adapter's index arithmetic. FlashInfer itself does not run here: a stand-in follows its documented interface."""

import contextlib
import itertools
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from mirada.ops.cuda import attention, flashinfer_attention, graphs
from tests.gpu.test_triton_attention import DECODE, MIXED, assert_close, paged_step, segments_step, step_with_images

pytestmark = pytest.mark.gpu


def attend(q, k, v, causal, sm_scale, window_left=-1):
    k, v = (x.float().nan_to_num().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * sm_scale
    ages = (torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))).to(q.device)
    hidden = ((ages < 0) & causal) | ((ages > window_left) & (window_left >= 0))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v)


class Wrapper:
    def __init__(self, float_workspace_buffer, kv_layout):
        assert (float_workspace_buffer.dtype, kv_layout) == (torch.uint8, "NHD")

    def plan(self, *args, q_data_type, **options):
        indices = [x for x in args if isinstance(x, torch.Tensor)]
        assert all(x.dtype == torch.int32 for x in indices)
        self.indices, self.sizes = [x.tolist() for x in indices], args[len(indices) :]
        self.dtype, self.options = q_data_type, options
        sys.modules["flashinfer"].plans += 1

    def write(self, q, segments, out):
        assert (len(q), q.dtype) == (self.indices[0][-1], self.dtype)
        for (first, last), (k, v) in zip(itertools.pairwise(self.indices[0]), segments, strict=True):
            assert first < last
            assert (q.shape[1], *k.shape[1:]) == self.sizes[:3]
            out[first:last] = attend(q[first:last], k, v, **self.options)


class Paged(Wrapper):
    def run(self, q, paged_kv_cache, *, out):
        (_, indptr, pages, last_page_lens), page_size = self.indices, self.sizes[3]
        segments = [
            [x[pages[a:b]].flatten(0, 1)[: (b - a - 1) * page_size + last] for x in paged_kv_cache]
            for (a, b), last in zip(itertools.pairwise(indptr), last_page_lens, strict=True)
        ]
        self.write(q, segments, out)


class Ragged(Wrapper):
    def run(self, q, k, v, *, out):
        self.write(q, [(k[a:b], v[a:b]) for a, b in itertools.pairwise(self.indices[1])], out)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    torch.manual_seed(0)
    module = SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=Paged, BatchPrefillWithRaggedKVCacheWrapper=Ragged, plans=0
    )
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    monkeypatch.setattr(flashinfer_attention, "_plans", flashinfer_attention._PlannedWrappers())
    monkeypatch.setattr(flashinfer_attention, "WORKSPACE_BYTES", 16)
    return module


@pytest.mark.parametrize("window", [0, 1, 40])
@pytest.mark.parametrize("spans", [MIXED, DECODE, [(0, 0), (32, 64)]], ids=["mixed", "decode", "full pages"])
def test_paged_attention(spans, window, stand_in):
    step, expected = paged_step(spans, 6, 2, 64, torch.float16, window=window, block_size=32, padding=3)
    assert_close(flashinfer_attention.paged_attention(*step), expected, torch.float16)
    assert stand_in.plans == 1


def test_layers_share_a_plan_until_the_batch_is_refilled(stand_in):
    (queries, cache, batch, *rest), _ = paged_step([(2, 40)], 2, 1, 64, torch.float16)
    layers = [cache, attention.KeysAndValues(cache.values, cache.keys)]
    for plans, (rows, length) in enumerate([(2, 40), (1, 20), (0, 0)], start=1):
        batch.starts[1], batch.lengths[0] = rows, length
        for layer in layers:
            expected = attention.paged_attention(queries, layer, batch, *rest).cpu()
            assert_close(flashinfer_attention.paged_attention(queries, layer, batch, *rest), expected, torch.float16)
        assert stand_in.plans == min(plans, 2)


def test_segments_are_planned_when_they_change(stand_in):
    for sizes in ([5, 0, 70, 0], [5, 0, 70, 0], [70, 5, 0, 0]):
        step, expected = segments_step(sizes, 2, 64, torch.float16, padding=4)
        assert_close(flashinfer_attention.attention(*step), expected, torch.float16)
    assert stand_in.plans == 2


def test_a_graph_is_warmed_up_on_the_kernels_that_it_captures(stand_in, monkeypatch):
    """Triton would otherwise compile and load them in the middle of the capture."""
    for name in ("CUDAGraph", "Stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(attention, "paged_attention", ours := Mock(return_value=torch.ones(1)))
    step, _ = paged_step([(1, 9)], 1, 1, 64, torch.float16)
    graphs.Graphs(torch.device("cuda"), lambda: True)(lambda: flashinfer_attention.paged_attention(*step), ())
    assert (ours.call_count, stand_in.plans) == (2, 0)
    flashinfer_attention.paged_attention(*step)
    assert (ours.call_count, stand_in.plans) == (2, 1)


def test_our_kernel_takes_the_layers_whose_rows_see_ahead(stand_in):
    step, expected = step_with_images(40, 64, torch.float16)
    assert_close(flashinfer_attention.paged_attention(*step), expected, torch.float16)
    assert stand_in.plans == 0


@pytest.mark.parametrize(("dim", "dtype"), [(72, torch.float16), (64, torch.float32)], ids=str)
def test_our_kernels_take_what_flashinfer_lacks(dim, dtype, stand_in):
    step, expected = paged_step([(1, 9)], 1, 1, dim, dtype)
    assert_close(flashinfer_attention.paged_attention(*step), expected, dtype)
    step, expected = segments_step([9], 1, dim, dtype)
    assert_close(flashinfer_attention.attention(*step), expected, dtype)
    assert stand_in.plans == 0
