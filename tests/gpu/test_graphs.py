"""Padded, replayed steps against plain ones: real graphs on a GPU, and their imitation without."""

import contextlib
import logging
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from mirada import LLM, SamplingParams
from mirada.core.media import Size
from mirada.core.step import Chunk
from mirada.media.dummy import dummy_image
from mirada.ops.cuda import graphs
from mirada.ops.cuda.backend import CudaOps
from mirada.runner import sampler
from mirada.runner.buffers import StepBuffers
from mirada.runner.runner import Runner
from tests import tiny
from tests.scheduler.world import budgets_of
from tests.support.triton_checks import DEVICE

pytestmark = pytest.mark.gpu
on_a_card = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
UNWRITTEN = 7.0
ONE_BLOCK = {"depth": 1, "deepstack_visual_indexes": [0]}


@pytest.fixture
def ops():
    return CudaOps(DEVICE, torch.float32)


@pytest.fixture(autouse=True)
def nothing_fails(caplog):
    yield
    assert not [r.message for r in caplog.get_records("call") if r.levelno >= logging.WARNING]


def test_steps_are_padded_to_the_next_size(ops):
    replays = ops.decoder_replays(300)
    assert [replays.size_for(rows) for rows in (1, 3, 64, 65, 300, 385)] == [1, 4, 64, 96, 384, None]


@torch.inference_mode()
def test_a_replay_reads_refilled_buffers_and_spares_another_pool(ops):
    x = torch.zeros(64, device=DEVICE)
    replays = ops.decoder_replays(64)
    kept = ops.tower_replays().run("tripled", lambda: (x + 1) * 3)
    results = []
    for value in (1.0, 5.0):
        ops.upload(torch.full((64,), value), into=x)
        results.append(replays.run("doubled", lambda: (x + 1) * 2))
        assert results[-1].tolist() == [2 * (value + 1)] * 64
    assert results[0] is results[1]
    assert kept.tolist() == [3] * 64


