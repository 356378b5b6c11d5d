"""Prompt lookup: where the latest tokens have occurred before, what followed then is the draft.

Each token is indexed once, so a step costs the same in any context.
"""

from dataclasses import dataclass, field

from mirada.scheduler.drafting import MEMORY, Drafting
from mirada.scheduler.sequence import Sequence

LONGEST_MATCH = 16  # a longer one says no more about the next token


@dataclass(slots=True)
class _Index:
    after: dict[int, int] = field(default_factory=dict)
    """By the hash of a run of tokens, the place after its latest occurrence. A collision only costs a draft."""
    known: int = 0
    """How many tokens it has seen."""
    source: int = 0
    """The place whose token should come next, if any tokens before it have `matched`."""
    matched: int = 0


class PromptLookup(Drafting):
    def __init__(self, most: int, balance: float, shortest: int, longest: int) -> None:
        super().__init__(most, balance)
        self._sizes = sorted({longest, (shortest + longest) // 2, shortest}, reverse=True)
        self._indices: dict[int, _Index] = {}
        # That the next token is right, by the length of the match. Guesses count even when they are not drafted.
        self._rates = [length / (length + 3) for length in range(LONGEST_MATCH + 1)]

    def propose(self, sequence: Sequence, least_chance: float) -> list[int]:
        tokens, index = sequence.tokens, self._indices.setdefault(sequence.id, _Index())
        self._catch_up(tokens, index)
        if index.matched < self._sizes[0]:
            self._search(tokens, index)
        drafts: list[int] = []
        chance = 1.0
        while index.matched and len(drafts) < self.most:
            chance *= self._rates[min(index.matched + len(drafts), LONGEST_MATCH)]
            if chance < least_chance:
                break
            place = index.source + len(drafts)  # in a repeating text it runs into the draft itself
            drafts.append(tokens[place] if place < len(tokens) else drafts[place - len(tokens)])
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._indices.pop(sequence.id, None)

    def _catch_up(self, tokens: list[int], index: _Index) -> None:
        for place in range(index.known, len(tokens)):
            for size in self._sizes:
                if size <= place:
                    index.after[hash(tuple(tokens[place - size : place]))] = place
            if index.matched:
                right, length = tokens[index.source] == tokens[place], min(index.matched, LONGEST_MATCH)
                self._rates[length] += (right - self._rates[length]) / MEMORY
                index.source, index.matched = index.source + 1, right * (index.matched + 1)
        index.known = len(tokens)

    def _search(self, tokens: list[int], index: _Index) -> None:
        for size in self._sizes:
            if (source := index.after.get(hash(tuple(tokens[-size:])))) is not None:
                matched, most = 0, min(source, max(size, LONGEST_MATCH))
                while matched < most and tokens[source - 1 - matched] == tokens[-1 - matched]:
                    matched += 1
                if matched > index.matched:
                    index.source, index.matched = source, matched
                return
