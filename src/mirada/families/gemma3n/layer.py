"""A decoder layer. A token has several streams of state: one goes through the layer, and corrects the others."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.core.cache import CacheKind, FullCache, SlidingCache
from mirada.families.gemma3n.config import TextConfig
from mirada.layers.basic import Linear, Norm
from mirada.layers.loader import Loader
from mirada.ops.interface import Batch, Cache


class Attention:
    def __init__(self, loader: Loader, text: TextConfig, index: int) -> None:
        config, layer = text.decoder, text.layers[index]
        self._ops, self._window, self._dim, self._eps = loader.ops, layer.window, config.head_dim, config.eps
        sizes = config.kv_heads, config.head_dim
        self.cache_kind: CacheKind = SlidingCache(*sizes, layer.window) if layer.window else FullCache(*sizes)
        self._stores = layer.cache == index
        heads = {"q": config.heads} | dict.fromkeys("kv" * self._stores, config.kv_heads)
        self._heads = list(heads.values())
        projections = [
            loader.projection(f"{name}_proj", count * config.head_dim, config.width, bias=config.qkv_bias)
            for name, count in heads.items()
        ]
        self._project = Linear(loader.ops, projections)
        self._norms = [Norm(loader.at(f"{name}_norm"), self._dim, config.eps).weights for name in list(heads)[:2]]
        self._ones = loader.ops.constant(torch.ones(self._dim))
        self._out = Linear.load(loader, "o_proj", config.width, config.heads * self._dim, bias=config.output_bias)
        if not self._stores:
            loader.skip("k_proj", "v_proj", "k_norm")  # the published files have them all the same

    def __call__(self, x: Tensor, rotary: Tensor, cache: Cache, batch: Batch) -> Tensor:
        ops, batch = self._ops, batch.of(self.cache_kind)
        queries, *stored = self._project(x).view(len(x), -1, self._dim).split(self._heads, dim=1)
        if self._stores:
            qkv = queries, stored[0], ops.norm(stored[1], self._ones, None, self._eps)
            queries = ops.prepare_attention(qkv, self._norms, rotary, cache, batch)
        else:
            queries = ops.norm(queries, *self._norms[0])
            ops.rotate(queries, rotary)
        return self._out(ops.paged_attention(queries, cache, batch, 1.0, self._window).flatten(1))


class SparseMlp:
    """With a cutoff, only the gates that stand out in their row open."""

    def __init__(self, loader: Loader, width: int, hidden: int, cutoff: float | None) -> None:
        self._cutoff = cutoff
        gate, up = (loader.projection(name, hidden, width, bias=False) for name in ("gate_proj", "up_proj"))
        self._up = Linear(loader.ops, [up], "gelu_tanh", gate) if cutoff is None else Linear(loader.ops, [gate, up])
        self._down = Linear.load(loader.with_role("decoder_down"), "down_proj", width, hidden, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        if self._cutoff is None:
            return self._down(self._up(x))
        gates, up = self._up(x).chunk(2, dim=1)
        gates = gates - gates.mean(1, keepdim=True, dtype=torch.float32)
        gates -= magnitude(gates) * self._cutoff
        return self._down(F.gelu(gates.relu_(), approximate="tanh").mul_(up).to(x.dtype))


class Streams:
    """AltUp. The active stream decides how the streams are mixed before the layer, and corrected after it."""

    def __init__(self, loader: Loader, text: TextConfig) -> None:
        self._ops, self._eps, width, count = loader.ops, text.decoder.eps, text.decoder.width, text.streams
        self._gain = loader.ops.constant(loader.tensor("router_norm.weight", width).float() / width)
        self._router = Linear.load(loader, "modality_router", count, width, bias=False)
        self._mixing = Linear.load(loader, "prediction_coefs", count**2, count, bias=False)
        self._shares = Linear.load(loader, "correction_coefs", count, count, bias=False)

    def predict(self, streams: Tensor) -> Tensor:
        """[rows, streams, width] -> the same."""
        count, predicted = streams.shape[1], streams.clone()
        mixing = self._mixing(self._route(streams[:, 0])).view(-1, count, count, 1)
        for source in range(count):
            predicted.addcmul_(mixing[:, :, source], streams[:, source, None])
        return predicted

    def correct(self, predicted: Tensor, output: Tensor) -> Tensor:
        """In place, by how far the active stream's prediction is from the layer's `output`."""
        shares = self._shares(self._route(output)) + 1
        return predicted.addcmul_(shares[:, :, None], (output - predicted[:, 0])[:, None])

    def _route(self, x: Tensor) -> Tensor:
        return self._router(self._ops.norm(x, self._gain, None, self._eps)).tanh()


class Layer:
    def __init__(self, loader: Loader, text: TextConfig, index: int) -> None:
        width, layer, large = text.decoder.width, text.layers[index], loader.with_role("decoder")

        def norm(name: str) -> Norm:
            return Norm(loader.at(name), width, text.decoder.eps)

        self._streams = Streams(loader.at("altup"), text)
        self._before_attention, self._after_attention = norm("input_layernorm"), norm("post_attention_layernorm")
        self.attention = Attention(large.at("self_attn"), text, index)
        self._narrow = Linear.load(loader, "laurel.linear_left", text.laurel_rank, width, bias=False)
        self._widen = Linear.load(loader, "laurel.linear_right", width, text.laurel_rank, bias=False)
        self._after_laurel = norm("laurel.post_laurel_norm")
        self._before_mlp, self._after_mlp = norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")
        self._mlp = SparseMlp(large.at("mlp"), width, layer.hidden, layer.cutoff)
        scale = loader.constant("altup.correct_output_scale", width)
        self._scale = scale if text.scales_output else 1.0
        gate = loader.projection("per_layer_input_gate", text.extra_width, width, bias=False)
        self._extra_gate = Linear(loader.ops, [gate], "gelu_tanh")
        self._extra_out = Linear.load(loader, "per_layer_projection", width, text.extra_width, bias=False)
        self._after_extra = norm("post_per_layer_input_norm")

    def __call__(self, streams: Tensor, extra: Tensor, rotary: Tensor, cache: Cache, batch: Batch) -> Tensor:
        """[rows, streams, width] -> the same. `extra` is this layer's own embedding of each token."""
        predicted = self._streams.predict(streams)
        normed = self._before_attention(predicted[:, 0])
        x = self._after_attention(self.attention(normed, rotary, cache, batch)).add_(predicted[:, 0])
        x += self._after_laurel(self._widen(self._narrow(normed))).add_(normed)
        x /= math.sqrt(2)
        x += self._after_mlp(self._mlp(self._before_mlp(x)))
        streams = self._streams.correct(predicted, x)
        gated = self._extra_gate(streams[:, 0] * self._scale).mul_(extra)
        streams[:, 1:].add_(self._after_extra(self._extra_out(gated))[:, None])
        return streams


def magnitude(x: Tensor) -> Tensor:
    """The root of the mean square over the last axis, which stays. In float32, where squares do not overflow."""
    return x.float().square().mean(-1, keepdim=True).sqrt()
