"""How many tokens to draft: only those whose chance of being accepted is worth their row in the step."""

from abc import ABC, abstractmethod

from mirada.scheduler.budgets import Budgets
from mirada.scheduler.sequence import Sequence

MEMORY = 32  # about so many of the latest outcomes make up a measured rate
BUSY = 0.8  # a draft that must be surer than this saves too little
PROBE_EVERY = 32
MOST_ROWS = 512  # in a step with drafts: each takes a row of logits, and a GPU replays no larger step


def most_draws(budgets: Budgets) -> int:
    """In one step."""
    return min(budgets.sequences * (1 + budgets.drafts), max(budgets.sequences, MOST_ROWS))


class Drafting(ABC):
    needs_every_token = False
    """Whether the runner must see each token with the one after it, even while nothing is drafted."""

    def __init__(self, most: int, balance: float) -> None:
        """The arithmetic of `balance` rows takes as long as reading the weights does."""
        self.most, self._balance = most, balance
        self.rounds, self.drafted, self.accepted = 0, [0] * most, [0] * most

    def least_chance(self, streams: int) -> float | None:
        """A further row's cost, as a share of what a token costs now; None if no draft is worth it."""
        share = streams / (streams + self._balance)
        return share if share <= BUSY else None

    @abstractmethod
    def propose(self, sequence: Sequence, least_chance: float) -> list[int]:
        """At most `most` tokens that may follow."""

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """After each of its steps."""
        self.rounds += drafted > 0
        for position in range(drafted):
            self.drafted[position] += 1
            self.accepted[position] += position < accepted

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...


class HeadSlots(Drafting):
    """Leaves places for a head on the device to fill. It may fill fewer, by its own confidence."""

    needs_every_token = True

    def __init__(self, most: int, balance: float) -> None:
        super().__init__(most, balance)
        self._rates = [0.6] * most  # that a place ends up accepted, if all before it were
        self._offered: dict[int, int] = {}
        self._proposals = 0

    def propose(self, sequence: Sequence, least_chance: float) -> list[int]:
        count, chance = 0, 1.0
        # Half, because a place whose token the head doubts costs only the head's own pass.
        while count < self.most and (chance := chance * self._rates[count]) >= least_chance / 2:
            count += 1
        self._proposals += 1
        if self._proposals % PROBE_EVERY == 0:  # or a rate that has fallen could never rise again
            count = min(count + 1, self.most)
        self._offered[sequence.id] = count
        return [0] * count

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        super().observe(sequence, drafted, accepted)
        for position in range(min(self._offered.pop(sequence.id, 0), accepted + 1)):
            self._rates[position] += ((position < accepted) - self._rates[position]) / MEMORY

    def forget(self, sequence: Sequence) -> None:
        self._offered.pop(sequence.id, None)
