"""Gated DeltaNet: each head keeps a matrix that maps keys to values, which every token decays and then corrects."""

import dataclasses

import torch
from torch import Tensor

from mirada.checkpoint.formats.codes import groups_of
from mirada.layers.basic import Linear
from mirada.layers.config import DeltaNetConfig
from mirada.layers.loader import Loader
from mirada.layers.mixers.base import Mixer, MixerInputs
from mirada.ops.interface import DeltaNetInputs, DeltaNetWeights
from mirada.scheduler.caches.recurrent import RecurrentCache


class GatedDeltaNet(Mixer):
    config: DeltaNetConfig

    def __init__(self, loader: Loader, config: DeltaNetConfig, width: int, eps: float) -> None:
        self.config = config
        self._ops = ops = loader.ops
        heads = loader.place.shards.share(config.value_heads)
        key_heads = groups_of(heads, config.value_heads // config.key_heads)
        key_width = config.key_heads * config.key_dim
        value_width = config.value_heads * config.value_dim
        channels = 2 * key_width + value_width
        own_values = _channels(heads, config.value_dim)
        own_qkv = [
            _channels(key_heads, config.key_dim),
            _channels(key_heads, config.key_dim, first=key_width),
            _channels(heads, config.value_dim, first=2 * key_width),
        ]

        qkv = [loader.projection("in_proj_qkv", channels, width, bias=False, rows=rows) for rows in own_qkv]
        gate = loader.projection("in_proj_z", value_width, width, bias=False, rows=own_values)
        self._qkv_and_gate = Linear(ops, [*qkv, gate])
        # An error in these two stays in the state, and they are small, so they are never quantised.
        beta = loader.projection("in_proj_b", config.value_heads, width, bias=False, rows=heads)
        step = loader.projection("in_proj_a", config.value_heads, width, bias=False, rows=heads)
        self._beta_and_step = Linear(ops, [dataclasses.replace(one, role=None) for one in (beta, step)])
        self.output = Linear(ops, [loader.projection("out_proj", width, value_width, bias=False, columns=own_values)])

        def in_float32(values: Tensor) -> Tensor:
            return values.to(ops.device, torch.float32).contiguous()

        convolution = loader.tensor("conv1d.weight", channels, 1, config.taps)
        self._weights = DeltaNetWeights(
            convolution=in_float32(torch.cat([convolution[rows, 0] for rows in own_qkv]).T),
            decay_rates=in_float32(loader.tensor("A_log", config.value_heads)[heads].float().exp()),
            step_bias=in_float32(loader.tensor("dt_bias", config.value_heads)[heads]),
            norm=in_float32(loader.tensor("norm.weight", config.value_dim)),
            eps=eps,
            key_heads=key_heads.stop - key_heads.start,
            key_dim=config.key_dim,
        )
        self.cache_kind = RecurrentCache(heads.stop - heads.start, config.value_dim, self._weights.state_size)

    def __call__(self, x: Tensor, inputs: MixerInputs) -> Tensor:
        projected = self._qkv_and_gate(x)
        channels = self._weights.convolution.shape[1]
        beta, step = self._beta_and_step(x).chunk(2, dim=1)
        rows = DeltaNetInputs(projected[:, :channels], projected[:, channels:], beta, step)
        return self._ops.gated_delta_net(rows, self._weights, inputs.cache, inputs.batch)


def _channels(heads: slice, dim: int, first: int = 0) -> slice:
    return slice(first + heads.start * dim, first + heads.stop * dim)
