"""How many tokens to draft: only those whose chance of being accepted is worth their row in the step."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from mirada.scheduler.budgets import Budgets
from mirada.scheduler.prediction import Draft
from mirada.scheduler.sequence import Sequence

RATE_MEMORY = 32  # About so many of the latest outcomes make up a measured rate.
HIGHEST_BAR = 0.8  # A draft that has to be surer than this saves too little.
PROBE_EVERY = 32
# A step with drafts has no more rows, since each takes a row of logits and a GPU replays no larger step.
MOST_ROWS = 512
MOST_PREDICTED = 32  # A chunk gets no more drafts from its request's prediction.
SURER_THAN_DRAFTING = 0.7  # A prediction that is less sure of the next token gives way to `speculative_config`.
PREDICTED_ROWS = 256  # A GPU has so many sequences by default, so predictions take no memory from its KV cache.


def most_samples(budgets: Budgets) -> int:
    """The most tokens that one step samples. Any request may bring a prediction."""
    return max(configured_samples(budgets), min(budgets.sequences * (1 + MOST_PREDICTED), PREDICTED_ROWS))


def configured_samples(budgets: Budgets) -> int:
    """The most tokens that one step samples without predictions."""
    return min(budgets.sequences * (1 + budgets.drafts), max(budgets.sequences, MOST_ROWS))


def predicted_drafts(
    sequences: Iterable[Sequence], rows: int, balance: float, most: int, least_first: float
) -> dict[Sequence, list[int]]:
    """The drafts that make a step give the most tokens for its time, likeliest first and at `most` so many.

    The step has `rows` already. A sequence gets none unless its first has a chance of `least_first`.
    """
    offers = [_offers(sequence, least_first) for sequence in sequences]
    merged = heapq.merge(*offers, key=lambda offer: -offer[1].chance)
    expected_tokens: float = rows
    cost = rows + balance
    chosen: dict[Sequence, list[int]] = {}
    for sequence, draft in itertools.islice(merged, max(most, 0)):
        if draft.chance < expected_tokens / cost:
            break
        chosen.setdefault(sequence, []).append(draft.token)
        expected_tokens += draft.chance
        cost += 1
    return chosen


def _offers(sequence: Sequence, least_first: float) -> Iterator[tuple[Sequence, Draft]]:
    if not sequence.prediction:
        return
    room = min(MOST_PREDICTED, sequence.max_length - sequence.length)
    for place, draft in enumerate(itertools.islice(sequence.prediction.drafts(), room)):
        if place == 0 and draft.chance < least_first:
            return
        yield sequence, draft


def updated_rate(rate: float, succeeded: bool) -> float:
    """A moving average of successes, after one more outcome."""
    outcome = 1.0 if succeeded else 0.0
    return rate + (outcome - rate) / RATE_MEMORY


class Drafting(ABC):
    """A source of speculative tokens, with the counts that the metrics report."""

    needs_every_token = False
    """Whether the runner must see each token with the one after it, even while nothing is drafted."""

    def __init__(self, most: int, balance: float) -> None:
        """A chunk gets at `most` so many drafts. Computing `balance` rows takes as long as reading the weights."""
        self.most = most
        self._balance = balance
        self.rounds = 0
        """The chunks that had drafts."""
        self.drafted = [0] * most
        self.accepted = [0] * most
        """Both are by the place of a draft in its chunk."""

    def least_chance(self, streams: int) -> float | None:
        """A further row's cost, as a share of what a token costs now, or None if no draft is worth it."""
        share = streams / (streams + self._balance)
        return share if share <= HIGHEST_BAR else None

    @abstractmethod
    def propose(self, sequence: Sequence, least_chance: float) -> list[int]:
        """At most `most` tokens that may follow."""

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """It is called after each of the sequence's steps."""
        if drafted:
            self.rounds += 1
        for place in range(drafted):
            self.drafted[place] += 1
        for place in range(min(accepted, drafted)):
            self.accepted[place] += 1

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...


class HeadSlots(Drafting):
    """Leaves places for a draft head on the device to fill. It may fill fewer, by its own confidence."""

    needs_every_token = True

    def __init__(self, most: int, balance: float) -> None:
        super().__init__(most, balance)
        self._rates = [0.6] * most
        """For each place, the chance that it ends up accepted if all before it were."""
        self._offered: dict[int, int] = {}
        self._proposals = 0

    def propose(self, sequence: Sequence, least_chance: float) -> list[int]:
        count = 0
        chance = 1.0
        for rate in self._rates:
            chance *= rate
            # The bar is halved, because a place whose token the head doubts costs only the head's own pass.
            if chance < least_chance / 2:
                break
            count += 1
        self._proposals += 1
        # Now and then one more is tried, or a rate that has fallen could never rise again.
        if self._proposals % PROBE_EVERY == 0:
            count = min(count + 1, self.most)
        self._offered[sequence.id] = count
        return [0] * count

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        super().observe(sequence, drafted, accepted)
        offered = self._offered.pop(sequence.id, 0)
        for place in range(min(offered, accepted + 1)):
            self._rates[place] = updated_rate(self._rates[place], place < accepted)

    def forget(self, sequence: Sequence) -> None:
        self._offered.pop(sequence.id, None)
