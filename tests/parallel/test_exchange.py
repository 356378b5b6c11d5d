"""Tokens that travel to their experts get what they would have got at home. Ranks are threads."""

import datetime
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from mirada.core.config.scale import DEEP_EP
from mirada.core.errors import SettingError
from mirada.ops.interface import Routing
from mirada.parallel import world
from mirada.parallel.deep_ep import exchange_for
from mirada.parallel.exchange import AllToAll
from tests.support import fake_deep_ep

pytestmark = pytest.mark.timeout(120)

SLOTS = 2
NORMAL, LOW_LATENCY = DEEP_EP
# For each half, the rows of each rank.
BATCHES = {
    "one batch": [(5, 9, 2, 7)],
    "an idle rank": [(4, 0, 1, 3)],
    "all idle": [(0, 0, 0, 0)],
    "one row": [(0, 1, 0, 0)],
    "two halves": [(3, 8, 0, 1), (6, 0, 0, 9)],
}


def each(work, values):
    with ThreadPoolExecutor(len(values)) as pool:
        return list(pool.map(work, values))


@pytest.fixture(scope="module")
def gloo():
    store = dist.HashStore()

    def join(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = datetime.timedelta(seconds=30)
        return SimpleNamespace(index=rank, count=3, handle=dist.ProcessGroupGloo(store, rank, 3, options))

    return each(join, range(3))


@pytest.fixture
def deep_ep(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_ep", fake_deep_ep)
    monkeypatch.setenv("NVSHMEM_QP_DEPTH", "1024")


def draw(rows, total, picks, width, dtype):
    """Small integers, which bfloat16 keeps exact. Some choices are none, and so are all of every third row."""
    chosen = torch.rand(rows, total + 1).argsort(1)[:, :picks].int()
    chosen[2::3] = total
    weights = torch.randint(1, 3, (rows, picks)) * (chosen < total)
    return torch.randint(-3, 4, (rows, 2 * width)).to(dtype)[:, :width], Routing(chosen, weights.float())


def experts(x, routing, first, count):
    """Expert n multiplies by n + 1."""
    assert (routing.chosen.dtype, routing.weights.dtype) == (torch.int32, torch.float32)
    assert ((routing.chosen >= 0) & (routing.chosen <= count)).all()
    assert not routing.weights[routing.chosen == count].any()
    return (x * (routing.weights * (routing.chosen + first + 1)).sum(1, keepdim=True)).to(x.dtype)


def check(exchanges, halves, picks, width, dtype):
    ranks = range(len(exchanges))
    total = SLOTS * len(ranks)
    torch.manual_seed(0)
    given = [[draw(half[rank], total, picks, width, dtype) for half in halves] for rank in ranks]

    def layers(rank, x, routing, out):
        for _ in range(2):
            arrived = yield from exchanges[rank].dispatch(x, routing)
            y = experts(arrived.x, arrived.routing, rank * SLOTS, SLOTS)
            yield from exchanges[rank].combine(y, arrived.handle, out)

    def run(rank):
        outs = [torch.zeros_like(x) for x, _ in given[rank]]
        turns = [layers(rank, *half, out) for half, out in zip(given[rank], outs, strict=True)]
        while turns := [turn for turn in turns if next(turn, "ended") is None]:
            pass
        return outs

    for inputs, outs in zip(given, each(run, ranks), strict=True):
        for (x, routing), out in zip(inputs, outs, strict=True):
            assert torch.equal(out, 2 * experts(x, routing, 0, total))


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 6), (torch.bfloat16, 7), (torch.bfloat16, 1)])
@pytest.mark.parametrize("picks", [1, 3])
def test_all_to_all_on_gloo(gloo, batch, dtype, width, picks):
    check([AllToAll(group, SLOTS) for group in gloo], BATCHES[batch], picks, width, dtype)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("mode", DEEP_EP)
def test_deep_ep_on_a_stand_in(deep_ep, mode, batch):
    exchanges = [exchange_for(mode, group, SLOTS, 2048, 9) for group in fake_deep_ep.groups(4)]
    check(exchanges, BATCHES[batch], 3, 2048, torch.bfloat16)


@pytest.mark.parametrize("most_rows", [3, 600])
def test_low_latency_buffers_fit_any_number_of_rows(deep_ep, most_rows):
    exchanges = [exchange_for(LOW_LATENCY, group, SLOTS, 2048, most_rows) for group in fake_deep_ep.groups(2)]
    check(exchanges, [(3, 1)], 2, 2048, torch.bfloat16)


@pytest.mark.parametrize(
    ("mode", "ranks", "slots", "width", "rows", "message"),
    [
        (NORMAL, 3, 2, 2048, 8, "2, 4, 8, .* ranks, not 3"),
        (NORMAL, 2, 2, 2880, 8, "hidden size .* not 2880"),
        (NORMAL, 2, 2, 8192, 8, "hidden size .* not 8192"),
        (NORMAL, 2, 256, 2048, 8, "128 experts on a rank, not 256"),
        (LOW_LATENCY, 12, 2, 2048, 8, "multiple of 8, not 12"),
        (LOW_LATENCY, 2, 2, 1024, 8, "hidden size of 2048, .* not 1024"),
        (LOW_LATENCY, 2, 2, 2048, 4096, "not 4096; set max_num_batched_tokens to 1024"),
        (LOW_LATENCY, 8, 128, 8192, 1024, "not 1024; set max_num_batched_tokens to 504"),
    ],
)
def test_sizes_that_deep_ep_cannot_take(deep_ep, mode, ranks, slots, width, rows, message):
    with pytest.raises(SettingError, match=message):
        exchange_for(mode, fake_deep_ep.groups(ranks)[0], slots, width, rows)


@pytest.mark.parametrize("mode", DEEP_EP)
@pytest.mark.parametrize(
    ("dtype", "picks", "message"), [(torch.float16, 2, "bfloat16, not float16"), (torch.bfloat16, 33, "token, not 33")]
)
def test_tokens_that_deep_ep_cannot_take(deep_ep, mode, dtype, picks, message):
    exchange = exchange_for(mode, fake_deep_ep.groups(2)[0], 32, 2048, 8)
    with pytest.raises(SettingError, match=message):
        next(exchange.dispatch(*draw(1, 64, picks, 2048, dtype)))


def test_without_deep_ep(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    with pytest.raises(SettingError, match=r"needs the package deep_ep .* install it from"):
        exchange_for(NORMAL, fake_deep_ep.groups(2)[0], SLOTS, 2048, 8)


@pytest.mark.parametrize(
    ("address", "overlaps", "interface", "ordered"), [("127.0.0.1", False, "lo", None), ("10.99.0.1", True, "own", "1")]
)
def test_nccl_is_told_its_interface_and_to_order_groups_that_overlap(
    address, overlaps, interface, ordered, monkeypatch
):
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "own"})
    world.prepare(address, "lo", overlaps)
    assert (os.environ["NCCL_SOCKET_IFNAME"], os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT")) == (interface, ordered)
