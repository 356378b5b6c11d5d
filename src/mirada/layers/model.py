"""What the runner needs of a family's model."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence

from torch import Tensor

from mirada.core.cache import CacheKind
from mirada.core.media import Encoded, Unit
from mirada.layers.config import DecoderConfig
from mirada.layers.experts import RoutedExperts
from mirada.layers.tower import Tower
from mirada.ops.interface import Batch, Cache
from mirada.ops.place import PoolId

Encoding = Generator[None, None, Encoded]
"""Yields between layers, so that other requests get a turn and this one can be dropped."""


class AnyDecoder(ABC):
    """Nearly every family uses `Decoder`."""

    config: DecoderConfig
    cache_kinds: Sequence[CacheKind]
    """In the order of `caches`. A layer that reads another's keys and values has none."""
    recordable = True
    """Whether it computes with ops and views alone, as a CPU needs in order to replay it."""
    pools: Mapping[PoolId, RoutedExperts] = {}

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """[rows] -> [rows, width or more]. Media overwrites the first `width` columns of its rows."""

    @abstractmethod
    def __call__(self, x: Tensor, caches: Sequence[Cache], batch: Batch, additions: Sequence[Tensor] = ()) -> Tensor:
        """A row for each of x, which it may overwrite. `additions` are added after the first layers, one each."""

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor:
        """Some of those rows -> [rows, vocabulary]"""

    def store_context(self, encoded: Tensor, caches: Sequence[Cache], batch: Batch) -> None:
        """With a `CrossCache`: writes the keys and values of the encoder's output to the batch's slots."""
        raise NotImplementedError


class Model:
    """A family's subclass is made from a `Loader` and the config that its layout has read."""

    decoder: AnyDecoder
    """An embedding model has none."""

    def rows_of(self, unit: Unit) -> int:
        """In the output of `encode`."""
        return unit.tokens

    def encode(self, units: Sequence[Unit]) -> Encoding:
        """The units' tokens, in order. A unit's output must not depend on the units beside it."""
        raise NotImplementedError(f"{type(self).__name__} has no encoder")


def towers_of(model: Model) -> list[Tower]:
    """Those that it holds as attributes. Any other is neither captured nor compiled."""
    return [part for part in vars(model).values() if isinstance(part, Tower)]
