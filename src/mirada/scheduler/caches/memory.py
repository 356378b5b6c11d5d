"""Divides the memory for the KV cache among a model's cache groups."""

from collections.abc import Iterable
from typing import NamedTuple

from mirada.scheduler.budgets import Budgets, GroupBudget
from mirada.scheduler.caches.base import CacheKind, CacheMemory
from mirada.scheduler.caches.full import FullCache

# Every decoder has this group, even if no layer is in it, since it bounds the length of a sequence.
_FIRST_GROUP = FullCache(heads=0, head_dim=0)


class LayerCost(NamedTuple):
    kind: CacheKind
    block_bytes: int


def sequence_bytes(layers: Iterable[LayerCost], tokens: int, block_size: int) -> int:
    """The most that a sequence of so many tokens takes."""
    return sum(layer.kind.table_length(tokens, block_size) * layer.block_bytes for layer in layers)


def spare_bytes(layers: Iterable[LayerCost], budgets: Budgets) -> int:
    """What the layers can put to use besides what the running sequences take."""
    return sum(layer.kind.spare_blocks(budgets) * layer.block_bytes for layer in layers)


def divide_memory(layers: list[LayerCost], total: int, budgets: Budgets) -> tuple[GroupBudget, ...]:
    """Each group takes its share of `total` bytes in turn, and the first group gets what is left."""
    kinds = {layer.kind.group_name: layer.kind for layer in layers}
    kinds.pop(_FIRST_GROUP.group_name, None)
    remaining_block = sum(layer.block_bytes for layer in layers)
    groups = []
    for name, kind in kinds.items():
        own_block = sum(layer.block_bytes for layer in layers if layer.kind.group_name == name)
        if blocks := kind.pool_blocks(CacheMemory(total, own_block, remaining_block - own_block), budgets):
            groups.append(GroupBudget(kind, blocks))
            total -= blocks * own_block
            remaining_block -= own_block
    blocks = _FIRST_GROUP.pool_blocks(CacheMemory(total, remaining_block, 0), budgets)
    return GroupBudget(_FIRST_GROUP, blocks), *groups


def common_groups(each: Iterable[tuple[GroupBudget, ...]]) -> tuple[GroupBudget, ...]:
    """The groups of all workers, each with as many blocks as every worker that has it can hold."""
    smallest: dict[str, GroupBudget] = {}
    for groups in each:
        for group in groups:
            name = group.kind.group_name
            if name not in smallest or group.blocks < smallest[name].blocks:
                smallest[name] = group
    return tuple(smallest.values())
