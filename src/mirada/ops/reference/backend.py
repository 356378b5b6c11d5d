"""The operations in plain PyTorch, on any device. The kernels are tested against these."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.ops.activation import Activation
from mirada.ops.interface import (
    Batch,
    Cache,
    DeltaNetInputs,
    DeltaNetWeights,
    Expert,
    Experts,
    Matrix,
    Ops,
    Projection,
    Router,
    Routing,
)
from mirada.ops.memory import Headroom
from mirada.ops.reference import conformer
from mirada.ops.reference.delta_net import gated_delta_net
from mirada.scheduler.caches.base import CacheKind
from mirada.scheduler.caches.recurrent import RecurrentCache

ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class _Matrix:
    main: Projection
    gate: Projection | None


class ReferenceOps(Ops):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._headroom = Headroom()
        self.arithmetic = f"reference, {device.type}, {dtype}"
        self.description = f"PyTorch reference operations on {device}, {str(dtype).removeprefix('torch.')}"

    def pack(self, projections: Sequence[Projection], gate: Projection | None = None) -> Matrix:
        return Matrix(_Matrix(self._join(projections), self._join([gate]) if gate else None))

    def pack_experts(self, experts: Iterable[Expert]) -> Experts:
        return Experts([(self.pack([expert.up], expert.gate), self.pack([expert.down])) for expert in experts])

    def expert_tensors(self, experts: Experts, index: int) -> list[Tensor]:
        up, down = cast(list[tuple[_Matrix, _Matrix]], experts)[index]
        parts = [part for part in (up.gate, up.main, down.main) if part]
        return [tensor for part in parts for tensor in (part.weight, part.bias) if tensor is not None]

    def _join(self, parts: Sequence[Projection]) -> Projection:
        if self.device.type == "cpu":
            self._headroom.claim(sum(part.weight.numel() for part in parts) * self.dtype.itemsize)
        weight = torch.cat([self.constant(part.weight) for part in parts])
        if all(part.bias is None for part in parts):
            return Projection(weight)
        biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
        return Projection(weight, torch.cat([self.constant(bias) for bias in biases]))

    def new_cache(self, kind: CacheKind, slots: int) -> Cache:
        if isinstance(kind, RecurrentCache):
            return Cache(torch.empty(slots, kind.state_size, dtype=torch.float32, device=self.device))
        return Cache(torch.empty(2, slots, kind.heads, kind.head_dim, dtype=self.dtype, device=self.device))

    def cache_bytes_per_token(self, kind: CacheKind) -> int:
        if isinstance(kind, RecurrentCache):
            return kind.state_bytes
        return 2 * kind.heads * kind.head_dim * self.dtype.itemsize

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return F.embedding(ids, cast(_Matrix, table).main.weight)

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        main = cast(_Matrix, matrix).main
        gate = cast(_Matrix, matrix).gate
        activate = ACTIVATIONS[activation]
        y = F.linear(x, main.weight, main.bias)
        y = activate(F.linear(x, gate.weight, gate.bias)) * y if gate else activate(y)
        return y if add_to is None else add_to.add_(y)

    def route(self, logits: Tensor, router: Router, wanted: Tensor | None = None) -> Routing:
        scores = logits.float().sigmoid() if router.sigmoid else logits.float().softmax(dim=1)
        biased = scores if router.bias is None else scores + router.bias
        chosen = biased.topk(router.picks).indices
        weights = scores.gather(1, chosen)
        total = weights.sum(dim=1, keepdim=True).clamp(min=1e-20) if router.renormalise else 1
        weights *= router.gain / total
        if wanted is not None:
            chosen = chosen.masked_fill(wanted == 0, logits.shape[1])
            weights = weights.masked_fill(wanted == 0, 0)
        return Routing(chosen.int(), weights)

    def experts(self, x: Tensor, experts: Experts, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        matrices = cast(list[tuple[Matrix, Matrix]], experts)
        for expert in routing.chosen[routing.chosen < len(matrices)].unique().tolist():
            up, down = matrices[expert]
            rows, places = torch.where(routing.chosen == expert)
            y = self.linear(self.linear(x[rows], up, activation), down)
            total.index_add_(0, rows, y * routing.weights[rows, places, None])
        return add_to.add_(total)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if bias is not None:
            return F.layer_norm(x, weight.shape, weight, bias, eps)
        wide = x.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (normed.to(weight.dtype) * weight).to(x.dtype)

    def rotary_table(self, positions: Tensor, frequencies: Tensor, axes: Tensor) -> Tensor:
        angles = positions[axes].T * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def rotate(self, x: Tensor, table: Tensor) -> None:
        cos, sin = table[:, None].chunk(2, dim=2)
        turned = x[..., : table.shape[1]]
        a, b = turned.chunk(2, dim=2)
        turned.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2))

    def store_kv(self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None:
        cast(Tensor, cache)[:, batch.slots] = torch.stack([keys, values])

    def read_cache(self, cache: Cache, slots: Tensor) -> Tensor:
        """[2, slots, kv heads, dim]: the keys and the values."""
        return cast(Tensor, cache)[:, slots]

    def paged_attention(
        self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int = 0, ahead: Tensor | None = None
    ) -> Tensor:
        out = torch.zeros_like(queries, memory_format=torch.contiguous_format)
        spans = itertools.pairwise(batch.starts.tolist())
        for (first, last), length, blocks in zip(spans, batch.lengths.tolist(), batch.blocks, strict=True):
            rows = last - first
            if rows <= 0:
                continue
            oldest = max(0, length - rows + 1 - window) if window else 0
            tokens = torch.arange(oldest, length).to(self.device)
            slots = blocks[tokens // batch.block_size] * batch.block_size + tokens % batch.block_size
            keys, values = self.read_cache(cache, slots)
            visible = None
            if batch.causal:
                ages = tokens[-rows:, None] - tokens
                least_age = 0 if ahead is None else -ahead[first:last, None]
                visible = (ages >= least_age) & (ages < (window or length))
            out[first:last] = _attend(queries[first:last], keys, values, visible, scale)
        return out

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
        spans = itertools.pairwise(starts.tolist())
        return torch.cat([_attend(queries[a:b], keys[a:b], values[a:b], None, scale) for a, b in spans])

    def gated_delta_net(self, inputs: DeltaNetInputs, weights: DeltaNetWeights, cache: Cache, batch: Batch) -> Tensor:
        return gated_delta_net(inputs, weights, cast(Tensor, cache), batch)

    def local_attention(self, queries: Tensor, keys: Tensor, values: Tensor, relative: Tensor, cap: float) -> Tensor:
        return conformer.local_attention(queries, keys, values, relative, cap)

    def causal_convolution(self, x: Tensor, taps: Tensor) -> Tensor:
        return conformer.causal_convolution(x, taps)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return x.copy_(ACTIVATIONS[activation](x))

    def multiply_activated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return x.mul_(ACTIVATIONS[activation](gate))

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        best = logits.argmax(dim=1)
        temperature, top_k, top_p, min_p, uniform = settings.to(self.device).T[..., None]
        if not temperature.any():
            return best
        weights = ((logits - logits.amax(dim=1, keepdim=True)) / temperature.clamp(min=1e-30)).exp()

        # Each filter raises the least weight that a token must have to be kept.
        ranked = weights.sort(dim=1, descending=True).values
        last = torch.where(top_k > 0, top_k, torch.inf).clamp(max=logits.shape[1]).long() - 1
        least = torch.maximum(ranked.gather(1, last), min_p)
        mass = (ranked * (ranked >= least)).cumsum(dim=1)
        last = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True)
        least = torch.maximum(least, ranked.gather(1, last))

        mass = (weights * (weights >= least)).cumsum(dim=1)
        drawn = (mass <= uniform * mass[:, -1:]).sum(dim=1).clamp(max=logits.shape[1] - 1)
        return torch.where(temperature[:, 0] > 0, drawn, best)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    """The first three are [rows, heads, dim], and `visible` is [query rows, key rows]."""
    group = queries.shape[1] // keys.shape[1]
    keys = keys.repeat_interleave(group, dim=1)
    values = values.repeat_interleave(group, dim=1)
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v, visible, scale=scale)[0].transpose(0, 1)
