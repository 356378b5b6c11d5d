"""Chooses the replica for a request. All costs are counted in open sequences."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

PREFILL_TOKENS = 256
"""To compute so many tokens again costs as much as one more sequence."""
ENCODING_COST = 32
"""To encode a request's media again costs as much as so many sequences."""
CONTEXT_TOKENS = 4096
"""A prompt of this length weighs as much as one more sequence while it is open."""


class CacheKeys(NamedTuple):
    """What a request would like to find in a replica's caches."""

    tokens: int
    """How many tokens could come from the prefix cache."""
    blocks: Sequence[bytes]
    """The keys of their first blocks. A replica that holds all of these is taken to hold the rest."""
    block_size: int
    units: Sequence[bytes]
    """The keys of the units to encode, or of a sample of them."""


class ReplicaState(NamedTuple):
    """A replica, as it will be once its open requests have run."""

    load: float
    full: bool
    """Whether a further sequence would have to wait."""
    holds: Callable[[bytes], bool]
    """Says whether the block or the unit with a key is cached."""


def load_of(sequences: int, prompt_tokens: int) -> float:
    return sequences + prompt_tokens / CONTEXT_TOKENS


def choose(keys: CacheKeys, replicas: Sequence[ReplicaState]) -> int:
    """The index of the best replica; of equal ones, the first."""
    costs = [(replica.full, replica.load + _cost_of_misses(keys, replica.holds)) for replica in replicas]
    return costs.index(min(costs))


def _cost_of_misses(keys: CacheKeys, holds: Callable[[bytes], bool]) -> float:
    cost = 0.0
    # A prefix is evicted from its end, so what is held of it can be found by halving.
    held_blocks = bisect.bisect_left(keys.blocks, True, key=lambda key: not holds(key))
    if held_blocks < len(keys.blocks):
        cost += (keys.tokens - held_blocks * keys.block_size) / PREFILL_TOKENS
    missing_units = [key for key in keys.units if not holds(key)]
    if missing_units:
        cost += ENCODING_COST * len(missing_units) / len(keys.units)
    return cost
