"""The operations that models are written in. Each back end implements all of them."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, NewType, cast

import torch
from torch import Tensor

from mirada.checkpoint.formats.codes import AnyMatrix
from mirada.ops.activation import Activation
from mirada.ops.low_rank import LowRanks, LowRankSizes, Origin, PlainLowRanks
from mirada.ops.memory import CardMemory
from mirada.ops.replay import Replays
from mirada.scheduler.caches.base import CacheKind

Role = Literal["tower", "tower_out", "decoder", "decoder_value", "decoder_down", "embedding", "vocabulary"]
"""Where a matrix stands, which says how much precision it can spare. One without a role spares none. An embedding is a
vocabulary that is only looked up."""
Matrix = NewType("Matrix", object)
"""A packed weight. Only the back end that made it can read it."""
Experts = NewType("Experts", object)
"""The packed weights of a layer's experts."""
Cache = NewType("Cache", object)
"""One layer's keys and values, in the layout of the back end that made it."""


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
    """[rows] int32: each row's place in its sequence."""
    ahead: Tensor | None = None
    """[rows] int32, if the model has spans: how many later rows are in the same one as each row."""
    causal: bool = True
    """If not, the rows are none of the `lengths` tokens, and see them all."""
    recurrent: bool = False
    """If so, `blocks` and `slots` name whole states, as `Ops.gated_delta_net` explains."""
    groups: Mapping[str, "Batch"] = field(default_factory=dict)
    """By `CacheKind.group_name`: the same rows in the blocks of each cache group but the first."""

    def of(self, kind: CacheKind) -> "Batch":
        """The rows as a layer with this cache sees them."""
        return self.groups.get(kind.group_name, self)


@dataclass(frozen=True)
class Projection:
    """A linear map as a checkpoint stores it."""

    stored: AnyMatrix
    """[outputs, inputs]. A back end that multiplies the codes reads this, and nothing is dequantised."""
    bias: Tensor | None = None
    role: Role | None = None
    origin: Origin | None = None
    """Only if adapters are enabled. Code that rearranges or scales the weight by itself must drop it."""

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], in a floating-point type of 16 bits or more."""
        return self.stored if isinstance(self.stored, Tensor) else self.stored.values

    def rows(self, index: Tensor) -> "Projection":
        """These outputs, in this order."""
        bias = None if self.bias is None else self.bias[index]
        origin = self.origin and self.origin._replace(rows=self.origin.rows[index])
        return replace(self, stored=self.stored[index], bias=bias, origin=origin)

    def scaled(self, factor: Tensor) -> "Projection":
        """With all outputs multiplied by a float32 scalar. Quantised weights keep their codes."""
        bias = None if self.bias is None else self.bias * factor
        stored = self.stored.float() * factor if isinstance(self.stored, Tensor) else self.stored.scaled(factor)
        return replace(self, stored=stored, bias=bias, origin=None)


class NormWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float


class Bounds(NamedTuple):
    """What a product's inputs and outputs are clamped to."""

    input_min: float = -math.inf
    input_max: float = math.inf
    output_min: float = -math.inf
    output_max: float = math.inf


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


class DeltaNetWeights(NamedTuple):
    """What Gated DeltaNet has besides its projections. The tensors are float32, contiguous and on the device."""

    convolution: Tensor
    """[taps, channels]. The last tap multiplies the token itself."""
    decay_rates: Tensor
    """[value heads], positive."""
    step_bias: Tensor
    """[value heads]"""
    norm: Tensor
    """[value dim]: the gain of the RMS norm on each head's output."""
    eps: float
    key_heads: int
    """Each has the query and the key of a run of value heads."""
    key_dim: int

    @property
    def matrices_shape(self) -> tuple[int, int, int]:
        """Value heads, key dim and value dim."""
        return len(self.decay_rates), self.key_dim, len(self.norm)

    @property
    def state_size(self) -> int:
        """The floats in one state: its matrices, then the last taps - 1 rows of `qkv`, the oldest first."""
        taps, channels = self.convolution.shape
        return math.prod(self.matrices_shape) + (taps - 1) * channels


