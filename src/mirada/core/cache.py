"""What a layer keeps between steps."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class FullCache:
    """Keys and values for every token of a sequence."""

    heads: int
    head_dim: int


@dataclass(frozen=True)
class SlidingCache:
    """Only for the latest tokens. Such layers have blocks of their own, which are freed as the window moves on."""

    heads: int
    head_dim: int
    window: int


@dataclass(frozen=True)
class CrossCache:
    """For every token, and in further blocks for the sequence's context: the encoder's output, which all tokens see."""

    heads: int
    head_dim: int
    context: int
    """Its rows."""


CacheKind = FullCache | SlidingCache | CrossCache


def context_rows(kinds: Iterable[CacheKind]) -> int:
    return max((kind.context for kind in kinds if isinstance(kind, CrossCache)), default=0)
