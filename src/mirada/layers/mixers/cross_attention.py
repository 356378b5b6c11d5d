"""Attention to the encoder's output, whose keys and values are stored once, before a sequence's first token."""

from typing import NamedTuple

from torch import Tensor

from mirada.layers.basic import Linear
from mirada.layers.config import CrossAttentionConfig
from mirada.layers.loader import Loader
from mirada.layers.mixers.base import Mixer, MixerInputs
from mirada.layers.mixers.heads import HeadShare
from mirada.ops.interface import Batch, Cache
from mirada.scheduler.caches.cross import CrossCache


class HeadTap(NamedTuple):
    """Where a run of this device's heads leaves its queries in every pass, and its keys when a context is stored."""

    heads: slice
    queries: Tensor
    """[most rows, heads, dim]"""
    keys: Tensor
    """[context rows, heads, dim]"""


class CrossAttention(Mixer):
    config: CrossAttentionConfig

    def __init__(self, loader: Loader, config: CrossAttentionConfig, width: int, eps: float) -> None:
        self.config = config
        self._ops = loader.ops
        share = HeadShare(loader, config)
        self._scale = share.scale
        self.cache_kind = CrossCache(share.kv_heads, config.head_dim, config.context_rows)
        self._queries = Linear(loader.ops, [share.queries(width)])
        self._keys_and_values = Linear(loader.ops, [share.keys(width), share.values(width)])
        self.output = share.output(width)
        self.heads = loader.place.shards.share(config.heads)
        """Those on this device."""
        self.taps: list[HeadTap] = []

    def store_context(self, encoded: Tensor, cache: Cache, batch: Batch) -> None:
        keys, values = self._by_head(self._keys_and_values(encoded)).chunk(2, dim=1)
        self._ops.store_kv(keys, values, cache, batch)
        for tap in self.taps:
            self._ops.copy(keys[:, tap.heads].flatten(1), to=tap.keys.flatten(1))

    def __call__(self, x: Tensor, inputs: MixerInputs) -> Tensor:
        queries = self._by_head(self._queries(x))
        for tap in self.taps:
            self._ops.copy(queries[:, tap.heads].flatten(1), to=tap.queries[: len(x)].flatten(1))
        return self._ops.paged_attention(queries, inputs.cache, inputs.batch, self._scale).flatten(1)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(x.shape[0], -1, self.config.head_dim)
