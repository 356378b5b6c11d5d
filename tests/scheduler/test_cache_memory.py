"""How the memory for the KV cache is divided among cache groups."""

import random

import pytest

from mirada.scheduler.budgets import GroupBudget
from mirada.scheduler.caches.cross import CrossCache
from mirada.scheduler.caches.full import FullCache
from mirada.scheduler.caches.memory import LayerCost, common_groups, divide_memory, sequence_bytes, spare_bytes
from mirada.scheduler.caches.recurrent import RecurrentCache
from mirada.scheduler.caches.sliding import SlidingCache
from tests.scheduler.world import budgets_of

FULL, SLIDING, WIDER, CROSS = FullCache(1, 1), SlidingCache(1, 1, 8), SlidingCache(1, 1, 20), CrossCache(1, 1, 50)


@pytest.mark.parametrize("kinds", [[FULL], [SLIDING], [FULL, SLIDING, WIDER], [FULL, CROSS], []])
def test_the_caches_fit_the_memory_and_hold_as_long_a_sequence_as_one_pool_would(kinds):
    rng = random.Random(0)
    for _ in range(300):
        layers = [LayerCost(kind, rng.randint(1, 9)) for kind in kinds for _ in range(rng.randint(1, 3))]
        budgets = budgets_of(max_model_len=rng.choice([4, 30, 200]), sequences=rng.choice([1, 8]))
        total = sequence_bytes(layers, 1, 4) + rng.randrange(rng.choice([100, 10_000]))
        budgets = budgets_of(**vars(budgets) | {"caches": divide_memory(layers, total, budgets)})
        assert sum(budgets.slots_for(layer.kind) // 4 * layer.block_bytes for layer in layers) <= total
        fitting = [n for n in range(1, budgets.max_model_len + 1) if sequence_bytes(layers, n, 4) <= total]
        assert budgets.kv_cache_tokens >= fitting[-1]


def test_states_fit_the_memory_and_leave_room_for_the_longest_sequence():
    rng = random.Random(0)
    for _ in range(1000):
        layers = [LayerCost(RecurrentCache(1, 1, 1), rng.randint(1, 300))] + [LayerCost(FULL, 3)] * rng.randint(0, 2)
        sizes = {"max_model_len": rng.choice([4, 30, 2000]), "sequences": rng.choice([1, 8])}
        budgets = budgets_of(**sizes, prefix_caching=rng.random() < 0.8, drafts=rng.choice([0, 3]))
        total = sequence_bytes(layers, 1, 4) + rng.randrange(rng.choice([100, 5000, 100_000]))
        budgets = budgets_of(**vars(budgets) | {"caches": divide_memory(layers, total, budgets)})
        full, states = budgets.caches
        assert states.blocks * layers[0].block_bytes + full.blocks * 3 * len(layers[1:]) <= total
        assert min(full.blocks, states.blocks) >= 1
        longest = sequence_bytes(layers, budgets.max_model_len, 4)
        if total >= 1.5 * longest:
            assert budgets.kv_cache_tokens >= budgets.max_model_len
        if total >= budgets.sequences * longest + spare_bytes(layers, budgets):
            assert states.blocks == budgets.sequences + states.kind.spare_blocks(budgets)


def test_workers_agree_on_the_smallest_pool_of_each_group_that_any_has():
    first_stage = (GroupBudget(FULL, 30),)
    second_stage = GroupBudget(FULL, 50), GroupBudget(SLIDING, 9)
    third_stage = GroupBudget(FULL, 40), GroupBudget(SLIDING, 7)
    assert common_groups([first_stage, second_stage, third_stage]) == ((FULL, 30), (SLIDING, 7))
