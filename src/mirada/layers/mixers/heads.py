"""Reads the projections of attention, or under tensor parallelism those of this device's heads."""

import dataclasses

import torch

from mirada.checkpoint.formats.codes import groups_of
from mirada.layers.basic import Linear
from mirada.layers.config import HeadsConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Projection


class HeadShare:
    def __init__(self, loader: Loader, config: HeadsConfig) -> None:
        self._loader = loader
        self._config = config
        self._own = loader.place.shards.share(config.heads)
        self._own_kv = groups_of(self._own, config.heads // config.kv_heads)
        self.heads = self._own.stop - self._own.start
        self.kv_heads = self._own_kv.stop - self._own_kv.start
        self.scale = config.head_dim**-0.5 if config.scale is None else config.scale

    def queries(self, inputs: int) -> Projection:
        if self._config.output_gate:
            return self._half_of_each_head(inputs, 0)
        return self._read("q_proj", self._config.heads, self._own, inputs, self._config.qkv_bias)

    def gates(self, inputs: int) -> Projection:
        return self._half_of_each_head(inputs, 1)

    def keys(self, inputs: int) -> Projection:
        bias = self._config.qkv_bias and not self._config.unbiased_keys
        return self._read("k_proj", self._config.kv_heads, self._own_kv, inputs, bias)

    def values(self, inputs: int) -> Projection:
        values = self._read("v_proj", self._config.kv_heads, self._own_kv, inputs, self._config.qkv_bias)
        return dataclasses.replace(values, role="decoder_value") if values.role == "decoder" else values

    def output(self, width: int) -> Linear:
        config = self._config
        inputs = config.heads * config.head_dim
        columns = self._channels(self._own)
        projection = self._loader.projection(
            config.output_name, width, inputs, bias=config.output_bias, columns=columns
        )
        return Linear(self._loader.ops, [projection])

    def _half_of_each_head(self, inputs: int, half: int) -> Projection:
        own = slice(2 * self._own.start, 2 * self._own.stop)
        both = self._read("q_proj", 2 * self._config.heads, own, inputs, self._config.qkv_bias)
        rows = torch.arange(2 * self.heads * self._config.head_dim).view(self.heads, 2, -1)
        return both.rows(rows[:, half].flatten())

    def _read(self, name: str, heads: int, own: slice, inputs: int, bias: bool) -> Projection:
        return self._loader.projection(name, heads * self._config.head_dim, inputs, bias=bias, rows=self._channels(own))

    def _channels(self, heads: slice) -> slice:
        return slice(heads.start * self._config.head_dim, heads.stop * self._config.head_dim)