def test_a_capture_short_of_memory_is_tried_again_and_no_graph_is_dropped(monkeypatch):
    alive, emptied, result = weakref.WeakSet(), Mock(), torch.zeros(2)

    class Graph:
        capture_begin = capture_end = replay = staticmethod(lambda **_: None)

        def __init__(self):
            alive.add(self)

    def step():
        if alive and not emptied.called:
            raise torch.OutOfMemoryError
        return result

    pretended = {"CUDAGraph": Graph, "empty_cache": emptied, "stream": contextlib.nullcontext}
    for name in (*pretended, "Stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, pretended.get(name, Mock()))
    record = graphs.Graphs(torch.device("cuda"), lambda: True)
    for _ in range(2):
        replay = record(step, ())
        assert replay is not step and replay() is result
    del replay
    assert (len(alive), emptied.call_count) == (3, 1)


def test_copies_hold_the_values_of_when_they_were_asked_for(ops):
    host, device, waits = torch.zeros(1000), torch.zeros(1000, device=DEVICE), []
    for value in range(50):
        ops.upload(host.fill_(value), into=device)
        waits.append(ops.download([device]))
    assert [wait()[0].unique().item() for wait in waits] == list(range(50))


def test_block_tables_follow_the_sequences_in_one_small_copy(ops, monkeypatch):
    budgets = budgets_of(blocks=16384, block_size=16)
    buffers, rng, copied, upload = StepBuffers(ops, budgets, 4096, 256, 3), np.random.default_rng(0), [], ops.upload
    monkeypatch.setattr(ops, "upload", lambda values, into: copied.append(values.nbytes) or upload(values, into))
    tables = [rng.integers(0, 9999, length).tolist() for length in (16000, 3, 40, 700, 1)]

    def step():
        copied.clear()
        chunks = [Chunk(0, 16 * len(t) - 1, [1], tables=[t], samples=[]) for t in tables]
        batch = buffers.fill(chunks, 8, {}).batch
        assert [row[: len(table)].tolist() for row, table in zip(batch.blocks, tables, strict=False)] == tables
        assert batch.slots.tolist() == [16 * table[-1] + 15 for table in tables] + [-1] * (8 - len(tables))
        assert batch.starts.tolist() == [min(row, len(tables)) for row in range(9)]
        [size] = copied
        return size

    step()
    assert step() < 1024
    tables[0].append(5)
    assert step() < 1024
    tables[2][7] += 1  # a cached block takes the place of its own
    step()
    del tables[0]
    step()


def traced(folder, prompts, params, monkeypatch, **settings):
    """The tokens, the logits of every step, and the whole KV cache."""
    logits, sample = [], sampler.sample
    with monkeypatch.context() as patch:
        patch.setenv("MIRADA_KERNELS", "triton")
        patch.setattr(graphs, "TOWER_SIZES", ())  # Its padding is slow in the interpreter.
        patch.setattr(
            sampler, "sample", lambda ops, rows, draws: logits.append(rows.clone()) or sample(ops, rows, draws)
        )
        small = {"max_model_len": 256, "kv_cache_memory_bytes": 1 << 20, "max_num_seqs": 5}
        with LLM(folder, device=DEVICE.type, dtype="float32", **small | settings) as llm:
            runner = llm.engine.loop.runner
            caches = [part.fill_(UNWRITTEN) for cache in runner._caches for part in cache]
            outputs = [llm.generate(each, params)[0] for each in prompts]  # singly, so that the steps are alike
            tokens = [answer.token_ids for output in outputs for answer in output.outputs]
            return tokens, torch.cat(logits), torch.stack(caches), runner._forward.replays.recorded


@pytest.mark.parametrize(
    "name", ["qwen3_vl", *(pytest.param(n, marks=on_a_card) for n in ("qwen3_vl_moe", "qwen2_5_vl"))]
)
def test_padded_replays_give_the_same_logits_and_touch_no_other_slot(name, tmp_path, monkeypatch):
    folder = tiny.build(name, tmp_path, num_hidden_layers=2, vision=ONE_BLOCK if name == "qwen3_vl" else {})
    picture = {
        "prompt": "A<|image_pad|>?",
        "multi_modal_data": {"image": dummy_image(Size(28, 28))},
        "mm_processor_kwargs": {"min_pixels": 1, "max_pixels": 1024},
    }
    params = SamplingParams(n=3, max_tokens=3, seed=1, ignore_eos=True)
    prompts = [picture, "Text, in a longer prompt", picture] if DEVICE.type == "cuda" else [picture]
    *replayed, recorded = traced(folder, prompts, params, monkeypatch)
    assert ("logits", 4) in recorded
    assert any(kind != "logits" and (kind[1] or name == "qwen2_5_vl") for kind, _ in recorded)
    monkeypatch.setattr(CudaOps, "steps_ahead", 0)
    *plain, recorded = traced(folder, prompts, params, monkeypatch, enforce_eager=True)
    assert not recorded
    assert replayed[0] == plain[0]
    assert torch.equal(replayed[2] == UNWRITTEN, plain[2] == UNWRITTEN)
    torch.testing.assert_close(replayed[1:], plain[1:], atol=1e-4, rtol=1e-4)


@on_a_card
def test_launching_and_sampling_never_wait_for_the_card(tiny_llama, monkeypatch):
    def strictly(method):
        def call(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": {5: 2}, "min_tokens": 2}
    params = SamplingParams(n=3, max_tokens=20, seed=1, top_p=0.9, logprobs=2, prompt_logprobs=1, **penalties)
    with LLM(tiny_llama, device="cuda", kv_cache_memory_bytes=1 << 22, enable_prefix_caching=False) as llm:
        [first] = llm.generate("Hello there", params)  # A first use of an operation may wait.
        for name in ("run", "sample"):
            monkeypatch.setattr(Runner, name, strictly(getattr(Runner, name)))
        [second] = llm.generate("Hello there", params)
    assert [answer.token_ids for answer in second.outputs] == [answer.token_ids for answer in first.outputs]
