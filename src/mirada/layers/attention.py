"""A decoder's attention. Under tensor parallelism it has some of the heads, and `out` gives their part of a sum."""

import torch
from torch import Tensor

from mirada.checkpoint.codes import groups_of
from mirada.core.cache import FullCache, SlidingCache
from mirada.layers.basic import Linear, Norm
from mirada.layers.config import DecoderConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Batch, Cache, Projection


class Attention:
    def __init__(self, loader: Loader, config: DecoderConfig, window: int, inputs: int | None = None) -> None:
        self._ops, self._window = loader.ops, window
        own, dim, group = loader.place.shards.share(config.heads), config.head_dim, config.heads // config.kv_heads
        queries = slice(own.start * dim, own.stop * dim)
        shared = groups_of(own, group)  # with fewer of these heads than devices, several hold each
        keys = slice(shared.start * dim, shared.stop * dim)
        self._heads = own.stop - own.start, shared.stop - shared.start, shared.stop - shared.start
        self._scale = config.head_dim**-0.5 * config.rotary.gain**2
        shape = self._heads[1], dim
        self.cache_kind = SlidingCache(*shape, window) if window else FullCache(*shape)
        stored = ("q_proj", config.heads, queries), ("k_proj", config.kv_heads, keys), ("v_proj", config.kv_heads, keys)
        projections = [
            loader.projection(name, heads * dim, inputs or config.width, bias=config.qkv_bias, rows=rows)
            for name, heads, rows in stored
        ]
        if config.adjacent_pairs:
            projections[:2] = [_in_halves(projections[n], self._heads[n], config) for n in (0, 1)]
        self._qkv = Linear(loader.ops, projections)
        out = loader.projection("o_proj", config.width, config.heads * dim, bias=config.output_bias, columns=queries)
        self.out = Linear(loader.ops, [out])
        names = ("q_norm", "k_norm") if config.qk_norm else ()
        self._norms = [Norm(loader.at(name), config.head_dim, config.eps).weights for name in names]

    def __call__(self, x: Tensor, rotary: Tensor, cache: Cache, batch: Batch) -> Tensor:
        """What `out` takes."""
        queries, batch = self.store(x, rotary, cache, batch), batch.of(self.cache_kind)
        return self._ops.paged_attention(queries, cache, batch, self._scale, self._window).flatten(1)

    def store(self, x: Tensor, rotary: Tensor, cache: Cache, batch: Batch) -> Tensor:
        """Stores the keys and values, and gives the queries."""
        qkv = self._qkv(x).view(x.shape[0], sum(self._heads), -1).split(self._heads, dim=1)
        return self._ops.prepare_attention(qkv, self._norms, rotary, cache, batch.of(self.cache_kind))


def _in_halves(projection: Projection, heads: int, config: DecoderConfig) -> Projection:
    """Reorders each head's channels so that neighbours stand half the turned width apart. Queries and keys are
    reordered alike, so no score changes."""
    assert not config.qk_norm, "their weights would need reordering too"
    channels, turned = torch.arange(config.head_dim), 2 * len(config.rotary.frequencies)
    order = torch.cat([channels[:turned:2], channels[1:turned:2], channels[turned:]])
    return projection.rows((torch.arange(heads)[:, None] * config.head_dim + order).flatten())
