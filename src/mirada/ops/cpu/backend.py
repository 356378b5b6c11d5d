import importlib
import importlib.util
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from mirada.core.cache import CacheKind
from mirada.core.errors import SettingError
from mirada.ops.activation import Activation
from mirada.ops.cpu.memory import aligned, untouched
from mirada.ops.cpu.packing import Packer, Precision
from mirada.ops.cpu.recording import Buffers, OnlyViews
from mirada.ops.interface import Batch, Cache, Expert, Experts, Matrix, Ops, Projection, Router, Routing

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
class _Replay:
    kernels: Any
    tape: Any
    result: Any
    alive: object
    """Everything that the tape points into."""

    def __call__(self) -> Any:
        self.kernels.replay(self.tape)
        return self.result


@dataclass(frozen=True)
class _Experts:
    native: Any
    arrays: list[tuple[Any, ...]]
    """By expert."""


class CpuOps(Ops):
    """Activations are float32 between operations. At any other precision, products and the KV cache are integers."""

    device = torch.device("cpu")
    dtype = torch.float32
    most_captured_rows = 64
    most_captured_full_rows = 512

    def __init__(self, instruction_set: str, threads: int, precision: Precision) -> None:
        if instruction_set not in instruction_sets():  # which also asks the system for AMX, in this process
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
        self._buffers = Buffers()
        self._recorded: list[object] | None = None
        numbers = _DESCRIPTIONS[precision]
        self.arithmetic = f"native {_SAME_BITS_AS.get(instruction_set, instruction_set)} kernels, {numbers}"
        self.description = f"native {instruction_set} kernels, {numbers}, {threads} thread{'s' * (threads > 1)}"

    @property
    def cached_arithmetic(self) -> str:
        return self.arithmetic.replace("avx_vnni", "avx2")

    def pack(self, projections: Sequence[Projection], gate: Projection | None = None) -> Matrix:
        return self._packer.pack(projections, gate, projections[0].role).matrix

    def pack_experts(self, experts: Iterable[Expert]) -> Experts:
        pack = self._packer.pack
        pairs = [(pack([one.up], one.gate, "decoder"), pack([one.down], None, "decoder_down")) for one in experts]
        native = self._module.Experts([up.matrix for up, _ in pairs], [down.matrix for _, down in pairs])
        return Experts(_Experts(native, [up.arrays + down.arrays for up, down in pairs]))

    def expert_tensors(self, experts: Experts, index: int) -> list[Tensor]:
        return [torch.from_numpy(array) for array in cast(_Experts, experts).arrays[index]]

    def new_cache(self, kind: CacheKind, slots: int) -> Cache:
        page = self._module.page
        shape = (kind.heads, slots // page, self._module.cache_lines(kind.head_dim, self._integer), page)
        return Cache(untouched(shape, np.int32 if self._integer else np.float32))

    def cache_bytes_per_token(self, kind: CacheKind) -> int:
        return int(kind.heads * self._module.cache_lines(kind.head_dim, self._integer) * 4)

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

    def add(self, x: Tensor, to: Tensor) -> Tensor:
        self._run(self._kernels.add, x, to)
        return to

    def copy(self, x: Tensor, to: Tensor) -> Tensor:
        self._run(self._kernels.copy, x, to)
        return to

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        out = self._empty((left.shape[0], left.shape[1] + right.shape[1]))
        self.copy(left, to=out[:, : left.shape[1]])
        self.copy(right, to=out[:, left.shape[1] :])
        return out

    def route(self, logits: Tensor, router: Router, wanted: Tensor | None = None) -> Routing:
        shape = (logits.shape[0], router.picks)
        routing = Routing(self._empty(shape).view(torch.int32), self._empty(shape))
        self._run(
            self._kernels.route, logits, router.renormalise, router.sigmoid, router.bias, router.gain, wanted, *routing
        )
        return routing

    def experts(self, x: Tensor, experts: Experts, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
        native = cast(_Experts, experts).native
        self._run(self._kernels.experts, x, native, self._activations[activation], *routing, add_to)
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
        sequences = (batch.starts, batch.lengths, batch.blocks, batch.block_size, batch.causal)
        self._run(self._kernels.paged_attention, queries, cache, *sequences, float(scale), window, out)
        return out

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
        out = self._empty(queries.shape)
        self._run(self._kernels.attention, queries, keys, values, starts, float(scale), self._integer, out)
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
