"""Fits copies of experts into the ranks' slots, and swaps them until the load is level."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.int64]

_FREE = -1
_TOLERANCE_DIVISOR = 100  # A load within a hundredth of the mean counts as level.
_LEAST_GAIN_DIVISOR = 2000  # A swap must gain more than the mean divided by this.


class Leveller:
    """No rank holds an expert twice, and no swap crowds an expert's copies onto one machine."""

    def __init__(
        self, weights: list[int], copies: list[int], nodes: Sequence[int], present: list[list[int]] | None
    ) -> None:
        """By expert, `weights` has the load of one copy, and `copies` their number. `nodes` has each rank's machine."""
        self._weights = np.array(weights, np.int64)
        self._copies = np.array(copies, np.int64)
        _, self._nodes, self._sizes = np.unique(nodes, return_inverse=True, return_counts=True)
        self._held = np.full((len(nodes), sum(copies) // len(nodes)), _FREE, np.int64)
        """[ranks, slots]: the expert in each slot."""
        self._on_rank = np.zeros((len(nodes), len(copies)), np.int64)
        self._on_node = np.zeros((len(self._sizes), len(copies)), np.int64)
        """[ranks or machines, experts]: the copies that are there."""
        self._loads = np.zeros(len(nodes), np.int64)
        mean = int(self._weights @ self._copies) // len(nodes)
        self._level = mean + mean // _TOLERANCE_DIVISOR
        self._least_gain = mean // _LEAST_GAIN_DIVISOR

        for rank, held in enumerate(present or []):
            for slot, expert in enumerate(held):
                self._put(rank, slot, expert)
        surplus = self._on_node.sum(axis=0) - self._copies
        for expert in np.repeat(np.arange(len(copies)), surplus.clip(min=0)).tolist():
            self._drop(expert)
        heaviest = np.argsort(-self._weights, kind="stable")
        for expert in np.repeat(heaviest, (-surplus[heaviest]).clip(min=0)).tolist():
            self._add(expert)

    def placement(self) -> list[list[int]]:
        return [held.tolist() for held in self._held]

    def level_ranks(self) -> None:
        """Swaps experts off the busiest rank, while that helps."""
        for _ in range(4 * self._held.size):
            rank = int(self._loads.argmax())
            if self._loads[rank] <= self._level:
                return
            shifts, allowed = self._swaps(rank)
            gaps = (self._loads[rank] - self._loads)[:, None]
            gains = np.where(allowed, np.minimum(shifts, gaps - shifts), 0)
            if gains.max() <= self._least_gain:
                return
            # A swap within a machine is cheaper, and so counts double.
            same_node = (self._nodes == self._nodes[rank])[:, None]
            scores = np.where(same_node, 2 * gains, gains)
            self._swap(rank, np.where(gains > gains.max() // 2, scores, 0))

    def level_nodes(self) -> None:
        """Evens out the traffic into the machines, as far as no rank gets busier than the busiest is."""
        peak = self._loads.max()
        for _ in range(self._held.size):
            sums = np.zeros_like(self._sizes)
            np.add.at(sums, self._nodes, self._loads)
            node = int((sums // self._sizes).argmax())
            top = sums[node] // self._sizes[node]
            if top <= self._level:
                return
            options = {}
            for rank in np.flatnonzero(self._nodes == node).tolist():
                shifts, allowed = self._swaps(rank)
                theirs = (sums[self._nodes, None] + shifts) // self._sizes[self._nodes, None]
                allowed &= self._loads[:, None] + shifts <= peak
                options[rank] = np.where(allowed, np.minimum(shifts // self._sizes[node], top - theirs), 0)
            best, rank = max((gains.max(), rank) for rank, gains in options.items())
            if best <= self._least_gain:
                return
            self._swap(rank, options[rank])

    def _swaps(self, rank: int) -> tuple[Ints, npt.NDArray[np.bool_]]:
        """[own slots, ranks, their slots]: the load that a swap would take off `rank`, and whether it may be made."""
        held = self._held
        own = held[rank]
        node = self._nodes[rank]
        near = (self._nodes == node)[:, None]
        goes = near | (self._on_node[:, own][self._nodes] < self._on_node[node, own])
        comes = near | (self._on_node[node, held] < self._on_node[self._nodes[:, None], held])
        goes &= self._on_rank[:, own] == 0
        comes &= self._on_rank[rank, held] == 0
        return self._weights[own, None, None] - self._weights[held], goes.T[:, :, None] & comes

    def _swap(self, rank: int, gains: Ints) -> None:
        """Makes the best of the swaps. `gains` is [own slots, ranks, their slots]."""
        slot, other, other_slot = map(int, np.unravel_index(gains.argmax(), gains.shape))
        going = self._take(rank, slot)
        coming = self._take(other, other_slot)
        self._put(rank, slot, coming)
        self._put(other, other_slot, going)

    def _drop(self, expert: int) -> None:
        rank = _first(-self._on_rank[:, expert], -self._on_node[self._nodes, expert], -self._loads)
        self._take(rank, self._slot_of(rank, expert))

    def _add(self, expert: int) -> None:
        full = (self._held != _FREE).all(axis=1)
        rank = _first(self._on_rank[:, expert], self._on_node[self._nodes, expert], full, self._loads)
        if full[rank]:
            # It holds more experts than a rank with a free slot does, so it can hand on one that the other lacks.
            other = _first(full, self._nodes != self._nodes[rank], self._loads)
            held = self._held[rank]
            slot = _first(self._on_rank[other, held], self._copies[held], self._weights[held])
            self._put(other, self._slot_of(other, _FREE), self._take(rank, slot))
        self._put(rank, self._slot_of(rank, _FREE), expert)

    def _slot_of(self, rank: int, expert: int) -> int:
        return int((self._held[rank] == expert).argmax())

    def _put(self, rank: int, slot: int, expert: int) -> None:
        self._held[rank, slot] = expert
        self._count(rank, expert, 1)

    def _take(self, rank: int, slot: int) -> int:
        expert = int(self._held[rank, slot])
        self._held[rank, slot] = _FREE
        self._count(rank, expert, -1)
        return expert

    def _count(self, rank: int, expert: int, change: int) -> None:
        self._on_rank[rank, expert] += change
        self._on_node[self._nodes[rank], expert] += change
        self._loads[rank] += change * self._weights[expert]


def _first(*keys: npt.NDArray[np.int64 | np.bool_]) -> int:
    """The index that is least by the first key, then by the next."""
    return int(np.lexsort(keys[::-1])[0])