class DeltaNetInputs(NamedTuple):
    """A token's projections. Each may be some columns of a wider tensor."""

    qkv: Tensor
    """[rows, channels]: the heads of the queries, then of the keys, then of the values."""
    gate: Tensor
    """[rows, value heads * value dim]"""
    beta: Tensor
    """[rows, value heads]: its sigmoid is how strongly the token is written."""
    step: Tensor
    """[rows, value heads]: the matrix is first multiplied by exp(-decay rate * softplus(step + step bias))."""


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

    def pack_float32(self, weight: Tensor) -> Matrix:
        """[outputs, inputs] -> a matrix that is never rounded, whatever the back end's precision."""
        return Matrix(weight.to(self.device, torch.float32))

    @abstractmethod
    def pack_experts(self, experts: Iterable[Expert]) -> Experts:
        """Takes them one at a time, so that a layer is never in memory twice."""

    @abstractmethod
    def expert_tensors(self, experts: Experts, index: int) -> list[Tensor]:
        """Contiguous views of all that holds one expert. Copying another's into them makes it that expert."""

    def new_low_ranks(self, sizes: LowRankSizes) -> LowRanks:
        """Room for adapters' updates to one product."""
        return PlainLowRanks(sizes, self.device)

    def constant(self, values: Tensor) -> Tensor:
        """Values as the operations take them: norm weights, tables to add, inputs."""
        return values.to(self.device, self.dtype).contiguous()

    @abstractmethod
    def new_cache(self, kind: CacheKind, slots: int) -> Cache:
        """Room for `slots` tokens, a multiple of 16. In main memory, a page is touched only when written.

        That of a `RecurrentCache` is a tensor on every back end, [slots, state size] float32, with any number of slots.
        """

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

    def linear_float32(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[rows, inputs] -> [rows, outputs] float32: x W, for a matrix from `pack_float32`."""
        return torch.nn.functional.linear(x.float(), cast(Tensor, matrix))

    @abstractmethod
    def route(self, logits: Tensor, router: Router, wanted: Tensor | None = None) -> Routing:
        """From [rows, experts]. A row whose entry in `wanted`, [rows, 1], is 0 gets no expert and no weight."""

    @abstractmethod
    def experts(self, x: Tensor, experts: Experts, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
        """Adds to each row of `add_to`, in place, the weighted outputs of its experts for that row of x."""

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """Over the last axis of [rows, width] or [rows, heads, dim]: a layer norm with a bias, else an RMS norm.

        An RMS norm's weight may be float32 though x is not, and then only the result is rounded.
        """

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
    def paged_attention(
        self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int = 0, ahead: Tensor | None = None
    ) -> Tensor:
        """[rows, heads, dim] -> the same: attention over the stored keys and values.

        With a `window`, a row sees only that many of the latest tokens, its own included. With `ahead`, [rows] int32, a
        row also sees so many of the rows after it. These are of its own sequence, and no row sees less far than the
        one before it.
        """

    @abstractmethod
    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
        """[rows, heads, dim] -> the same: each row attends to its whole segment, starts[s] to starts[s + 1]."""

    @abstractmethod
    def gated_delta_net(self, inputs: DeltaNetInputs, weights: DeltaNetWeights, cache: Cache, batch: Batch) -> Tensor:
        """-> [rows, value heads * value dim]: the causal convolution, the gated delta rule and the gated norm.

        The cache has one float32 state in each slot. Sequence s goes on from the state in slot `batch.blocks[s, 0]`,
        or from zeros if that is negative. The state after row r is kept in slot `batch.slots[r]`, unless that is
        negative. A sequence may write the slot that it reads, but none that another sequence of the step uses.
        """

    @abstractmethod
    def local_attention(self, queries: Tensor, keys: Tensor, values: Tensor, relative: Tensor, cap: float) -> Tensor:
        """[rows, heads, dim] -> the same, for the rows of one clip. `relative` is [window, heads, dim].

        Row i sees row i - d for each d below the window, with the score queries[i] . (keys[i - d] + relative[d]),
        soft-capped at `cap`.
        """

    @abstractmethod
    def causal_convolution(self, x: Tensor, taps: Tensor) -> Tensor:
        """[rows, width], [taps, width] -> [rows, width], each channel on its own, for the rows of one clip.

        The last tap weighs the row itself, and there are zeros before the first row.
        """

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """[rows, vocabulary] float32 -> [rows] int64.

        A row of `settings` (float64) is temperature, top_k, top_p, min_p and a uniform number in [0, 1).
        top_p applies to what min_p and top_k leave, and tokens that tie with a kept one are kept. The number
        picks a token from the cumulative distribution in order of id.
        """

    # ---- Element-wise operations

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor for an operation to fill. `dtype` is that of the activations, or else int32 or float32."""
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def in_place(self, function: Callable[..., object], x: Tensor, *others: Tensor) -> Tensor:
        """Calls `function(x, *others)`, which is plain PyTorch that changes x, and returns x.

        This is how arithmetic that has no kernel gets into a step: every replay does that work again. So whatever
        varies between steps must be among the arguments, and the function must not read a value on the host.
        """
        function(x, *others)
        return x

    def zeros(self, *shape: int) -> Tensor:
        return self.in_place(Tensor.zero_, self.empty(*shape))

    def add(self, x: Tensor, to: Tensor) -> Tensor:
        """[rows, width] each, in place."""
        return to.add_(x)

    def copy(self, x: Tensor, to: Tensor) -> Tensor:
        """[rows, width] each."""
        return to.copy_(x)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        """[rows, a], [rows, b] -> [rows, a + b]"""
        return torch.cat([left, right], dim=1)

    def multiply(self, x: Tensor, by: Tensor) -> Tensor:
        """[rows, width] times [rows, width] or [width], in place."""
        return self.in_place(Tensor.mul_, x, by)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """[rows, width], in place."""
        return self.in_place(lambda x: x.mul_(factor), x)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        """[rows, width], in place."""
        return self.in_place(lambda x: x.clamp_(low, high), x)

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """[rows, width], in place."""

    @abstractmethod
    def multiply_activated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        """[rows, width] times the activation of `gate`, which is [rows, width] or [rows, 1], in place."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap), in float32. It may overwrite x."""
        wide = x if x.dtype == torch.float32 else x.float()
        return self.in_place(lambda x: x.div_(cap).tanh_().mul_(cap), wide)

    # ---- Runs of those, which a back end may fuse

    def add_and_norm(self, x: Tensor, matrix: Matrix, add_to: Tensor, norm: NormWeights) -> Tensor:
        """Adds x W + b to `add_to` in place, and returns the norm of the sum."""
        return self.norm(self.linear(x, matrix, add_to=add_to), *norm)

    def add_norm(self, x: Tensor, norm: NormWeights, to: Tensor, factor: float = 1.0) -> Tensor:
        """Makes `to` (to + norm(x)) * factor, in place. Both are [rows, width]."""
        self.add(self.norm(x, *norm), to)
        return to if factor == 1 else self.scale(to, factor)

    def clamped_linear(
        self,
        x: Tensor,
        matrix: Matrix,
        bounds: Bounds,
        activation: Activation | None = None,
        multiply_into: Tensor | None = None,
    ) -> Tensor:
        """[rows, inputs] -> [rows, outputs]: activation(clamp(clamp(x) W + b)), for a matrix without a gate.

        With `multiply_into`, that tensor is multiplied by the result in place, and it is returned. x stays as it is.
        """
        return self.clamped_product(x, lambda x: self.linear(x, matrix), bounds, activation, multiply_into)

    def clamped_product(
        self,
        x: Tensor,
        product: Callable[[Tensor], Tensor],
        bounds: Bounds,
        activation: Activation | None,
        multiply_into: Tensor | None,
    ) -> Tensor:
        """`clamped_linear` around any product, such as one that an adapter updates."""
        if bounds == Bounds():
            y = product(x)
        else:
            inputs = self.clamp(self.copy(x, to=self.empty(*x.shape)), bounds.input_min, bounds.input_max)
            y = self.clamp(product(inputs), bounds.output_min, bounds.output_max)
        if activation is None:
            return y if multiply_into is None else self.multiply(multiply_into, y)
        if multiply_into is None:
            return self.activate(y, activation)
        return self.multiply_activated(multiply_into, y, activation)

    def average_rows(self, x: Tensor, count: int) -> Tensor:
        """[rows, width] -> [rows / count, width]: the mean of each run of `count` rows."""
        runs = x.unflatten(0, (-1, count))
        return self.in_place(lambda out, runs: out.copy_(runs.mean(dim=1)), self.empty(len(runs), x.shape[1]), runs)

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
            queries = self.norm(queries, *norms[0])
            keys = self.norm(keys, *norms[1])
        self.rotate(queries, table)
        self.rotate(keys, table)
        self.store_kv(keys, values, cache, batch)
        return queries

    # ---- Replaying

    eager = False
    """If so, nothing is replayed."""
    warms_up = False
    """Whether a first run is slow or may fail, so that it is worth making one before the first request."""

    def decoder_replays(self, step_rows: int) -> Replays:
        """For a decoder's steps, the largest of which has `step_rows` rows."""
        return Replays()

    def tower_replays(self) -> Replays:
        """For a tower's blocks, by the number of patches. If it replays any, it is flexible."""
        return Replays()

    def checking(self) -> contextlib.AbstractContextManager[None]:
        """Around the work at start. A back end that cannot know the device beforehand tests itself meanwhile."""
        return contextlib.nullcontext()

    # ---- Working beside the device

    steps_ahead = 0
    """1 if operations return before they are done, so that the next step is worth launching meanwhile."""

    def keep_pace(self) -> None:  # noqa: B027
        """Waits for the work that was queued before the last call of this.

        Called between layers, it makes the host's clock follow the device, which still always has work.
        """

    def upload(self, values: Tensor, into: Tensor | None = None) -> Tensor:
        """`values` on the device, without waiting for the work that is queued there. It may be `values` itself."""
        return values.to(self.device) if into is None else into.copy_(values)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Starts to copy them to main memory. The result waits for that, and for all the work before it."""
        copies = [tensor.cpu() for tensor in tensors]
        return lambda: copies
