"""Keeps the model to the names of languages while it says what it hears."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np

from mirada.core.step import Mask

Tokens = tuple[int, ...]


def shortest_starts(spellings: Mapping[str, Sequence[int]]) -> dict[Tokens, str]:
    """The keys, by as many of their first tokens as tell them apart. No spelling may begin with another."""
    starts = {}
    for key, tokens in spellings.items():
        others = [other for name, other in spellings.items() if name != key]
        length = 1
        while length < len(tokens) and any(other[:length] == tokens[:length] for other in others):
            length += 1
        starts[tuple(tokens[:length])] = key
    return starts


class OneOfAnswers:
    """A `Constraint`."""

    def __init__(self, answers: Collection[Tokens], vocabulary: int) -> None:
        self._rests = list(answers)
        """What is left of each answer that is still possible."""
        self._vocabulary = vocabulary
        self.pooled_from: int | None = None
        self.complete = False
        self.failure: str | None = None

    def mask(self) -> Mask:
        allowed = np.zeros(self._vocabulary, bool)
        allowed[[rest[0] for rest in self._rests if rest]] = True
        return np.packbits(allowed, bitorder="little")

    def advance(self, token: int) -> None:
        self._rests = [rest[1:] for rest in self._rests if rest[:1] == (token,)]
        self.complete = () in self._rests

    def fork(self) -> Self:
        return copy.copy(self)
