"""The operations that models are written in. Each back end implements all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, NewType

import torch
from torch import Tensor

from mirada.checkpoint.codes import Fp8
from mirada.core.cache import CacheKind, SlidingCache
from mirada.ops.activation import Activation
from mirada.ops.memory import CardMemory

Role = Literal["tower", "tower_out", "decoder", "decoder_down", "vocabulary"]
"""Where a matrix stands, which says how much precision it can spare. One without a role spares none."""
Matrix = NewType("Matrix", object)
"""A packed weight. Only the back end that made it can read it."""
Experts = NewType("Experts", object)
"""The packed weights of a layer's experts."""
Cache = NewType("Cache", object)
"""One layer's keys and values, in the layout of the back end that made it."""
Capture = Callable[[Callable[[], Any]], Callable[[], Any]]


@dataclass(frozen=True)
class Batch:
    """Where the rows of a step belong. A sequence may have no rows."""

    positions: Tensor
    """[axes, rows] float32"""
    slots: Tensor
    """[rows] int32: block * block_size + place in the block."""
    starts: Tensor
    """[sequences + 1] int32: each sequence's first row."""
    lengths: Tensor
    """[sequences] int32: a sequence's tokens, its rows of this step included."""
    blocks: Tensor
    """[sequences, most blocks] int32"""
    block_size: int
    token_ids: Tensor | None = None
    """[rows] int32"""
    indices: Tensor | None = None
    """[rows] int32: each row's place in its sequence. Only beside `cross`."""
    causal: bool = True
    """If not, the rows are none of the `lengths` tokens, and see them all."""
    sliding: "Batch | None" = None
    """The same rows in the blocks of sliding layers, if those have their own. Outside the window they are stale."""
    cross: "Batch | None" = None
    """The same rows, facing the blocks of their sequences' contexts."""

    def of(self, kind: CacheKind) -> "Batch":
        """Where a layer with this cache keeps the rows' keys and values."""
        return self.sliding if self.sliding and isinstance(kind, SlidingCache) else self


class Grid(NamedTuple):
    """The values that 4-bit weights lie on: floor + step * code, for codes 0 to 15."""

    steps: Tensor
    """[outputs, inputs / group] float32"""
    floors: Tensor
    """[outputs, inputs / group] float32"""
    group: int


@dataclass(frozen=True)
class Projection:
    """A linear map as a checkpoint stores it."""

    stored: Tensor | Fp8
    """[outputs, inputs]. A back end that multiplies in FP8 reads this, and nothing is dequantised."""
    bias: Tensor | None = None
    grid: Grid | None = None
    role: Role | None = None

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], in a floating-point type of 16 bits or more."""
        return self.stored.values if isinstance(self.stored, Fp8) else self.stored

    def rows(self, index: Tensor) -> "Projection":
        """These outputs, in this order."""
        grid = self.grid and Grid(self.grid.steps[index], self.grid.floors[index], self.grid.group)
        return Projection(self.stored[index], None if self.bias is None else self.bias[index], grid, self.role)


class NormWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float


class Expert(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


class Router(NamedTuple):
    """How a row's logits choose its experts."""

    picks: int
    renormalise: bool
    """Whether the chosen scores are made to add up to 1."""
    sigmoid: bool = False
    """Of each logit, or else a softmax of them all, gives the scores."""
    bias: Tensor | None = None
    """[experts] float32: added to the scores for the choice, but not to the weights."""
    gain: float = 1.0
    """On the weights, at the end."""


class Routing(NamedTuple):
    chosen: Tensor
    """[rows, experts per row] int32. The number of experts stands for none."""
    weights: Tensor
    """[rows, experts per row] float32"""


class Compilation(ABC):
    """One that goes on beside the steps."""

    @abstractmethod
    def poll(self, idle: bool) -> Callable[..., Tensor] | None:
        """Between steps, on their thread. Gives the compiled function once, or never if compiling fails."""

    @abstractmethod
    def cancel(self) -> None:
        """From any thread."""


