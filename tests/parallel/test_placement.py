"""Planning where experts lie, and spreading tokens over their copies. With -s it prints the figures of the docs."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from mirada.parallel.placement import imbalance, in_order, moves, plan
from mirada.parallel.sharded_experts import SlotMap

CPU, TWO_NODES = torch.device("cpu"), [0] * 4 + [1] * 4
SKEWS = {
    "Zipf 1.0": lambda rng: rng.permutation(1 / np.arange(1, 129)),
    "Zipf 1.5": lambda rng: rng.permutation(np.arange(1, 129) ** -1.5),
    "lognormal 1.0": lambda rng: rng.lognormal(0, 1, 128),
    "lognormal 1.5": lambda rng: rng.lognormal(0, 1.5, 128),
}


def busiest(load, placement):
    """Over the mean."""
    copies = Counter(itertools.chain(*placement))
    return max(sum(load[e] / copies[e] for e in held) for held in placement) * len(placement) / sum(load)


def choices(rng, popularity, tokens):
    """Each token draws 8 different experts."""
    return np.argpartition(rng.standard_exponential((tokens, len(popularity)), np.float32) / popularity, 8)[:, :8]


def counted(chosen, placement):
    """The busiest rank over the mean, when every rank sends its part of these tokens."""
    parts = enumerate(torch.from_numpy(chosen).chunk(len(placement)))
    slots = torch.cat([SlotMap(128, placement, rank, CPU).slots(part) for rank, part in parts])
    assert np.array_equal(np.ravel(placement)[slots], chosen)
    arrived = (slots.flatten() // len(placement[0])).bincount()
    return float(arrived.max() / arrived.float().mean())


@pytest.mark.parametrize("skew", SKEWS)
def test_the_busiest_of_8_ranks_ends_within_a_tenth_of_the_mean(skew):
    figures = {0: [], 8: [], 16: []}
    for seed in range(5):
        rng = np.random.default_rng(seed)
        popularity = SKEWS[skew](rng)
        load = np.bincount(choices(rng, popularity, 4096).ravel(), minlength=128).tolist()
        fresh = choices(rng, popularity, 4096)
        for redundant, rows in figures.items():
            before = in_order(128, 128 + redundant, 8)
            after = plan(load, 128 + redundant, TWO_NODES, before)
            moved = len(moves(before, after, TWO_NODES))
            rows.append([busiest(load, before), busiest(load, after), counted(fresh, after), moved])
            assert busiest(load, plan(load, 128 + redundant, TWO_NODES)) <= 1.1
            assert imbalance(load, after, TWO_NODES) <= 1.02
    for redundant, rows in figures.items():
        before, planned, actual, moved = np.max(rows, axis=0)
        print(f"\n| {skew} | {redundant} | {before:.2f} | {planned:.2f} | {actual:.2f} | {moved:.0f} |", end="")
        assert before > 1.3 and planned <= 1.1 and actual <= 1.1 and moved < 64


def test_an_expert_that_outweighs_a_rank_needs_copies():
    load = [10**6 // place for place in range(1, 129)]
    least = (load[0] + sum(load[-15:])) * 8 / sum(load)
    assert 1.6 < least <= busiest(load, plan(load, 128, TWO_NODES)) < least + 0.01
    assert busiest(load, plan(load, 136, TWO_NODES)) < 1.02


def random_load(rng, experts):
    kinds = [rng.lognormal(0, 2, experts) * 100, rng.integers(0, 3, experts), rng.integers(0, 2**62, experts)]
    load = [int(tokens) for tokens in kinds[rng.integers(3)]]
    load[rng.integers(experts)] += 1
    return load


def test_any_plan_is_whole_no_worse_and_reached_by_its_moves():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        experts, ranks = int(rng.integers(1, 30)), int(rng.integers(1, 10))
        each = -(-experts // ranks) + int(rng.choice([0, 0, 1, 2, 7]))
        nodes = (7 * rng.integers(0, 3, ranks)).tolist()
        present = plan(random_load(rng, experts), each * ranks, nodes) if seed % 2 else None
        present = present or in_order(experts, each * ranks, ranks)
        for _ in range(3):
            load, before = random_load(rng, experts), [list(held) for held in present]
            planned = plan(load, each * ranks, nodes, present)
            assert present == before and planned == plan(load, each * ranks, nodes, before)
            assert set(itertools.chain(*planned)) == set(range(experts))
            assert [(len(held), len(set(held))) for held in planned] == [(each, min(each, experts))] * ranks
            assert busiest(load, planned) <= busiest(load, present) + 1e-9
            for source, source_slot, target, target_slot in moves(present, planned, nodes):
                expert = before[target][target_slot] = present[source][source_slot]
                near = any(expert in present[rank] for rank in range(ranks) if nodes[rank] == nodes[target])
                assert expert not in present[target] and (nodes[source] == nodes[target]) == near
            assert before == planned
            present = planned


def test_without_load_experts_lie_in_order_or_stay():
    assert plan([0] * 6, 8, [0] * 4) == [[0, 1], [2, 3], [4, 5], [0, 1]]
    assert plan([0] * 4, 4, [0, 0], [[3, 0], [2, 1]]) == [[3, 0], [2, 1]]


def test_noise_moves_nothing_and_one_hot_spot_moves_little():
    rng = np.random.default_rng(0)
    load = 1000 * rng.lognormal(0, 1, 128)
    present = plan(load.astype(int).tolist(), 136, TWO_NODES)
    assert plan((load * rng.uniform(0.98, 1.02, 128)).astype(int).tolist(), 136, TWO_NODES, present) == present
    load[load.argmin()] += load.sum() / 40
    planned = plan(load.astype(int).tolist(), 136, TWO_NODES, present)
    assert 0 < len(moves(present, planned, TWO_NODES)) <= 20
    assert busiest(load, planned) < 1.02 < 1.1 < busiest(load, present)


@pytest.mark.parametrize("present", [None, in_order(64, 80, 16)])
def test_an_experts_copies_lie_on_different_nodes(present):
    nodes = [rank // 4 for rank in range(16)]
    for seed in range(10):
        planned = plan(
            (1000 * np.random.default_rng(seed).lognormal(0, 1, 64)).astype(int).tolist(), 80, nodes, present
        )
        for expert in range(64):
            homes = [node for node, held in zip(nodes, planned, strict=True) if expert in held]
            assert len(set(homes)) == min(len(homes), 4)


def test_nodes_are_levelled_even_where_ranks_cannot_be():
    load, nodes = [40, 40, 40, 40, 1, 1, 1, 1], TWO_NODES
    planned = plan(load, 8, nodes, in_order(8, 8, 8))
    assert sum(load[expert] for (expert,) in planned[:4]) == 82


def test_256_experts_over_256_ranks():
    load = (1000 * np.random.default_rng(0).lognormal(0, 1, 256)).astype(int).tolist()
    nodes, before = [rank // 8 for rank in range(256)], in_order(256, 768, 256)
    assert busiest(load, plan(load, 768, nodes, before)) < 1.1 < 3 < busiest(load, before)


@pytest.mark.parametrize("rows", [1, 2, 3, 12])
def test_copies_take_turns_whatever_the_steps(rows):
    placement = [[0, 1], [0, 2], [1, 0]]
    slot_map, tokens = SlotMap(3, placement, 1, CPU), torch.tensor([[0, 1], [2, 0], [3, 3]] * 12, dtype=torch.int32)
    assert slot_map.slots(tokens[:0]).shape == (0, 2)
    slots = torch.cat([slot_map.slots(step) for step in tokens.split(rows)])
    assert slots.dtype == torch.int32
    assert slots.flatten().bincount().tolist() == [8, 6, 8, 12, 6, 8, 24]
    assert slot_map.tokens[:3].tolist() == [24, 12, 12]
