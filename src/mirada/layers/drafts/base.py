"""A draft head guesses the token after next, from the decoder's state at one token and the embedding of the next."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from mirada.layers.basic import Rotary
from mirada.layers.config import DecoderConfig
from mirada.layers.decoder import Decoder
from mirada.layers.mixers.base import MixerInputs
from mirada.ops.interface import Batch, Cache, Ops
from mirada.scheduler.caches.base import CacheKind


class DraftHead(ABC):
    """It has one layer of full attention. Every device of the last stage holds all of it."""

    cache_kind: CacheKind
    token_ids: Sequence[int]
    """The decoder's id for each of its outputs."""
    shares_embedding = True

    def __init__(self, ops: Ops, layer: DecoderConfig, target: Decoder, taps: Sequence[int]) -> None:
        """`taps` are the layers of `target` whose inputs it reads. One past the last stands for that one's output."""
        self.target = target
        self.taps = taps
        self.width = layer.width
        self._ops = ops
        self._rotary = Rotary(ops, layer.rotary)

    def embed(self, token_ids: Tensor) -> Tensor:
        """[rows] -> [rows, width]"""
        return self.target.embed(token_ids)

    @abstractmethod
    def state_of(self, tapped: Tensor) -> Tensor:
        """[rows, taps * the decoder's width] -> [rows, width]"""

    @abstractmethod
    def store(self, embedded: Tensor, state: Tensor, cache: Cache, batch: Batch) -> None:
        """[rows, width] each. Stores their keys and values, which is all that later rows need of them."""

    @abstractmethod
    def __call__(self, embedded: Tensor, state: Tensor, cache: Cache, batch: Batch) -> Tensor:
        """[rows, width] each -> logits, [rows, its vocabulary]. `state` becomes the one for the next draft."""

    def _attention_inputs(self, cache: Cache, batch: Batch) -> MixerInputs:
        return MixerInputs(cache, batch.of(self.cache_kind), self._rotary.table(batch.positions))
