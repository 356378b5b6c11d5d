import importlib
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.core.cache import CacheKind
from mirada.ops.activation import Activation
from mirada.ops.cpu.memory import Arena, aligned, untouched
from mirada.ops.cpu.recording import Buffers, OnlyViews
from mirada.ops.interface import Batch, Cache, Expert, Experts, Matrix, Ops, Projection, Routing

PANEL = 16


def _module(instruction_set: str) -> ModuleType:
    return importlib.import_module(f"mirada.ops.cpu._kernels_{instruction_set}")


def instruction_sets() -> list[str]:
    """The builds that this CPU can run, fastest first; none if Mirada was installed without a compiler."""
    try:
        return list(_module("generic").instruction_sets())
    except ModuleNotFoundError:
        return []


def _panels(count: int) -> int:
    return math.ceil(count / PANEL)


@dataclass(frozen=True)
class _Replay:
    kernels: Any
    tape: Any
    result: Any
    alive: object
    """Everything that the tape points into."""

    def __call__(self) -> Any:
        self.kernels.replay(self.tape)
        return self.result


class CpuOps(Ops):
    """Activations are float32. With `integer`, products are in 16-bit integers and the KV cache is float16."""

    device = torch.device("cpu")
    dtype = torch.float32
    most_captured_rows = 64

    def __init__(self, instruction_set: str, threads: int, integer: bool) -> None:
        self._module = _module(instruction_set)
        self._kernels = self._module.Kernels(threads)
        self._activations = {None if kind.name == "none" else kind.name: kind for kind in self._module.Activation}
        self._integer = integer
        self._cache_dtype = np.dtype(np.float16 if integer else np.float32)
        self._arena = Arena()
        self._buffers = Buffers()
        self._recorded: list[object] | None = None
        self.arithmetic = f"native {instruction_set} kernels, {'16-bit integers' if integer else 'float32'}"
        self.description = f"{self.arithmetic}, {threads} thread{'s' * (threads > 1)}"

    def pack(self, projections: Sequence[Projection], gate: Projection | None = None) -> Matrix:
        parts = [[gate], projections] if gate else [projections]
        outputs, inputs = sum(len(p.weight) for p in projections), projections[0].weight.shape[1]
        depth, word = (math.ceil(inputs / 2), np.int32) if self._integer else (inputs, np.float32)
        scales, bias = self._arena.zeros((2, len(parts), _panels(outputs) * PANEL), np.float32)
        words = self._arena.zeros((len(parts), _panels(outputs), depth, PANEL), word)
        matrix = self._module.Matrix(words, scales, bias, outputs, inputs)
        for index, part in enumerate(parts):
            first = 0
            for projection in part:
                self._kernels.pack(_source(projection.weight), matrix, index, first)
                if projection.bias is not None:
                    bias[index, first : first + len(projection.bias)] = projection.bias.float().numpy()
                first += len(projection.weight)
        return Matrix(matrix)

    def pack_experts(self, experts: Iterable[Expert]) -> Experts:
        pairs = [(self.pack([expert.up], expert.gate), self.pack([expert.down])) for expert in experts]
        return Experts(self._module.Experts(*zip(*pairs, strict=True)))

    def new_cache(self, kind: CacheKind, slots: int) -> Cache:
        shape = (kind.heads, slots // PANEL, 2, _panels(kind.head_dim) * PANEL, PANEL)
        return Cache(untouched(shape, self._cache_dtype))

    def cache_bytes_per_token(self, kind: CacheKind) -> int:
        return 2 * kind.heads * _panels(kind.head_dim) * PANEL * self._cache_dtype.itemsize

    def claim_thread(self) -> None:
        # PyTorch's workers spin after each parallel operation, on the cores that our kernels need, so it gets
        # none here. Its count is kept per thread, but setting it also changes the default for threads that
        # have not used torch yet; setting it back from a throwaway thread restores that default alone.
        default = torch.get_num_threads()
        torch.set_num_threads(1)
        restore = threading.Thread(target=torch.set_num_threads, args=(default,))
        restore.start()
        restore.join()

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
        self._run(self._kernels.linear, x, matrix, self._activations[activation], add_to is not None, out)
        return out

    def route(self, logits: Tensor, count: int, renormalise: bool) -> Routing:
        shape = (logits.shape[0], count)
        routing = Routing(self._empty(shape).view(torch.int32), self._empty(shape))
        self._run(self._kernels.route, logits, renormalise, *routing)
        return routing

    def experts(self, x: Tensor, experts: Experts, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
        self._run(self._kernels.experts, x, experts, self._activations[activation], *routing, add_to)
        return add_to

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        out = self._empty(x.shape)
        source, target = (x, out) if x.ndim == 3 else (x.unsqueeze(1), out.unsqueeze(1))
        self._run(self._kernels.norm, source, weight, bias, float(eps), target)
        return out

    def rotary_table(self, positions: Tensor, frequencies: Tensor, axes: Tensor) -> Tensor:
        table = self._empty((positions.shape[1], 2 * frequencies.shape[0]))
        self._run(self._kernels.rotary_table, positions, frequencies, axes, table)
        return table

    def rotate(self, x: Tensor, table: Tensor) -> None:
        self._run(self._kernels.rotate, x, table)

    def store_kv(self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None:
        self._run(self._kernels.store_kv, keys, values, batch.slots, cache)

    def paged_attention(self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int = 0) -> Tensor:
        out = self._empty(queries.shape)
        sequences = (batch.starts, batch.lengths, batch.blocks, batch.block_size)
        self._run(self._kernels.paged_attention, queries, cache, *sequences, float(scale), out)
        return out

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
        out = self._empty(queries.shape)
        self._run(self._kernels.attention, queries, keys, values, starts, float(scale), out)
        return out

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        tokens = torch.empty(logits.shape[0], dtype=torch.int64)
        self._run(self._kernels.sample, logits, settings, tokens)
        return tokens

    def capture(self, step: Callable[[], Any]) -> Callable[[], Any]:
        alive = self._recorded = [self._buffers]
        self._kernels.start_recording()
        try:
            with OnlyViews():
                result = step()
        finally:
            tape, self._recorded = self._kernels.stop_recording(), None
        return _Replay(self._kernels, tape, result, alive)

    def _empty(self, shape: Sequence[int]) -> Tensor:
        if self._recorded is not None:
            return self._buffers.take(shape)
        return torch.from_numpy(aligned(math.prod(shape)).reshape(shape))

    def _run(self, kernel: Callable[..., None], *arguments: object) -> None:
        if self._recorded is not None:
            self._recorded += [a for a in arguments if not (isinstance(a, Tensor) and self._buffers.owns(a))]
        kernel(*[a.numpy() if isinstance(a, Tensor) else a for a in arguments])


def _source(weight: Tensor) -> npt.NDArray[Any]:
    if weight.dtype == torch.bfloat16:
        return weight.contiguous().view(torch.int16).numpy()
    return (weight if weight.dtype == torch.float16 else weight.float()).contiguous().numpy()
