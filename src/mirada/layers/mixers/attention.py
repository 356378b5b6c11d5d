"""Causal self-attention, over all earlier tokens or over a sliding window."""

import torch
from torch import Tensor

from mirada.layers.basic import Linear, Norm
from mirada.layers.config import AttentionConfig, RotaryConfig
from mirada.layers.loader import Loader
from mirada.layers.mixers.base import Mixer, MixerInputs
from mirada.layers.mixers.heads import HeadShare
from mirada.ops.interface import NormWeights, Projection
from mirada.scheduler.caches.full import FullCache
from mirada.scheduler.caches.sliding import SlidingCache


class SelfAttention(Mixer):
    config: AttentionConfig

    def __init__(
        self, loader: Loader, config: AttentionConfig, width: int, eps: float, input_width: int | None = None
    ) -> None:
        self.config = config
        self._ops = loader.ops
        share = HeadShare(loader, config)
        inputs = input_width or width
        self._scale = share.scale
        if config.window:
            self.cache_kind = SlidingCache(share.kv_heads, config.head_dim, config.window)
        else:
            self.cache_kind = FullCache(share.kv_heads, config.head_dim)

        projections = [_in_halves(share.queries(inputs), share.heads, config)]
        self._heads = [share.heads]
        norm_names = ["q_norm"]
        if config.shares_cache_of is None:
            projections.append(_in_halves(share.keys(inputs), share.kv_heads, config))
            if not config.values_from_keys:
                projections.append(share.values(inputs))
            self._heads += [share.kv_heads] * (len(projections) - 1)
            norm_names += ["k_norm"]
        else:
            loader.skip("k_proj", "v_proj", "k_norm")  # Published files have these, though nothing reads them.
        self._project = Linear(loader.ops, projections)
        self._gate = Linear(loader.ops, [share.gates(inputs)]) if config.output_gate else None
        self.output = share.output(width)

        self._norms: list[NormWeights] = []
        if config.qk_norm:
            self._norms = [Norm(loader.at(name), config.head_dim, eps).weights for name in norm_names]
        if config.rotary and config.rotary.gain != 1:
            self._apply_gain(config.rotary)
        self._value_norm = None
        if config.value_norm:
            self._value_norm = NormWeights(loader.ops.constant(torch.ones(config.head_dim)), None, eps)

    def _apply_gain(self, rotary: RotaryConfig) -> None:
        """It is on the channels that turn. If those are only a part of each head, the norms' weights carry it."""
        turned = 2 * len(rotary.frequencies)
        if turned == self.config.head_dim:
            self._scale *= rotary.gain**2
            return
        assert self._norms
        gains = torch.where(torch.arange(self.config.head_dim) < turned, rotary.gain, 1.0)
        self._norms = [norm._replace(weight=norm.weight * self._ops.constant(gains)) for norm in self._norms]

    def __call__(self, x: Tensor, inputs: MixerInputs) -> Tensor:
        queries = self.prepare(x, inputs)
        config = self.config
        ahead = inputs.batch.ahead if config.bidirectional_images else None
        attended = self._ops.paged_attention(queries, inputs.cache, inputs.batch, self._scale, config.window, ahead)
        if self._gate:
            return self._ops.multiply_activated(attended.flatten(1), self._gate(x), "sigmoid")
        return attended.flatten(1)

    def prepare(self, x: Tensor, inputs: MixerInputs) -> Tensor:
        """[rows, inputs] -> the queries, [rows, heads, dim]. Keys and values go to the cache, if it is its own."""
        ops = self._ops
        cache, batch, table = inputs
        projected = self._project(x).view(x.shape[0], -1, self.config.head_dim)
        if self.config.shares_cache_of is not None:
            queries = ops.norm(projected, *self._norms[0]) if self._norms else projected
            if table is not None:
                ops.rotate(queries, table)
            return queries
        parts = projected.split(self._heads, dim=1)
        queries, keys = parts[:2]
        values = keys if self.config.values_from_keys else parts[2]
        if self._value_norm:
            values = ops.norm(values, *self._value_norm)
        if table is not None:
            return ops.prepare_attention((queries, keys, values), self._norms, table, cache, batch)
        if self._norms:
            queries = ops.norm(queries, *self._norms[0])
            keys = ops.norm(keys, *self._norms[1])
        ops.store_kv(keys, values, cache, batch)
        return queries


def _in_halves(projection: Projection, heads: int, config: AttentionConfig) -> Projection:
    """`Ops.rotate` pairs each channel with one in the other half. For a model that pairs neighbours, this reorders
    each head's channels to suit it. Queries and keys are reordered alike, so no score changes."""
    if not (config.adjacent_pairs and config.rotary):
        return projection
    assert not config.qk_norm, "their weights would need reordering too"
    channels = torch.arange(config.head_dim)
    turned = 2 * len(config.rotary.frequencies)
    order = torch.cat([channels[:turned:2], channels[1:turned:2], channels[turned:]])
    return projection.rows((torch.arange(heads)[:, None] * config.head_dim + order).flatten())
