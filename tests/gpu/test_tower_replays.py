"""The vision tower, padded for replay, gives what it gives operation by operation."""

import itertools

import numpy as np
import pytest
import torch

from mirada.core.config.settings import Settings
from mirada.core.media import Unit
from mirada.layers.towers import replay
from mirada.ops.cuda import graphs, matrices
from mirada.ops.cuda.backend import CudaOps
from mirada.ops.cuda.plain import PlainOps
from mirada.ops.reference import ReferenceOps
from mirada.ops.replay import Replays
from mirada.prompt.frontend import Frontend
from mirada.runner.loading import load_model
from tests import tiny
from tests.support.triton_checks import DEVICE

pytestmark = pytest.mark.gpu
FAMILIES = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
SIZES = (64, 256, 512)


class CardLikeOps(PlainOps):
    """The card's packing and padding, without the interpreter's slowness."""

    def pack(self, projections, gate=None):
        return matrices.pack(projections, gate, self.dtype, self.device)

    def tower_replays(self):
        return Replays(graphs.ImitatedGraphs(lambda: True), SIZES, flexible=True, warms_up=True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny.build(name, tmp_path_factory.mktemp(name)) for name in FAMILIES}


@pytest.fixture(autouse=True)
def fresh(monkeypatch, caplog):
    monkeypatch.setattr(graphs, "TOWER_SIZES", SIZES)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.inference_mode():
        yield
    torch.set_num_threads(threads)
    assert not caplog.get_records("call")


class Subject:
    def __init__(self, folder):
        front = Frontend(str(folder), Settings())
        self.layout = front.layout
        ops = (CudaOps if DEVICE.type == "cuda" else CardLikeOps)(DEVICE, torch.float32)
        self.replays = ops.tower_replays()
        ops.tower_replays = lambda: self.replays
        self.model, _ = load_model(front, Settings(), ops)
        self.plain, _ = load_model(front, Settings(), ReferenceOps(torch.device("cpu"), torch.float32))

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


def encode(model, units):
    job = model.encode(units)
    try:
        while True:
            next(job)
    except StopIteration as finished:
        return finished.value.parts


@pytest.mark.parametrize("name", FAMILIES)
def test_replays_are_padded_and_refilled(name, folders, monkeypatch):
    subject = Subject(folders[name])
    served = []
    run = subject.replays.run
    monkeypatch.setattr(subject.replays, "run", lambda *given, **named: served.append(1) or run(*given, **named))
    fill = replay._fill_rows
    monkeypatch.setattr(replay, "_fill_rows", lambda buffer, values: fill(buffer.fill_(torch.nan), values))
    subject.check()
    assert sorted(rows for rows, _ in subject.replays.recorded) == list(SIZES)
    assert len(served) >= len(SIZES) + 3


def test_sizes_are_few_and_waste_little(monkeypatch):
    monkeypatch.undo()
    for sizes, free in ((graphs.TOWER_SIZES, 256), (graphs.DECODER_SIZES, 128)):
        assert len(sizes) < 32
        assert all(large <= max(small + free, 1.25 * small) for small, large in itertools.pairwise(sizes))


def test_more_units_than_the_buffers_hold_run_uncaptured(folders, monkeypatch):
    monkeypatch.setattr(replay, "MOST_UNITS", 2)
    Subject(folders["qwen2_5_vl"]).check()
