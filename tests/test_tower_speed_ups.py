"""The vision tower compiled, and padded for replay, gives what it gives op by op."""

import itertools
import logging
import sys
import threading
import time

import numpy as np
import pytest
import torch

from mirada.core.media import Unit
from mirada.core.settings import Settings
from mirada.layers import replay
from mirada.layers.model import towers_of
from mirada.ops.cuda import compiled, matrices
from mirada.ops.cuda.graphs import QueuedOps
from mirada.ops.reference.backend import ACTIVATIONS, ReferenceOps
from mirada.prompt.frontend import Frontend
from mirada.runner.loading import load_model
from mirada.runner.setup import wants_compiling
from tests import tiny
from tests.triton_checks import DEVICE

pytestmark = pytest.mark.gpu
FAMILIES = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]


def attend(queries, keys, values, starts, scale):
    """As the card's kernel: bounds may repeat, and rows past the last give zeros."""
    out = torch.zeros_like(queries, memory_format=torch.contiguous_format)
    for a, b in itertools.pairwise(starts.tolist()):
        weights = (torch.einsum("qhd,khd->hqk", queries[a:b], keys[a:b]) * scale).softmax(-1)
        out[a:b] = torch.einsum("hqk,khd->qhd", weights, values[a:b])
    return out


class CardLikeOps(QueuedOps, ReferenceOps):
    """The card's packing, capturing and compiling, without the interpreter's slowness."""

    compiles = True

    def pack(self, projections, gate=None):
        return matrices.pack(projections, gate, self.dtype, self.device)

    def linear(self, x, matrix, activation=None, add_to=None):
        *gate, y = matrices.product(x, matrix).chunk(1 + matrix.gated, dim=1)
        y = ACTIVATIONS[activation](gate[0]) * y if gate else ACTIVATIONS[activation](y)
        return y if add_to is None else add_to.add_(y)

    attention = staticmethod(attend)

    def compile(self, function, example):
        return compiled.BackgroundCompilation(self, attend, function, example)


def card_ops():
    if DEVICE.type == "cpu":
        return CardLikeOps(DEVICE, torch.float32)
    from mirada.ops.cuda.backend import CudaOps

    return CudaOps(DEVICE, torch.float32)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny.build(name, tmp_path_factory.mktemp(name)) for name in FAMILIES}


@pytest.fixture(autouse=True)
def fresh(monkeypatch, caplog):
    caplog.handler.setLevel(logging.WARNING)
    monkeypatch.setattr(compiled, "QUIET_SECONDS", 0.01)
    torch.compiler.reset()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.inference_mode():
        yield
    torch.set_num_threads(threads)


