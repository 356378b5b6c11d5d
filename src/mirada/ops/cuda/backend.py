"""The back end for NVIDIA's cards."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.ops.activation import Activation
from mirada.ops.cuda import attention, experts, graphs, matrices
from mirada.ops.cuda.checks import KernelChecks, checked
from mirada.ops.cuda.kernels import activations, delta_net, low_rank, norms, rotary, sampling
from mirada.ops.cuda.plain import PlainOps
from mirada.ops.cuda.rounding import rounded, rounded_together
from mirada.ops.interface import (
    Batch,
    Cache,
    DeltaNetInputs,
    DeltaNetWeights,
    Expert,
    Experts,
    Matrix,
    NormWeights,
    Ops,
    Projection,
    Router,
    Routing,
)
from mirada.ops.low_rank import LowRanks, LowRankSizes
from mirada.ops.reference import conformer
from mirada.ops.replay import Replays
from mirada.scheduler.caches.base import CacheKind
from mirada.scheduler.caches.recurrent import RecurrentCache


class CudaOps(Ops):
    """On a CPU device the kernels run in Triton's interpreter, which is for tests."""

    steps_ahead = 1
    warms_up_anywhere = False
    """The interpreter is too slow to check every kernel and record every size at start, unless a test asks for it."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        attention: Any = attention,
        experts: Any = experts,
        cache_dtype: torch.dtype | None = None,
        rounding: str | None = None,
    ) -> None:
        """`attention` and `experts` are the modules that compute those. `rounding` is "int8" or "int4"."""
        self._on_card = device.type == "cuda"
        if self._on_card and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device = device
        self.dtype = dtype
        self.claim_thread()  # Loading launches kernels too.
        self._cache_dtype = cache_dtype or dtype
        self._rounding = rounding
        self._attention = attention
        self._experts = experts
        card = torch.cuda.get_device_name(device) if self._on_card else "Triton's interpreter"
        self.arithmetic = f"triton, {card}, {dtype}, {attention.__name__}, {experts.__name__}"
        self.description = f"Triton kernels on {card}, {str(dtype).removeprefix('torch.')}"
        if rounding:
            self.arithmetic += f", {rounding}"
            self.description += f" with {rounding} weights"
        self.checks = KernelChecks(self.arithmetic, PlainOps(device, dtype))
        self.warms_up = self._on_card or self.warms_up_anywhere
        self._pace: torch.cuda.Event | None = None

    # ---- Loading

    def pack(self, projections: Sequence[Projection], gate: Projection | None = None) -> Matrix:
        parts = rounded_together(projections, self._rounding, self.device)
        return Matrix(matrices.pack(parts, gate and self._rounded(gate), self.dtype, self.device))

    def pack_experts(self, experts: Iterable[Expert]) -> Experts:
        if self._rounding:
            experts = [Expert(*map(self._rounded, expert)) for expert in experts]
        return Experts(self._experts.pack_experts(experts, self.dtype, self.device))

    def _rounded(self, projection: Projection) -> Projection:
        return rounded(projection, self._rounding, self.device)

    def expert_tensors(self, experts: Experts, index: int) -> list[Tensor]:
        return [stack[index] for stack in cast(Any, experts).tensors()]

    def new_low_ranks(self, sizes: LowRankSizes) -> LowRanks:
        return low_rank.TritonLowRanks(sizes, self.dtype, self.device)

    def new_cache(self, kind: CacheKind, slots: int) -> Cache:
        if isinstance(kind, RecurrentCache):
            return Cache(torch.empty(slots, kind.state_size, dtype=torch.float32, device=self.device))
        return Cache(self._attention.new_cache(kind, slots, self._cache_dtype, self.device))

    def cache_bytes_per_token(self, kind: CacheKind) -> int:
        if isinstance(kind, RecurrentCache):
            return kind.state_bytes
        return 2 * kind.heads * kind.head_dim * self._cache_dtype.itemsize

    def claim_thread(self) -> None:
        if self._on_card:  # Triton launches on the thread's current device, wherever the tensors are.
            torch.cuda.set_device(self.device)

    # ---- Computing

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return matrices.embed(cast(Any, table), ids, self.dtype)

    @checked
    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        return matrices.linear(x, cast(Any, matrix), activation, add_to)

    @checked
    def route(self, logits: Tensor, router: Router, wanted: Tensor | None = None) -> Routing:
        return cast(Routing, self._experts.route(logits, router, wanted))

    @checked
    def experts(self, x: Tensor, experts: Experts, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
        self._experts.experts(x, experts, activation, routing, add_to)
        return add_to

    @checked
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        return norms.norm(x if x.stride(-1) == 1 else x.contiguous(), weight, bias, eps)

    @checked
    def add_and_norm(self, x: Tensor, matrix: Matrix, add_to: Tensor, norm: NormWeights) -> Tensor:
        return norms.norm(add_to, *norm, addend=self.linear(x, matrix))

    @checked
    def rotary_table(self, positions: Tensor, frequencies: Tensor, axes: Tensor) -> Tensor:
        return rotary.table(positions, frequencies, axes)

    @checked
    def rotate(self, x: Tensor, table: Tensor) -> None:
        rotary.rotate(x, table)

    @checked
    def store_kv(self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None:
        self._attention.store_kv(keys, values, cache, batch)

    @checked
    def prepare_attention(
        self, qkv: Sequence[Tensor], norms: Sequence[NormWeights], table: Tensor, cache: Cache, batch: Batch
    ) -> Tensor:
        return cast(Tensor, self._attention.prepare_attention(qkv, norms, table, cache, batch))

    @checked
    def paged_attention(
        self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int = 0, ahead: Tensor | None = None
    ) -> Tensor:
        return cast(Tensor, self._attention.paged_attention(queries, cache, batch, scale, window, ahead))

    @checked
    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
        return cast(Tensor, self._attention.attention(queries, keys, values, starts, scale))

    @checked
    def gated_delta_net(self, inputs: DeltaNetInputs, weights: DeltaNetWeights, cache: Cache, batch: Batch) -> Tensor:
        return delta_net.gated_delta_net(inputs, weights, cast(Tensor, cache), batch)

    def local_attention(self, queries: Tensor, keys: Tensor, values: Tensor, relative: Tensor, cap: float) -> Tensor:
        return conformer.local_attention(queries, keys, values, relative, cap)

    def causal_convolution(self, x: Tensor, taps: Tensor) -> Tensor:
        return conformer.causal_convolution(x, taps)

    @checked
    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return x.copy_(activations.activated(x, activation, gated=False))

    @checked
    def multiply_activated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return x.mul_(activations.activated(gate, activation, gated=False))

    @checked
    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        return sampling.sample(logits, settings)

    # ---- Replaying

    def decoder_replays(self, step_rows: int) -> Replays:
        return self._replays(graphs.decoder_sizes(step_rows))

    def tower_replays(self) -> Replays:
        return self._replays(graphs.TOWER_SIZES)

    def checking(self) -> contextlib.AbstractContextManager[None]:
        return self.checks.watching() if self.warms_up else contextlib.nullcontext()

    def _replays(self, sizes: Sequence[int]) -> Replays:
        if self.eager:
            return Replays(None, sizes, warms_up=self.warms_up)
        allowed = self.checks.all_kernels_stand  # The reference operations wait for the card, which no graph can.
        record = graphs.Graphs(self.device, allowed) if self._on_card else graphs.ImitatedGraphs(allowed)
        return Replays(record, sizes, flexible=True, warms_up=self.warms_up)

    # ---- Working beside the device

    def keep_pace(self) -> None:
        if self._on_card:
            earlier = self._pace
            self._pace = torch.cuda.current_stream(self.device).record_event()
            if earlier is not None:
                earlier.synchronize()

    def upload(self, values: Tensor, into: Tensor | None = None) -> Tensor:
        into = torch.empty(values.shape, dtype=values.dtype, device=self.device) if into is None else into
        if values.is_cuda or not into.is_cuda:
            return into.copy_(values)
        # PyTorch hands a pinned block out again only when the copies from it have ended.
        pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        # PyTorch would share this copy among its threads, and wait milliseconds for one that has no free core.
        _bytes_of(pinned)[:] = _bytes_of(values.contiguous())
        return into.copy_(pinned, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        copies = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._on_card) for tensor in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        event = torch.cuda.current_stream(self.device).record_event() if self._on_card else None

        def wait() -> Sequence[Tensor]:
            if event is not None:
                event.synchronize()
            return copies

        return wait


def _bytes_of(values: Tensor) -> npt.NDArray[np.uint8]:
    """A view of a contiguous tensor, of any type."""
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy()
