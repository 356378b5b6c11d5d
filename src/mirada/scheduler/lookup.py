"""Prompt lookup: where the latest tokens have occurred before, what followed then is the draft.

Each token is indexed once, so a step costs the same however long the sequence is.
"""

from dataclasses import dataclass, field

from mirada.scheduler.drafting import Drafting, updated_rate
from mirada.scheduler.sequence import Sequence

LONGEST_MATCH = 16  # A longer one says no more about the next token.


@dataclass(slots=True)
class _NgramIndex:
    """The n-grams of one sequence, and the earlier passage that it is repeating."""

    after: dict[int, int] = field(default_factory=dict)
    """By the hash of an n-gram, the place after its latest occurrence. A collision only costs a draft."""
    indexed: int = 0
    """How many of the sequence's tokens it has seen."""
    source: int = 0
    """The place whose token should come next."""
    matched: int = 0
    """So many tokens before `source` equal the latest ones. With none, there is no source."""


class PromptLookup(Drafting):
    def __init__(self, most: int, balance: float, shortest: int, longest: int) -> None:
        """`shortest` and `longest` are the sizes of n-grams to look for."""
        super().__init__(most, balance)
        self._sizes = sorted({longest, (shortest + longest) // 2, shortest}, reverse=True)
        self._indices: dict[int, _NgramIndex] = {}
        self._rates = [length / (length + 3) for length in range(LONGEST_MATCH + 1)]
        """By the length of a match, the chance that its next token is right. Guesses count even if not drafted."""

    def propose(self, sequence: Sequence, least_chance: float) -> list[int]:
        tokens = sequence.tokens
        index = self._indices.setdefault(sequence.id, _NgramIndex())
        self._catch_up(tokens, index)
        if index.matched < self._sizes[0]:
            self._search(tokens, index)
        drafts: list[int] = []
        chance = 1.0
        while index.matched and len(drafts) < self.most:
            chance *= self._rates[min(index.matched + len(drafts), LONGEST_MATCH)]
            if chance < least_chance:
                break
            # In a repeating text, the source runs on into the drafts themselves.
            place = index.source + len(drafts)
            drafts.append(tokens[place] if place < len(tokens) else drafts[place - len(tokens)])
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._indices.pop(sequence.id, None)

    def _catch_up(self, tokens: list[int], index: _NgramIndex) -> None:
        """Indexes the new tokens, and follows the match for as long as they continue it."""
        for place in range(index.indexed, len(tokens)):
            for size in self._sizes:
                if size <= place:
                    index.after[hash(tuple(tokens[place - size : place]))] = place
            if index.matched:
                was_right = tokens[index.source] == tokens[place]
                length = min(index.matched, LONGEST_MATCH)
                self._rates[length] = updated_rate(self._rates[length], was_right)
                index.source += 1
                index.matched = index.matched + 1 if was_right else 0
        index.indexed = len(tokens)

    def _search(self, tokens: list[int], index: _NgramIndex) -> None:
        """Looks up the largest n-gram at the end that has occurred before, and takes it if its match is longer."""
        for size in self._sizes:
            source = index.after.get(hash(tuple(tokens[-size:])))
            if source is None:
                continue
            most = min(source, max(size, LONGEST_MATCH))
            matched = 0
            while matched < most and tokens[source - 1 - matched] == tokens[-1 - matched]:
                matched += 1
            if matched > index.matched:
                index.source = source
                index.matched = matched
            return