class Subject:
    def __init__(self, folder):
        front = Frontend(str(folder), Settings())
        self.layout = front.layout
        self.model, self.plain = (
            load_model(front, Settings(), ops)[0]
            for ops in (card_ops(), ReferenceOps(torch.device("cpu"), torch.float32))
        )
        [self.tower] = towers_of(self.model)

    def batches(self):
        """Large before small, so that stale rows would show; the last is a video."""
        rng, patch = np.random.default_rng(0), self.layout.vision.patch
        shapes = [[(1, 7, 9)], [(1, 1, 1)], [(1, 2, 3), (1, 5, 1), (1, 5, 1)], [(1, 9, 11)], [(patch.frames, 3, 4)] * 4]
        for batch in shapes:
            if side := getattr(self.layout, "side", 0) // patch.merge:  # its tiles have one size
                batch = [(1, side, side)] * (len(batch) + batch[0][1] // 2)
            step = patch.size * patch.merge
            yield [Unit(rng.integers(0, 256, (f, r * step, c * step, 3), np.uint8), r * c) for f, r, c in batch]

    def check(self):
        for units in self.batches():
            found = encode(self.model, units)
            alone = [encode(self.plain, [unit]) for unit in units]
            assert len(found) == self.layout.output_parts
            for index, part in enumerate(found):
                torch.testing.assert_close(part.cpu(), torch.cat([a[index] for a in alone]), atol=1e-4, rtol=1e-4)

    def compile(self):
        self.tower.between_steps(idle=True)
        for thread in compilers():
            thread.join()
        self.tower.between_steps(idle=False)


def compilers():
    return [thread for thread in threading.enumerate() if thread.name == "mirada-compile"]


def encode(model, units):
    job = model.encode(units)
    try:
        while True:
            next(job)
    except StopIteration as finished:
        return finished.value.parts


@pytest.fixture
def traced(monkeypatch):
    """Runs the traced graphs as they are, and lists them and their runs."""
    graphs, runs = [], []

    def generate(graph, inputs):
        graphs.append(graph)
        return lambda *arguments: runs.append(1) or graph(*arguments)

    monkeypatch.setattr(compiled, "_generate", generate)
    return graphs, runs


@pytest.mark.parametrize("name", FAMILIES)
def test_one_graph_serves_every_layer_and_size(name, folders, traced, monkeypatch, caplog):
    (graphs, runs), subject, interval = traced, Subject(folders[name]), sys.getswitchinterval()
    monkeypatch.setattr(replay, "MOST_PATCHES", 0)
    subject.tower.speed_up(compiling=True)
    subject.compile()
    subject.check()
    assert not graphs, "nothing is compiled before the tower's first answer"
    subject.compile()
    runs.clear()
    subject.check()
    [graph] = graphs
    assert graph.code.count("torch.ops.mirada.attention") == 1
    assert len(runs) == subject.layout.vision.layers * len(list(subject.batches()))
    assert sys.getswitchinterval() == interval
    assert not caplog.records


@pytest.mark.parametrize("name", FAMILIES)
def test_replays_are_padded_refilled_and_captured_again_once_compiled(name, folders, traced, monkeypatch, caplog):
    (graphs, runs), subject, captures = traced, Subject(folders[name]), []
    subject.tower.speed_up(compiling=True)
    replays = subject.tower._replays
    capture = replays._capture
    monkeypatch.setattr(replays, "_capture", lambda step: captures.append(1) or capture(step))
    subject.check()
    inputs, kept = replays._buffers
    for buffer in (inputs, *[kept.rotary] * (kept.rotary is not None)):
        buffer.fill_(torch.nan)
    subject.check()
    merge = subject.layout.vision.patch.merge
    buckets = {replay.bucket(sum(unit.tokens for unit in units) * merge**2) for units in subject.batches()}
    assert len(captures) == len(buckets)
    subject.compile()
    runs.clear()
    subject.check()
    assert (len(captures), len(graphs)) == (2 * len(buckets), 1)
    assert len(runs) >= subject.layout.vision.layers * len(buckets)
    assert not caplog.records


def test_buckets_are_few_and_waste_little():
    sizes = {patches: replay.bucket(patches) for patches in range(1, replay.MOST_PATCHES + 1)}
    assert len(set(sizes.values())) <= 16
    assert all(patches <= size <= max(patches + 255, 1.25 * patches) for patches, size in sizes.items())
    assert max(sizes.values()) == replay.MOST_PATCHES


def test_more_units_than_the_buffers_hold_run_uncaptured(folders, monkeypatch):
    monkeypatch.setattr(replay, "MOST_UNITS", 2)
    subject = Subject(folders["qwen2_5_vl"])
    subject.tower.speed_up(compiling=False)
    subject.check()
    subject.compile()
    assert subject.tower._compilation is None


def broken(*_):
    raise RuntimeError("no luck\nat all")


@pytest.mark.parametrize(
    "generate",
    [broken, lambda *_: broken, lambda graph, _: lambda *inputs: [out.neg_() for out in graph(*inputs)]],
    ids=["compiling", "running", "wrong"],
)
def test_a_failed_compilation_logs_a_line_and_changes_nothing(generate, folders, monkeypatch, caplog):
    monkeypatch.setattr(compiled, "_generate", generate)
    subject = Subject(folders["qwen3_vl"])
    subject.tower.speed_up(compiling=True)
    subject.check()
    subject.compile()
    subject.check()
    [message] = caplog.messages
    assert "torch.compile failed" in message and "\n" not in message


def test_a_failed_capture_logs_a_line_and_changes_nothing(folders, monkeypatch, caplog):
    subject = Subject(folders["qwen3_vl"])
    subject.tower.speed_up(compiling=False)
    monkeypatch.setattr(subject.tower._replays, "_capture", broken)
    subject.check()
    assert caplog.messages == ["The encoder could not be captured, so it runs op by op (RuntimeError: no luck)"]


def test_answers_go_on_while_it_compiles(folders, monkeypatch):
    begun, release = threading.Event(), threading.Event()
    monkeypatch.setattr(compiled, "_generate", lambda graph, _: (begun.set(), release.wait(), graph)[-1])
    subject = Subject(folders["qwen3_vl"])
    subject.tower.speed_up(compiling=True)
    subject.check()
    subject.tower.between_steps(idle=True)
    try:
        assert begun.wait(120)
        subject.tower.between_steps(idle=False)
        subject.check()
        subject.tower.close()
    finally:
        release.set()
    subject.compile()


def test_compiling_waits_for_a_pause_and_closing_calls_it_off(folders, traced, monkeypatch):
    monkeypatch.setattr(compiled, "QUIET_SECONDS", 0.2)
    subject = Subject(folders["qwen3_vl"])
    subject.tower.speed_up(compiling=True)
    subject.check()
    subject.tower.between_steps(idle=True)
    subject.tower.between_steps(idle=False)
    time.sleep(0.4)
    [thread] = compilers()
    subject.tower.close()
    thread.join()
    assert traced == ([], [])


@pytest.mark.long
def test_inductor_gives_the_same(folders, caplog):
    subject = Subject(folders["qwen2_5_vl"])
    subject.tower.speed_up(compiling=True)
    subject.check()
    eager = subject.tower._run_block
    subject.compile()
    assert subject.tower._run_block is not eager, caplog.messages
    subject.check()


def test_vllms_mode_0_turns_compiling_off():
    assert not any(map(wants_compiling, [0, {"mode": 0}, {"level": 0}, {"mode": "NONE"}]))
    assert all(map(wants_compiling, [None, 3, {}, {"mode": 3}]))