class Ops(ABC):
    """Activations have `dtype` and live on `device`. Indices are int32."""

    device: torch.device
    dtype: torch.dtype
    arithmetic: str
    """Back ends that agree in this give the same results."""
    description: str

    @property
    def cached_arithmetic(self) -> str:
        """How a disk cache's entries name it. This is part of their format: another name would lose them."""
        return self.arithmetic

    # ---- Loading

    @abstractmethod
    def pack(self, projections: Sequence[Projection], gate: Projection | None = None) -> Matrix:
        """One matrix whose outputs are those of `projections`, side by side, optionally with a gate of that size."""

    @abstractmethod
    def pack_experts(self, experts: Iterable[Expert]) -> Experts:
        """Takes them one at a time, so that a layer is never in memory twice."""

    @abstractmethod
    def expert_tensors(self, experts: Experts, index: int) -> list[Tensor]:
        """Contiguous views of all that holds one expert. Copying another's into them makes it that expert."""

    def constant(self, values: Tensor) -> Tensor:
        """Values as the operations take them: norm weights, tables to add, inputs."""
        return values.to(self.device, self.dtype).contiguous()

    @abstractmethod
    def new_cache(self, kind: CacheKind, slots: int) -> Cache:
        """Room for `slots` tokens, a multiple of 16. In main memory, a page is touched only when written."""

    @abstractmethod
    def cache_bytes_per_token(self, kind: CacheKind) -> int: ...

    @cached_property
    def memory(self) -> CardMemory | None:
        """None where the device has only the main memory."""
        return CardMemory(self.device) if self.device.type == "cuda" else None

    def claim_thread(self) -> None:  # noqa: B027
        """Called once, on the thread that will run the steps."""

    def set_skipping(self, skipping: bool) -> None:  # noqa: B027
        """From any thread. While it is on, operations may return early and leave nonsense, also the one under way."""

    # ---- Computing

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """[rows] -> [rows, inputs]: the weights of these outputs."""

    @abstractmethod
    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        """[rows, inputs] -> [rows, outputs]: activation(x W + b), or activation(gate(x)) * (x W + b).

        With `add_to`, the result is added to that tensor in place, and it is returned.
        """

    def add(self, x: Tensor, to: Tensor) -> Tensor:
        """[rows, width] each, in place."""
        return to.add_(x)

    def copy(self, x: Tensor, to: Tensor) -> Tensor:
        """[rows, width] each."""
        return to.copy_(x)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        """[rows, a], [rows, b] -> [rows, a + b]"""
        return torch.cat([left, right], dim=1)

    @abstractmethod
    def route(self, logits: Tensor, router: Router, wanted: Tensor | None = None) -> Routing:
        """From [rows, experts]. A row whose entry in `wanted`, [rows, 1], is 0 gets no expert and no weight."""

    @abstractmethod
    def experts(self, x: Tensor, experts: Experts, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
        """Adds to each row of `add_to`, in place, the weighted outputs of its experts for that row of x."""

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """Over the last axis of [rows, width] or [rows, heads, dim]: a layer norm with a bias, else an RMS norm."""

    @abstractmethod
    def rotary_table(self, positions: Tensor, frequencies: Tensor, axes: Tensor) -> Tensor:
        """[axes, rows], [n], [n] -> [rows, 2n] float32: cosines, then sines, of positions[axes[i]] * frequencies[i]."""

    @abstractmethod
    def rotate(self, x: Tensor, table: Tensor) -> None:
        """Turns channels i and n + i of each head of [rows, heads, dim], in place."""

    @abstractmethod
    def store_kv(self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None:
        """Writes [rows, kv heads, dim] to the batch's slots."""

    @abstractmethod
    def paged_attention(self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int = 0) -> Tensor:
        """[rows, heads, dim] -> the same: attention over the stored keys and values.

        With a `window`, a row sees only that many of the latest tokens, its own included.
        """

    @abstractmethod
    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
        """[rows, heads, dim] -> the same: each row attends to its whole segment, starts[s] to starts[s + 1]."""

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """[rows, vocabulary] float32 -> [rows] int64.

        A row of `settings` (float64) is temperature, top_k, top_p, min_p and a uniform number in [0, 1).
        top_p applies to what min_p and top_k leave, and tokens that tie with a kept one are kept. The number
        picks a token from the cumulative distribution in order of id.
        """

    # ---- Runs of those, which a back end may fuse

    def add_and_norm(self, x: Tensor, matrix: Matrix, add_to: Tensor, norm: NormWeights) -> Tensor:
        """Adds x W + b to `add_to` in place, and returns the norm of the sum."""
        return self.norm(self.linear(x, matrix, add_to=add_to), *norm)

    def rotary_attention(self, qkv: Sequence[Tensor], table: Tensor | None, starts: Tensor, scale: float) -> Tensor:
        """`attention`, with queries and keys turned first if there is a `table`. It may overwrite `qkv`."""
        queries, keys, values = qkv
        if table is not None:
            self.rotate(queries, table)
            self.rotate(keys, table)
        return self.attention(queries, keys, values, starts, scale)

    def prepare_attention(
        self, qkv: Sequence[Tensor], norms: Sequence[NormWeights], table: Tensor, cache: Cache, batch: Batch
    ) -> Tensor:
        """Normalises queries and keys if there are `norms`, turns both, and stores keys and values. Returns the
        queries, and may overwrite `qkv`."""
        queries, keys, values = qkv
        if norms:
            queries, keys = self.norm(queries, *norms[0]), self.norm(keys, *norms[1])
        self.rotate(queries, table)
        self.rotate(keys, table)
        self.store_kv(keys, values, cache, batch)
        return queries

    # ---- Replaying

    most_captured_rows = 0
    """Steps of up to this many rows are worth capturing."""
    most_captured_full_rows = 0
    """So is the largest step that the budgets allow, if it has no more rows than this."""
    captures_any_work = False
    """Whether a captured step may also hold torch calls, and rows of padding: those past the last of `Batch.starts`,
    with slot -1. Such a step is run once while it is captured, so inputs that it changes must be filled after that."""

    def capture(self, step: Callable[[], Any]) -> Callable[[], Any]:
        """A faster way to call `step`, which must compute with these operations alone, from buffers that stay.

        Its result is valid until the next call of anything captured.
        """
        return step

    def separate_capture(self) -> Capture:
        """With `captures_any_work`: a `capture` whose results only its own replays overwrite.

        A step returns a tensor or a sequence of them.
        """
        return self.capture

    compiles = False

    def compile(self, function: Callable[..., Tensor], example: Sequence[Any]) -> Compilation:
        """With `compiles`: starts on `function(ops, *example)`, for any length of the tensors' first axes.

        The compiled function takes the arguments after `ops`.
        """
        raise NotImplementedError

    # ---- Working beside the device

    steps_ahead = 0
    """1 if operations return before they are done, so that the next step is worth launching meanwhile."""

    def upload(self, values: Tensor, into: Tensor | None = None) -> Tensor:
        """`values` on the device, without waiting for the work that is queued there. It may be `values` itself."""
        return values.to(self.device) if into is None else into.copy_(values)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Starts to copy them to main memory. The result waits for that, and for all the work before it."""
        copies = [tensor.cpu() for tensor in tensors]
        return lambda: copies
