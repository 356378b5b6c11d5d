"""The operations on the native kernels: each makes room for its result, and calls one kernel."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from mirada.core.errors import SettingError
from mirada.ops.activation import Activation
from mirada.ops.cpu.low_rank import NativeLowRanks
from mirada.ops.cpu.memory import Arena, aligned, untouched
from mirada.ops.cpu.packing import Packer, Precision, bands_of
from mirada.ops.cpu.recording import Buffers, Recording
from mirada.ops.interface import (
    Batch,
    Bounds,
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
from mirada.ops.low_rank import LowRanks, LowRankSizes
from mirada.ops.replay import Replays
from mirada.ops.threads import forgo_torch_workers
from mirada.scheduler.caches.base import CacheKind
from mirada.scheduler.caches.recurrent import RecurrentCache

MOST_REPLAYED_ROWS = 64
MOST_REPLAYED_FULL_ROWS = 512

_DESCRIPTIONS: dict[Precision, str] = {
    "float32": "float32",
    "int16": "16-bit integers",
    "int12": "16-bit integers with 12-bit decoder weights",
    "int8": "integers with 8-bit weights",
    "int4": "integers with 4-bit weights",
}
_SAME_BITS_AS = {"avx512_zen": "avx512", "amx": "avx512"}
_MODULE = "mirada.ops.cpu._kernels_{}"


def _module(instruction_set: str) -> ModuleType:
    return importlib.import_module(_MODULE.format(instruction_set))


def instruction_sets() -> list[str]:
    """The builds that this CPU can run, fastest first; none if Mirada was installed without a compiler."""
    try:
        names = _module("generic").instruction_sets()
    except ModuleNotFoundError:
        return []
    return [name for name in names if importlib.util.find_spec(_MODULE.format(name))]


@dataclass(frozen=True)
class _PackedExperts:
    native: Any
    arrays: list[tuple[Any, ...]]
    """For each expert, the arrays that its matrices point into."""


class CpuOps(Ops):
    """Activations are float32 between operations. At any other precision, products and the KV cache are integers."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, instruction_set: str, threads: int, precision: Precision) -> None:
        # Listing the instruction sets also asks the system to allow AMX in this process.
        if instruction_set not in instruction_sets():
            raise SettingError(f"this machine cannot run the {instruction_set} kernels")
        self._module = _module(instruction_set)
        try:
            self._kernels = self._module.Kernels(threads)
        except (RuntimeError, MemoryError) as error:
            problem = f"{threads} threads cannot start within this process's limits on memory and threads ({error})"
            raise SettingError(f"{problem}; lower threads") from None
        self._activations = {None if kind.name == "none" else kind.name: kind for kind in self._module.Activation}
        self._integer = precision != "float32"
        self._packer = Packer(self._module, self._kernels, precision)
        self._float32_packer = Packer(self._module, self._kernels, "float32")
        self._buffers = Buffers()
        self._recording: Recording | None = None
        numbers = _DESCRIPTIONS[precision]
        self.arithmetic = f"native {_SAME_BITS_AS.get(instruction_set, instruction_set)} kernels, {numbers}"
        counted_threads = "1 thread" if threads == 1 else f"{threads} threads"
        self.description = f"native {instruction_set} kernels, {numbers}, {counted_threads}"

    @property
    def cached_arithmetic(self) -> str:
        return self.arithmetic.replace("avx_vnni", "avx2")

    def pack(self, projections: Sequence[Projection], gate: Projection | None = None) -> Matrix:
        if gate is None:
            return self._packer.pack_bands(projections)
        return self._packer.pack(projections, gate, projections[0].role).matrix

    def pack_float32(self, weight: Tensor) -> Matrix:
        return self._float32_packer.pack([Projection(weight)], None, None).matrix

    def pack_experts(self, experts: Iterable[Expert]) -> Experts:
        pairs = []
        for expert in experts:
            up = self._packer.pack([expert.up], expert.gate, "decoder")
            down = self._packer.pack([expert.down], None, "decoder_down")
            pairs.append((up, down))
        native = self._module.Experts([up.matrix for up, _ in pairs], [down.matrix for _, down in pairs])
        return Experts(_PackedExperts(native, [up.arrays + down.arrays for up, down in pairs]))

    def expert_tensors(self, experts: Experts, index: int) -> list[Tensor]:
        return [torch.from_numpy(array) for array in cast(_PackedExperts, experts).arrays[index]]

    def new_low_ranks(self, sizes: LowRankSizes) -> LowRanks:
        run_kernel = functools.partial(self._run, self._kernels.add_low_rank)
        return NativeLowRanks(sizes, self._adapter_arena, self._integer, run_kernel)

    @functools.cached_property
    def _adapter_arena(self) -> Arena:
        return Arena()

    def new_cache(self, kind: CacheKind, slots: int) -> Cache:
        if isinstance(kind, RecurrentCache):
            return Cache(torch.from_numpy(untouched((slots, kind.state_size), np.float32, huge_pages=True)))
        page = self._module.page
        shape = (kind.heads, slots // page, self._module.cache_lines(kind.head_dim, self._integer), page)
        return Cache(untouched(shape, np.int32 if self._integer else np.float32))

    def cache_bytes_per_token(self, kind: CacheKind) -> int:
        if isinstance(kind, RecurrentCache):
            return kind.state_bytes
        return int(kind.heads * self._module.cache_lines(kind.head_dim, self._integer) * 4)

    def claim_thread(self) -> None:
        forgo_torch_workers()

    def set_skipping(self, skipping: bool) -> None:
        self._kernels.set_skipping(skipping)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        out = self._empty((ids.shape[0], cast(Any, table).inputs))
        self._run(self._kernels.embed, table, ids, out)
        return out

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        out = self._empty((x.shape[0], cast(Any, matrix).outputs)) if add_to is None else add_to
        for band, columns in bands_of(matrix, out):
            self._run(self._kernels.linear, x, band, self._activations[activation], add_to is not None, columns)
        return out

    def clamped_linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bounds: Bounds,
        activation: Activation | None = None,
        multiply_into: Tensor | None = None,
    ) -> Tensor:
        multiplying = multiply_into is not None
        out = self._empty((x.shape[0], cast(Any, matrix).outputs)) if multiply_into is None else multiply_into
        kind = self._activations[activation]
        for band, columns in bands_of(matrix, out):
            self._run(self._kernels.clamped_linear, x, band, *map(float, bounds), kind, multiplying, columns)
        return out

    def linear_float32(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, matrix)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._empty(shape).view(dtype or self.dtype)

    def in_place(self, function: Callable[..., object], x: Tensor, *others: Tensor) -> Tensor:
        if self._recording is None:
            function(x, *others)
        else:
            self._recording.add_torch_call(function, x, *others)
        return x

    def add(self, x: Tensor, to: Tensor) -> Tensor:
        self._run(self._kernels.add, x, to)
        return to

    def copy(self, x: Tensor, to: Tensor) -> Tensor:
        self._run(self._kernels.copy, x, to)
        return to

    def multiply(self, x: Tensor, by: Tensor) -> Tensor:
        self._run(self._kernels.multiply, x, by if by.ndim == 2 else by.unsqueeze(0), self._activations[None])
        return x

    def scale(self, x: Tensor, factor: float) -> Tensor:
        self._run(self._kernels.scale_and_clamp, x, float(factor), -math.inf, math.inf)
        return x

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        self._run(self._kernels.scale_and_clamp, x, 1.0, float(low), float(high))
        return x

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        self._run(self._kernels.activate, x, self._activations[activation])
        return x

    def multiply_activated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        self._run(self._kernels.multiply, x, gate, self._activations[activation])
        return x

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        out = self._empty((left.shape[0], left.shape[1] + right.shape[1]))
        self.copy(left, to=out[:, : left.shape[1]])
        self.copy(right, to=out[:, left.shape[1] :])
        return out

    def average_rows(self, x: Tensor, count: int) -> Tensor:
        first, *others = x.unflatten(0, (-1, count)).unbind(1)
        total = self.copy(first, to=self._empty(first.shape))
        for other in others:
            self.add(other, to=total)
        return self.scale(total, 1 / count)

    def route(self, logits: Tensor, router: Router, wanted: Tensor | None = None) -> Routing:
        shape = (logits.shape[0], router.picks)
        routing = Routing(self._empty(shape).view(torch.int32), self._empty(shape))
        self._run(
            self._kernels.route, logits, router.renormalise, router.sigmoid, router.bias, router.gain, wanted, *routing
        )
        return routing

    def experts(self, x: Tensor, experts: Experts, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
        native = cast(_PackedExperts, experts).native
        self._run(self._kernels.experts, x, native, self._activations[activation], *routing, add_to)
        return add_to

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        out = self._empty(x.shape)
        self._run(self._kernels.norm, _as_heads(x), weight, bias, float(eps), _as_heads(out))
        return out

    def rotary_table(self, positions: Tensor, frequencies: Tensor, axes: Tensor) -> Tensor:
        table = self._empty((positions.shape[1], 2 * frequencies.shape[0]))
        self._run(self._kernels.rotary_table, positions, frequencies, axes, table)
        return table

    def rotate(self, x: Tensor, table: Tensor) -> None:
        self._run(self._kernels.rotate, x, table)

    def store_kv(self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None:
        self._run(self._kernels.store_kv, keys, values, batch.slots, cache)

    def paged_attention(
        self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int = 0, ahead: Tensor | None = None
    ) -> Tensor:
        out = self._empty(queries.shape)
        sequences = (batch.starts, batch.lengths, batch.blocks, batch.block_size, batch.causal)
        self._run(self._kernels.paged_attention, queries, cache, *sequences, float(scale), window, out, ahead)
        return out

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
        out = self._empty(queries.shape)
        self._run(self._kernels.attention, queries, keys, values, starts, float(scale), self._integer, out)
        return out

    def gated_delta_net(self, inputs: DeltaNetInputs, weights: DeltaNetWeights, cache: Cache, batch: Batch) -> Tensor:
        out = self._empty(inputs.gate.shape)
        self._run(self._kernels.gated_delta_net, *inputs, *weights, cache, batch.starts, batch.blocks, batch.slots, out)
        return out

    def local_attention(self, queries: Tensor, keys: Tensor, values: Tensor, relative: Tensor, cap: float) -> Tensor:
        out = self._empty(queries.shape)
        self._run(self._kernels.local_attention, queries, keys, values, relative, float(cap), out)
        return out

    def causal_convolution(self, x: Tensor, taps: Tensor) -> Tensor:
        out = self._empty(x.shape)
        self._run(self._kernels.causal_convolution, x, taps, out)
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        tokens = torch.empty(logits.shape[0], dtype=torch.int64)
        self._run(self._kernels.sample, logits, settings, tokens)
        return tokens

    def decoder_replays(self, step_rows: int) -> Replays:
        # A long prompt is a run of full steps, so that one size is worth recording too.
        full = [step_rows] if MOST_REPLAYED_ROWS < step_rows <= MOST_REPLAYED_FULL_ROWS else []
        sizes = [*range(1, min(step_rows, MOST_REPLAYED_ROWS) + 1), *full]
        return Replays() if self.eager else Replays(lambda step, overwrites: self.capture(step), sizes)

    def capture(self, step: Callable[[], Any]) -> Callable[[], Any]:
        """Records the operations of `step` without running them. The result runs them."""
        self._recording = Recording(self._kernels, self._buffers)
        try:
            return self._recording.record(step)
        finally:
            self._recording = None

    def _empty(self, shape: Sequence[int]) -> Tensor:
        if self._recording is not None:
            return self._buffers.take(shape)
        return torch.from_numpy(aligned(math.prod(shape)).reshape(shape))

    def _run(self, kernel: Callable[..., None], *arguments: object) -> None:
        if self._recording is not None:
            self._recording.keep_alive(arguments)
        kernel(*[one.numpy() if isinstance(one, Tensor) else one for one in arguments])


def _as_heads(x: Tensor) -> Tensor:
    """[rows, heads, dim], where [rows, width] counts as one head."""
    return x if x.ndim == 3 else x.unsqueeze(1)
