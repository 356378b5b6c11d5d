"""Holds one answer to a grammar, from the end of its thinking on."""

import copy
from typing import Literal, Self

import numpy as np

from mirada.core.step import Mask
from mirada.engine.grammar import Grammar, look_ahead

GAP_TOKENS = 2  # of whitespace, between a thought and the answer

Thinking = Literal["begun", "possible", "no"]


class Guide:
    """A `Constraint`. It looks one token ahead, so a dead end is known before a token is drawn for it."""

    pooled_from: int | None = None

    def __init__(self, grammar: Grammar, ends: frozenset[int], thinking: Thinking) -> None:
        """`ends` are the tokens that would end the answer."""
        self._grammar, self._vocabulary, self._matcher = grammar, grammar.vocabulary, grammar.matcher.deep_copy()
        self._ends, self._end_mask = ends, grammar.vocabulary.mask(ends)
        self._next, self._may_end = grammar.first, grammar.may_be_empty
        self._matched: list[int] | None = [] if grammar.quick else None
        """The tokens so far, while it may still start over with a lexer of its own."""
        self._drafted = False
        self._opening = self._vocabulary.opening if thinking == "possible" else []
        self._opened = False
        self._closing: bytes | None = b"" if thinking == "begun" else None  # in a thought, the marker so far
        self._gap = 0
        self.complete = False
        self.failure: str | None = None

    def mask(self) -> Mask:
        vocabulary = self._vocabulary
        if self._closing is not None:
            return vocabulary.thought[self._closing] & ~self._end_mask
        if self._opened:
            return vocabulary.mask(self._opening[:1])
        allowed = self._next | self._end_mask if self._may_end else self._next & ~self._end_mask
        if not allowed.any():  # the grammar needs a stop token, or allows only the empty text
            allowed = self._next if self._next.any() else vocabulary.ends
        if self._opening:
            return allowed | vocabulary.mask(self._opening[:1])
        return allowed | (vocabulary.gap & ~self._end_mask) if self._gap else allowed

    def advance(self, token: int) -> None:
        if self._closing is not None:
            self._think(self._closing + self._vocabulary.spellings[token])
        elif self._opens(token):
            self._opening = self._opening[1:]
            self._opened, self._closing = (True, None) if self._opening else (False, b"")
        elif self._gap and _has(self._vocabulary.gap, token) and token not in self._ends:
            self._gap -= 1
        elif token not in self._ends:
            self._opening, self._gap = [], 0
            self._match(token)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher, other._matched, other._drafted = self._matcher.deep_copy(), None, True
        return other

    def _opens(self, token: int) -> bool:
        """A piece of the marker that could also begin the answer is taken as the answer."""
        if self._opening[:1] != [token]:
            return False
        return self._opened or len(self._opening) == 1 or not _has(self._next, token)

    def _think(self, tail: bytes) -> None:
        if tail.endswith(self._vocabulary.closing):
            self._closing, self._gap = None, GAP_TOKENS
        else:
            self._closing = max((begun for begun in self._vocabulary.thought if tail.endswith(begun)), key=len)

    def _match(self, token: int) -> None:
        if self._drafted and (self._grammar.spoiled or not self._grammar.quick):
            self.failure = "a draft could spoil a lexer that cannot be replaced"
        elif self._next.any():
            self._look_ahead(token)
        self.complete = self._may_end and not self._next.any()

    def _look_ahead(self, token: int) -> None:
        if self._matched is not None:
            self._matched.append(token)
        self._next, self._may_end, self.failure = look_ahead(self._matcher, self._vocabulary, token)
        if self.failure:
            self._grammar.spoiled = True
        if self._matcher.is_error() and self._matched is not None:  # a draft, or another answer, may be the cause
            self._matcher, matched, self._matched = self._grammar.unshared(), self._matched, None
            self._next, self._may_end, self.failure = look_ahead(self._matcher, self._vocabulary, *matched)


def _has(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 3] >> np.uint8(token & 7) & 1)
