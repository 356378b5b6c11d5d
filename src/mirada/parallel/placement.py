"""Which rank holds which experts of a pool. Every rank works this out for itself, so it is all in integers."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mirada.parallel.levelling import Layout

Placement = list[list[int]]
"""The expert in each slot of each rank."""

_WHOLE = 1 << 40
_LEAST_GAIN = 0.02


class Move(NamedTuple):
    """Slots are counted within their rank."""

    source: int
    source_slot: int
    target: int
    target_slot: int


def in_order(experts: int, slots: int, ranks: int) -> Placement:
    each = slots // ranks
    firsts = range(0, slots, each) if each < experts else [0] * ranks
    return [[(first + slot) % experts for slot in range(each)] for first in firsts]


def plan(load: Sequence[int], slots: int, nodes: Sequence[int], present: Placement | None = None) -> Placement:
    """`load` is by expert, `slots` are those of all ranks together, and `nodes` has each rank's machine.

    It stays close to the `present` placement, and gives that back if there is little to gain.
    """
    ranks, total = len(nodes), sum(load)
    if not total or slots // ranks >= len(load):
        return present or in_order(len(load), slots, ranks)
    copies = count_copies(load, slots, ranks, _copies(present or []))
    weights = [tokens * _WHOLE // (total * count) for tokens, count in zip(load, copies, strict=True)]
    layout = Layout(weights, copies, nodes, present)
    layout.level_ranks()
    layout.level_nodes()
    if present is None:
        return [sorted(held) for held in layout.placement()]
    planned = list(map(_in_their_slots, present, layout.placement()))
    gains = [1 - imbalance(load, planned, by) / imbalance(load, present, by) for by in (range(ranks), nodes)]
    return planned if gains[0] > _LEAST_GAIN or (gains[0] >= 0 and gains[1] > _LEAST_GAIN) else present


def count_copies(load: Sequence[int], slots: int, ranks: int, present: Counter[int]) -> list[int]:
    """Each spare slot goes to the expert whose copies are busiest. A copy that exists has a tenth's head start."""
    copies = [1] * len(load)

    def claim(expert: int) -> tuple[int, int, int]:
        favour = 11 if copies[expert] < present[expert] else 10
        return -(load[expert] * favour * _WHOLE // copies[expert]), -favour, expert

    claims = sorted(map(claim, range(len(load))))
    for _ in range(slots - len(load)):
        expert = heapq.heappop(claims)[-1]
        copies[expert] += 1
        if copies[expert] < ranks:
            heapq.heappush(claims, claim(expert))
    return copies


def rank_loads(load: Sequence[int], placement: Placement) -> list[float]:
    """With an expert's tokens spread evenly over its copies."""
    copies = _copies(placement)
    return [sum(load[expert] * _WHOLE // copies[expert] for expert in held) / _WHOLE for held in placement]


def imbalance(load: Sequence[int], placement: Placement, nodes: Sequence[int]) -> float:
    """The load per rank on the busiest of these machines, over the mean."""
    total, sizes, sums = sum(load), Counter(nodes), defaultdict[int, float](float)
    for node, tokens in zip(nodes, rank_loads(load, placement), strict=True):
        sums[node] += tokens
    return max(sums[node] / sizes[node] for node in sizes) * len(nodes) / total if total else 1.0


def overall_imbalance(loads: Sequence[Sequence[int]], placements: Sequence[Placement]) -> float:
    """The busiest rank over the mean, for several pools. Each pool waits for its own busiest rank."""
    total = sum(map(sum, loads))
    busiest = sum(max(rank_loads(load, placement)) for load, placement in zip(loads, placements, strict=True))
    return busiest * len(placements[0]) / total if total else 1.0


def moves(before: Placement, after: Placement, nodes: Sequence[int]) -> list[Move]:
    """All of them read `before`. An expert comes from the same machine if it can, and from a rank that sends little."""
    holders = defaultdict[int, list[tuple[int, int]]](list)
    for rank, held in enumerate(before):
        for slot, expert in enumerate(held):
            holders[expert].append((rank, slot))
    found, sent = [], Counter[int]()
    for target, held in enumerate(after):
        for slot, expert in enumerate(held):
            if expert != before[target][slot]:
                *_, source, at = min((nodes[r] != nodes[target], sent[r], r, at) for r, at in holders[expert])
                sent[source] += 1
                found.append(Move(source, at, target, slot))
    return found


def _copies(placement: Placement) -> Counter[int]:
    return Counter(expert for held in placement for expert in held)


def _in_their_slots(before: list[int], after: list[int]) -> list[int]:
    staying = set(before) & set(after)
    arriving = (expert for expert in after if expert not in staying)
    return [expert if expert in staying else next(arriving) for expert in before]
