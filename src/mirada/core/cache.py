"""What a layer keeps between steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FullCache:
    """Keys and values for every token of a sequence."""

    heads: int
    head_dim: int


CacheKind = FullCache
