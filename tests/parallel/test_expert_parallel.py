"""When experts move, and that moving them changes no result."""

import datetime
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.expert_record import ExpertRecord
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.interface import Router
from mirada.ops.place import Ranks, StoredExperts
from mirada.ops.reference import ReferenceOps
from mirada.parallel.exchange import AllToAll
from mirada.parallel.expert_parallel import ExpertParallel
from mirada.parallel.group import Group
from mirada.parallel.sharded_experts import ShardedExperts
from tests.ops.test_experts import make_experts

OPS = ReferenceOps(torch.device("cpu"), torch.float32)


def balancing(enable=True, **config):
    return Settings(data_parallel_size=2, enable_expert_parallel=True, enable_eplb=enable, eplb_config=config)


def stored(experts):
    return StoredExperts(len(experts), "silu", lambda held: (experts[index] for index in held))


def first_of_two(settings, pools=1, record=None, other=OPS.arithmetic):
    """Rank 0, beside a rank that sends no tokens. `windows` gets the load of each."""
    windows = []
    group = SimpleNamespace(index=0, count=2, sum=lambda x: windows.append(x.tolist()) or x)
    group.gather = lambda own: [own, other]
    spread = ExpertParallel(group, Ranks(), [0, 0], settings, record, lambda slots: None)
    held = [spread.hold(OPS, (layer, 0), stored(make_experts(4, 8, 8))) for layer in range(pools)]
    return spread, held, windows


def step(spread, held, tokens):
    for pool in held:
        pool.slot_map.slots(torch.arange(4).repeat_interleave(torch.tensor(tokens))[:, None])
    spread.after_step()


@pytest.mark.parametrize(("window", "interval"), [(1, 1), (2, 5), (4, 4), (6, 4), (9, 2)])
def test_a_window_has_the_latest_steps_and_none_of_the_warm_up(window, interval):
    spread, held, windows = first_of_two(balancing(window_size=window, step_interval=interval))
    held[0].slot_map.slots(torch.zeros(50, 1))
    spread.forget()
    expected = []
    for number in range(1, 21):
        step(spread, held, [number] * 4)
        if number % interval == 0:
            expected.append([[sum(range(number + 1)[-window:])] * 4])
            step(spread, held, [0] * 4)  # the pool's turn to move
    assert windows == expected and spread.moved == 0 and spread.imbalance == 1


@pytest.mark.parametrize("enable", [True, False])
def test_one_pool_moves_at_each_step(monkeypatch, enable):
    monkeypatch.setattr(ShardedExperts, "move", lambda self, moves, placement: self.slot_map.place(placement))
    spread, held, _ = first_of_two(balancing(enable, step_interval=2), pools=3)
    moved = []
    for _ in range(6):
        step(spread, held, [9, 9, 1, 1])
        moved.append(spread.moved)
    assert (moved, spread.imbalance) == (([0, 0, 1, 2, 3, 3], 1.8) if enable else ([0] * 6, 1))


def test_a_record_gives_the_first_placement():
    record = ExpertRecord("", {(0, 0): [9, 8, 2, 1], (1, 0): [0] * 4})
    _, held, _ = first_of_two(balancing(False), 2, record)
    assert [pool.slot_map.placement for pool in held] == [[[0, 3], [1, 2]], [[0, 1], [2, 3]]]


def test_ranks_that_pack_differently_cannot_trade():
    with pytest.raises(SettingError, match="pack weights alike, not another card and reference"):
        first_of_two(balancing(), other="another card")


@torch.inference_mode()
def serve(rank, store):
    """Two replicas of two shards, on two nodes. The popular experts change every few steps."""
    torch.set_num_threads(1)
    options = {"init_method": f"file://{store}", "timeout": datetime.timedelta(seconds=60)}
    dist.init_process_group("gloo", rank=rank, world_size=4, **options)
    group, pairs = Group(range(4), dist.group.WORLD), [dist.new_group(pair) for pair in ([0, 1], [2, 3])]
    shards = Group([rank & 2, rank | 1], pairs[rank // 2])
    for precision, redundant in [("float32", 2), ("int12", 6), ("int8", 14), ("int4", 2)]:
        torch.manual_seed(0)
        ops, layers = CpuOps(instruction_sets()[0], 1, precision), [make_experts(10, 64, 64) for _ in range(2)]
        settings = balancing(step_interval=2, window_size=2, num_redundant_experts=redundant)
        spread = ExpertParallel(group, shards, [0, 0, 1, 1], settings, None, lambda slots: AllToAll(group, slots))
        held = [spread.hold(ops, (layer, 0), stored(experts)) for layer, experts in enumerate(layers)]
        for number, (pool, experts) in itertools.product(range(20), zip(held, layers, strict=True)):
            torch.manual_seed(number // 3)
            popular, whole = 2 * torch.randn(10), ops.pack_experts(experts)
            torch.manual_seed(100 * number + rank // 2)
            halves = []
            for rows in torch.tensor([0, 1, 2, 17])[torch.randint(4, (2,))].tolist():
                x, wanted = torch.randn(rows, 64), (torch.rand(rows, 1) < 0.8).float()
                halves.append((x, ops.route(torch.randn(rows, 10) + popular, Router(3, True), wanted), 0 * x))
            turns = [pool(*half) for half in halves]
            while turns := [turn for turn in turns if next(turn, "ended") is None]:
                pass
            for x, routing, out in halves:
                torch.testing.assert_close(shards.sum(out), ops.experts(x, whole, "silu", routing, 0 * x))
            if pool is held[-1]:
                spread.after_step()
        assert spread.moved > 0
    dist.destroy_process_group()


@pytest.mark.long
@pytest.mark.skipif(not instruction_sets(), reason="the native kernels are not built")
def test_four_processes_trade_packed_experts_between_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(serve, (tmp_path / "store",), 4)
