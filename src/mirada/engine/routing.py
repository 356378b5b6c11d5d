"""Which replica a request goes to. Costs are counted in open sequences."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

PREFILL_TOKENS = 256  # computing so many again is as bad as one more sequence
ENCODING = 32  # and encoding a request's media again, as so many
CONTEXT_TOKENS = 4096  # a prompt of this length weighs as one more sequence while it is open


class Needs(NamedTuple):
    """What a request would like to find."""

    tokens: int
    """Those that could come from the prefix cache."""
    blocks: Sequence[bytes]
    """The keys of their first blocks. Whoever holds all of these is taken to hold the rest."""
    block_size: int
    units: Sequence[bytes]
    """The keys of the units to encode, or a sample of them."""


class Offer(NamedTuple):
    """A replica, as it will be once its open requests have run."""

    load: float
    full: bool
    """Whether a further sequence would have to wait."""
    holds: Callable[[bytes], bool]


def weight(sequences: int, prompt_tokens: int) -> float:
    return sequences + prompt_tokens / CONTEXT_TOKENS


def choose(needs: Needs, offers: Sequence[Offer]) -> int:
    """The index of the best offer; of equal ones, the first."""
    costs = [(offer.full, offer.load + _work(needs, offer.holds)) for offer in offers]
    return costs.index(min(costs))


def _work(needs: Needs, holds: Callable[[bytes], bool]) -> float:
    # A prefix is evicted from its end, so what is held of it can be found by halving.
    held = bisect.bisect_left(needs.blocks, True, key=lambda key: not holds(key))
    tokens = 0 if held == len(needs.blocks) else needs.tokens - held * needs.block_size
    missing = sum(not holds(key) for key in needs.units)
    return tokens / PREFILL_TOKENS + (ENCODING * missing / len(needs.units) if missing else 0)
