"""Which rank holds which experts of a pool. Every rank works this out for itself, so it is all in integers."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mirada.parallel.levelling import Leveller

ExpertPlacement = list[list[int]]
"""The expert in each slot of each rank."""

_WHOLE = 1 << 40  # Fractions are integers on this scale.
_LEAST_GAIN = 0.02  # Experts move only if that lowers the imbalance by this share.


class Move(NamedTuple):
    """Slots are counted within their rank."""

    source: int
    source_slot: int
    target: int
    target_slot: int


def in_order(experts: int, slots: int, ranks: int) -> ExpertPlacement:
    """The placement where no load is known. Spare slots take the first experts again."""
    each = slots // ranks
    firsts = range(0, slots, each) if each < experts else [0] * ranks
    return [[(first + slot) % experts for slot in range(each)] for first in firsts]


def plan(
    load: Sequence[int], slots: int, nodes: Sequence[int], present: ExpertPlacement | None = None
) -> ExpertPlacement:
    """`load` is by expert, `slots` are those of all ranks together, and `nodes` has each rank's machine.

    It stays close to the `present` placement, and gives that back if there is little to gain.
    """
    ranks = len(nodes)
    total = sum(load)
    if not total or slots // ranks >= len(load):
        return present or in_order(len(load), slots, ranks)
    copies = count_copies(load, slots, ranks, _copies(present or []))
    weights = [tokens * _WHOLE // (total * count) for tokens, count in zip(load, copies, strict=True)]
    leveller = Leveller(weights, copies, nodes, present)
    leveller.level_ranks()
    leveller.level_nodes()
    if present is None:
        return [sorted(held) for held in leveller.placement()]
    planned = list(map(_in_their_slots, present, leveller.placement()))
    rank_gain = 1 - imbalance(load, planned, range(ranks)) / imbalance(load, present, range(ranks))
    node_gain = 1 - imbalance(load, planned, nodes) / imbalance(load, present, nodes)
    if rank_gain > _LEAST_GAIN or (rank_gain >= 0 and node_gain > _LEAST_GAIN):
        return planned
    return present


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


def rank_loads(load: Sequence[int], placement: ExpertPlacement) -> list[float]:
    """With an expert's tokens spread evenly over its copies."""
    copies = _copies(placement)
    return [sum(load[expert] * _WHOLE // copies[expert] for expert in held) / _WHOLE for held in placement]


def imbalance(load: Sequence[int], placement: ExpertPlacement, nodes: Sequence[int]) -> float:
    """The load per rank on the busiest of these machines, over the mean."""
    total = sum(load)
    sizes = Counter(nodes)
    sums = defaultdict[int, float](float)
    for node, tokens in zip(nodes, rank_loads(load, placement), strict=True):
        sums[node] += tokens
    return max(sums[node] / sizes[node] for node in sizes) * len(nodes) / total if total else 1.0


def overall_imbalance(loads: Sequence[Sequence[int]], placements: Sequence[ExpertPlacement]) -> float:
    """The busiest rank over the mean, for several pools. Each pool waits for its own busiest rank."""
    total = sum(map(sum, loads))
    busiest = sum(max(rank_loads(load, placement)) for load, placement in zip(loads, placements, strict=True))
    return busiest * len(placements[0]) / total if total else 1.0


def moves(before: ExpertPlacement, after: ExpertPlacement, nodes: Sequence[int]) -> list[Move]:
    """All of them read `before`. An expert comes from the same machine if it can, and from a rank that sends little."""
    holders = defaultdict[int, list[tuple[int, int]]](list)
    for rank, held in enumerate(before):
        for slot, expert in enumerate(held):
            holders[expert].append((rank, slot))
    found = []
    sent = Counter[int]()
    for target, held in enumerate(after):
        for slot, expert in enumerate(held):
            if expert != before[target][slot]:
                offers = [(nodes[rank] != nodes[target], sent[rank], rank, at) for rank, at in holders[expert]]
                _, _, source, source_slot = min(offers)
                sent[source] += 1
                found.append(Move(source, source_slot, target, slot))
    return found


def _copies(placement: ExpertPlacement) -> Counter[int]:
    return Counter(expert for held in placement for expert in held)


def _in_their_slots(before: list[int], after: list[int]) -> list[int]:
    """The experts of `after`, in such an order that those that stay keep their slots."""
    staying = set(before) & set(after)
    arriving = (expert for expert in after if expert not in staying)
    return [expert if expert in staying else next(arriving) for expert in before]
