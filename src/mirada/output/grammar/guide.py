"""Holds one answer to a grammar, from the end of its thinking on."""

import copy
from typing import Literal, Self

from mirada.core.step import Mask
from mirada.output.grammar.compiler import Grammar, look_ahead

GAP_TOKENS = 2
"""So many tokens of whitespace may stand between a thought and the answer."""

ThinkingState = Literal["begun", "possible", "no"]
"""Whether the prompt ends inside a thought, lets the answer open one, or does neither."""


class Guide:
    """A `Constraint`. It looks one token ahead, so a dead end is known before a token is sampled for it.

    An answer goes through up to four phases: a thought's opening marker, the thought, a gap, and the grammar's text.
    """

    pooled_from: int | None = None

    def __init__(self, grammar: Grammar, end_tokens: frozenset[int], thinking: ThinkingState) -> None:
        self.complete = False
        self.failure: str | None = None
        self._grammar = grammar
        self._vocabulary = grammar.vocabulary
        self._end_tokens = end_tokens
        self._end_mask = grammar.vocabulary.mask(end_tokens)

        self._opening_left = self._vocabulary.opening if thinking == "possible" else []
        """The tokens of the opening marker that may still come."""
        self._inside_opening = False
        self._closing_so_far: bytes | None = b"" if thinking == "begun" else None
        """Inside a thought, the part of the closing marker that has been written. Outside, it is None."""
        self._gap_left = 0

        self._matcher = grammar.matcher.deep_copy()
        self._next_tokens = grammar.first_tokens
        self._may_end = grammar.may_be_empty
        self._matched: list[int] | None = [] if grammar.quick else None
        """The tokens that the matcher has taken, for as long as it may start over with a lexer of its own."""
        self._is_fork = False

    def mask(self) -> Mask:
        vocabulary = self._vocabulary
        if self._closing_so_far is not None:
            return vocabulary.thought[self._closing_so_far] & ~self._end_mask
        if self._inside_opening:
            return vocabulary.mask(self._opening_left[:1])
        allowed = self._text_mask()
        if self._opening_left:
            return allowed | vocabulary.mask(self._opening_left[:1])
        if self._gap_left:
            return allowed | (vocabulary.gap & ~self._end_mask)
        return allowed

    def advance(self, token: int) -> None:
        if self._closing_so_far is not None:
            self._advance_thought(self._closing_so_far + self._vocabulary.spellings[token])
        elif self._continues_opening(token):
            self._opening_left = self._opening_left[1:]
            self._inside_opening = bool(self._opening_left)
            if not self._opening_left:
                self._closing_so_far = b""
        elif token in self._end_tokens:
            return
        elif self._gap_left and _allows(self._vocabulary.gap, token):
            self._gap_left -= 1
        else:
            self._opening_left = []
            self._gap_left = 0
            self._advance_text(token)

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        fork._matched = None
        fork._is_fork = True
        return fork

    def _text_mask(self) -> Mask:
        allowed = self._next_tokens | self._end_mask if self._may_end else self._next_tokens & ~self._end_mask
        if allowed.any():
            return allowed
        # Either the grammar needs one of the request's stop tokens, or it allows only the empty text.
        return self._next_tokens if self._next_tokens.any() else self._vocabulary.ends

    def _continues_opening(self, token: int) -> bool:
        """A piece of the marker that could also begin the answer is taken as the answer."""
        if self._opening_left[:1] != [token]:
            return False
        is_whole_tag = len(self._opening_left) == 1 or self._vocabulary.spellings[token].endswith(b">")
        return self._inside_opening or is_whole_tag or not _allows(self._next_tokens, token)

    def _advance_thought(self, tail: bytes) -> None:
        if tail.endswith(self._vocabulary.closing):
            self._closing_so_far = None
            self._gap_left = GAP_TOKENS
        else:
            self._closing_so_far = max((start for start in self._vocabulary.thought if tail.endswith(start)), key=len)

    def _advance_text(self, token: int) -> None:
        if self._is_fork and (self._grammar.spoiled or not self._grammar.quick):
            self.failure = "a draft could spoil a lexer that cannot be replaced"
        elif self._next_tokens.any():
            self._look_ahead(token)
        self.complete = self._may_end and not self._next_tokens.any()

    def _look_ahead(self, token: int) -> None:
        if self._matched is not None:
            self._matched.append(token)
        self._next_tokens, self._may_end, self.failure = look_ahead(self._matcher, self._vocabulary, token)
        if self.failure:
            self._grammar.spoiled = True
        # A draft, or another answer, may have spoilt the shared lexer. This answer gets one try with its own.
        if self._matcher.is_error() and self._matched is not None:
            matched = self._matched
            self._matched = None
            self._matcher = self._grammar.unshared_matcher()
            self._next_tokens, self._may_end, self.failure = look_ahead(self._matcher, self._vocabulary, *matched)


def _allows(mask: Mask, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return bool(int(mask[byte]) >> bit & 1)
