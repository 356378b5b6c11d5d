"""Attention to the encoder's output, whose keys and values are stored once, before a sequence's first token."""

from torch import Tensor

from mirada.layers.basic import Linear
from mirada.layers.config import CrossAttentionConfig
from mirada.layers.loader import Loader
from mirada.layers.mixers.base import Mixer, MixerInputs
from mirada.layers.mixers.heads import HeadShare
from mirada.ops.interface import Batch, Cache
from mirada.scheduler.caches.cross import CrossCache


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

    def store_context(self, encoded: Tensor, cache: Cache, batch: Batch) -> None:
        keys, values = self._by_head(self._keys_and_values(encoded)).chunk(2, dim=1)
        self._ops.store_kv(keys, values, cache, batch)

    def __call__(self, x: Tensor, inputs: MixerInputs) -> Tensor:
        queries = self._by_head(self._queries(x))
        return self._ops.paged_attention(queries, inputs.cache, inputs.batch, self._scale).flatten(1)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(x.shape[0], -1, self.config.head_dim)
