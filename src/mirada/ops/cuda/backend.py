from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from mirada.core.cache import CacheKind
from mirada.ops.activation import Activation
from mirada.ops.cuda import activations, attention, experts, matrices, norms, rotary, sampling
from mirada.ops.cuda.compiled import BackgroundCompilation
from mirada.ops.cuda.graphs import QueuedOps
from mirada.ops.interface import (
    Batch,
    Cache,
    Compilation,
    Expert,
    Experts,
    Matrix,
    NormWeights,
    Projection,
    Router,
    Routing,
)


class CudaOps(QueuedOps):
    """On a CPU device the kernels run in Triton's interpreter, which is for tests."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, attention: Any = attention, experts: Any = experts
    ) -> None:
        """`attention` and `experts` are the modules that compute those."""
        if device.type == "cuda":  # loading launches kernels too; see `claim_thread`
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            torch.cuda.set_device(device)
        self.device, self.dtype, self.compiles = device, dtype, device.type == "cuda"
        self._attention, self._experts = attention, experts
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"
        self.arithmetic = f"triton, {card}, {dtype}, {attention.__name__}, {experts.__name__}"
        self.description = f"Triton kernels on {card}, {str(dtype).removeprefix('torch.')}"

    def pack(self, projections: Sequence[Projection], gate: Projection | None = None) -> Matrix:
        return Matrix(matrices.pack(projections, gate, self.dtype, self.device))

    def pack_experts(self, experts: Iterable[Expert]) -> Experts:
        return Experts(self._experts.pack_experts(experts, self.dtype, self.device))

    def expert_tensors(self, experts: Experts, index: int) -> list[Tensor]:
        return [stack[index] for stack in cast(Any, experts).tensors()]

    def new_cache(self, kind: CacheKind, slots: int) -> Cache:
        return Cache(self._attention.new_cache(kind, slots, self.dtype, self.device))

    def cache_bytes_per_token(self, kind: CacheKind) -> int:
        return 2 * kind.heads * kind.head_dim * self.dtype.itemsize

    def claim_thread(self) -> None:
        if self.device.type == "cuda":  # Triton launches on the thread's current device, wherever the tensors are
            torch.cuda.set_device(self.device)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return matrices.embed(cast(Any, table), ids)

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        packed = cast(Any, matrix)
        if activation is None and not packed.gated:
            return matrices.product(x, packed, add_to)
        y = activations.activated(matrices.product(x, packed), activation, packed.gated)
        return y if add_to is None else add_to.add_(y)

    def route(self, logits: Tensor, router: Router, wanted: Tensor | None = None) -> Routing:
        return cast(Routing, self._experts.route(logits, router, wanted))

    def experts(self, x: Tensor, experts: Experts, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
        self._experts.experts(x, experts, activation, routing, add_to)
        return add_to

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        return norms.norm(x if x.stride(-1) == 1 else x.contiguous(), weight, bias, eps)

    def add_and_norm(self, x: Tensor, matrix: Matrix, add_to: Tensor, norm: NormWeights) -> Tensor:
        return norms.norm(add_to, *norm, addend=self.linear(x, matrix))

    def rotary_table(self, positions: Tensor, frequencies: Tensor, axes: Tensor) -> Tensor:
        return rotary.table(positions, frequencies, axes)

    def rotate(self, x: Tensor, table: Tensor) -> None:
        rotary.rotate(x, table)

    def store_kv(self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None:
        self._attention.store_kv(keys, values, cache, batch)

    def prepare_attention(
        self, qkv: Sequence[Tensor], norms: Sequence[NormWeights], table: Tensor, cache: Cache, batch: Batch
    ) -> Tensor:
        return cast(Tensor, self._attention.prepare_attention(qkv, norms, table, cache, batch))

    def paged_attention(self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int = 0) -> Tensor:
        return cast(Tensor, self._attention.paged_attention(queries, cache, batch, scale, window))

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
        return cast(Tensor, self._attention.attention(queries, keys, values, starts, scale))

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        return sampling.sample(logits, settings)

    def compile(self, function: Callable[..., Tensor], example: Sequence[Any]) -> Compilation:
        return BackgroundCompilation(self, self._attention.attention, function, example)
