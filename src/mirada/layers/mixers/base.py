"""A mixer is the part of a decoder layer in which a token learns of other tokens."""

import pkgutil
from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from mirada.layers.basic import Linear
from mirada.layers.config import MixerConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Batch, Cache
from mirada.scheduler.caches.base import CacheKind


class MixerInputs(NamedTuple):
    """What the decoder gives a mixer for one pass, as the mixer has declared it."""

    cache: Cache
    batch: Batch
    """Where the rows belong in that cache."""
    rotary_table: Tensor | None


class Mixer(ABC):
    """A subclass is made from a `Loader`, its own `MixerConfig`, and the decoder's `width` and `eps`.

    It computes with `Ops` and views alone, so that it can be replayed. Under tensor parallelism it loads this
    device's share of its heads, and the layer adds up what the devices give.
    """

    config: MixerConfig
    cache_kind: CacheKind
    """What it keeps between steps, on this device."""
    output: Linear
    """The layer applies this last projection itself, since it can fuse it with the norm that follows."""

    @abstractmethod
    def __call__(self, x: Tensor, inputs: MixerInputs) -> Tensor:
        """[rows, width] -> the input of `output`. It brings the cache up to date."""

    def store_context(self, encoded: Tensor, cache: Cache, batch: Batch) -> None:  # noqa: B027
        """A mixer that reads the encoder's output, [context rows, width], writes it to the batch's slots here."""


def load_mixer(layer: Loader, config: MixerConfig, width: int, eps: float) -> Mixer:
    mixer: Mixer = pkgutil.resolve_name(config.mixer)(layer.within(config.names.module), config, width, eps)
    return mixer
