"""The exchange on DeepEP's kernels, through the `Buffer` class of its versions 1.2.1 to 2.1."""

import importlib
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mirada.core.config.scale import DEEP_EP
from mirada.core.errors import SettingError
from mirada.ops.interface import Routing
from mirada.ops.place import Pausable
from mirada.parallel.exchange import Arrived, Exchange
from mirada.parallel.group import Group

# These are the sizes that its kernels are compiled for, or assert on the card, where a failure says nothing of use.
NORMAL_RANKS = (2, 4, 8, 16, 24, 32, 64, 128, 144, 160)
NORMAL_WIDTHS = range(256, 8192, 256)
NORMAL_SLOTS = 128
LOW_LATENCY_WIDTHS = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)  # Version 1.2.1 lacks 3072.
LOW_LATENCY_ROWS = 1024
LOW_LATENCY_BYTES = 16 * (2**31 - 1)


def exchange_for(mode: str, group: Group, slots: int, width: int, most_rows: int) -> Exchange:
    """All ranks call it together, with the same sizes. `most_rows` is the most that one dispatches at once."""
    try:
        library = importlib.import_module("deep_ep")
    except (ImportError, OSError, AssertionError) as error:  # It asserts that it finds CUDA and NCCL.
        cause = str(error).partition("\n")[0] or type(error).__name__
        hint = "build and install it from https://github.com/deepseek-ai/DeepEP"
        raise SettingError(f"all2all_backend={mode} needs the package deep_ep ({cause}); {hint}") from None
    if mode == _Normal.mode:
        return _Normal(library, group, slots, width)
    return _LowLatency(library, group, slots, width, most_rows)


class _DeepEp(Exchange):
    mode: str
    most_picks: int

    def __init__(self, library: Any, group: Group, slots: int) -> None:
        super().__init__(group, slots)
        self._total = slots * group.count
        self._index_type = getattr(library, "topk_idx_t", torch.int64)  # After 1.2.1, it is chosen at build time.

    def _require(self, holds: bool, wanted: str, found: object, remedy: str = "use all2all_backend=auto") -> None:
        if not holds:
            raise SettingError(f"all2all_backend={self.mode} needs {wanted}, not {found}; {remedy}")

    def _checked(self, x: Tensor, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, choices and weights as DeepEP takes them: to it, -1 stands for none."""
        self._require(x.dtype == torch.bfloat16, "dtype=bfloat16", str(x.dtype).removeprefix("torch."))
        picks = routing.chosen.shape[1]
        self._require(picks <= self.most_picks, f"at most {self.most_picks} experts for a token", picks)
        chosen = routing.chosen.to(self._index_type).masked_fill(routing.chosen == self._total, -1)
        return x.contiguous(), chosen.contiguous(), routing.weights.contiguous()


class _Normal(_DeepEp):
    """A row goes to a rank once. The kernels run on DeepEP's own stream, and a dispatch waits for the ranks' counts."""

    mode = DEEP_EP[0]
    most_picks = 32

    def __init__(self, library: Any, group: Group, slots: int, width: int) -> None:
        super().__init__(library, group, slots)
        ranks = group.count
        buffer = library.Buffer
        self._require(ranks in NORMAL_RANKS, f"{_either(NORMAL_RANKS)} ranks", ranks)
        self._require(width in NORMAL_WIDTHS, "a hidden size below 8192 that 256 divides", width)
        self._require(slots <= NORMAL_SLOTS, f"at most {NORMAL_SLOTS} experts on a rank", slots)
        configs = buffer.get_dispatch_config(ranks), buffer.get_combine_config(ranks)
        nvlink = max(config.get_nvl_buffer_size_hint(2 * width, ranks) for config in configs)
        rdma = max(config.get_rdma_buffer_size_hint(2 * width, ranks) for config in configs)
        # Freeing a buffer waits for all ranks, even for a dead one. It goes with the process instead.
        self._buffer = buffer(group.handle, nvlink, rdma, num_qps_per_rank=buffer.num_sms, explicitly_destroy=True)

    def dispatch(self, x: Tensor, routing: Routing) -> Pausable[Arrived]:
        x, chosen, weights = self._checked(x, routing)
        per_rank, per_node, per_expert, in_rank, _ = self._buffer.get_dispatch_layout(chosen, self._total)
        x, chosen, weights, _, handle, event = self._buffer.dispatch(
            x,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=chosen,
            topk_weights=weights,
            async_finish=True,
        )
        yield
        event.current_stream_wait()
        return Arrived(x, Routing(chosen.int().masked_fill(chosen < 0, self._slots), weights), handle)

    def combine(self, y: Tensor, handle: Any, add_to: Tensor) -> Pausable[None]:
        total, _, event = self._buffer.combine(y.contiguous(), handle, async_finish=True)
        yield
        event.current_stream_wait()
        add_to.add_(total)


class _LowLatencyHandle(NamedTuple):
    padded: Tensor
    """[slots, room for the rows of all ranks, width]"""
    used: tuple[Tensor, ...]
    """The slot and the place of each row that arrived."""
    chosen: Tensor
    weights: Tensor
    native: Any
    """DeepEP's own handle."""


class _LowLatency(_DeepEp):
    """A row goes to each of its experts, into room that is set aside for the worst case. Its sender applies weights."""

    mode = DEEP_EP[1]
    most_picks = 11

    def __init__(self, library: Any, group: Group, slots: int, width: int, most_rows: int) -> None:
        super().__init__(library, group, slots)
        ranks = group.count
        buffer = library.Buffer
        self._require(ranks < 8 or ranks % 8 == 0, "fewer than 8 ranks or a multiple of 8", ranks)
        self._require(width in LOW_LATENCY_WIDTHS, f"a hidden size of {_either(LOW_LATENCY_WIDTHS)}", width)

        def size(rows: int) -> int:
            return int(buffer.get_low_latency_rdma_size_hint(rows, width, ranks, self._total))

        fit = next(rows for rows in range(LOW_LATENCY_ROWS, -1, -4) if size(rows) < LOW_LATENCY_BYTES)
        remedy = f"set max_num_batched_tokens to {fit} or less"
        self._require(most_rows <= fit, f"at most {fit} tokens from a rank in a step", most_rows, remedy)
        self._rows = 4 * math.ceil(most_rows / 4)
        # Its queues must have room for all rows that are under way, and only this variable sizes them.
        depth = max(int(os.environ.get("NVSHMEM_QP_DEPTH", "1024")), 2 * (self._rows + 1))
        os.environ["NVSHMEM_QP_DEPTH"] = str(depth)
        self._buffer = buffer(
            group.handle, 0, size(self._rows), low_latency_mode=True, num_qps_per_rank=slots, explicitly_destroy=True
        )
        self._pending: Callable[[], None] | None = None

    def dispatch(self, x: Tensor, routing: Routing) -> Pausable[Arrived]:
        x, chosen, weights = self._checked(x, routing)
        self._receive()
        padded, counts, handle, _, receive = self._buffer.low_latency_dispatch(
            x, chosen, self._rows, self._total, use_fp8=False, return_recv_hook=True
        )
        yield from self._pause_until(receive)
        used = (torch.arange(padded.shape[1], device=x.device) < counts[:, None]).nonzero(as_tuple=True)
        own = used[0].int()[:, None]
        alone = Routing(own, torch.ones_like(own, dtype=torch.float32))
        return Arrived(padded[used], alone, _LowLatencyHandle(padded, used, chosen, weights, handle))

    def combine(self, y: Tensor, handle: _LowLatencyHandle, add_to: Tensor) -> Pausable[None]:
        handle.padded[handle.used] = y
        self._receive()
        total, _, receive = self._buffer.low_latency_combine(
            handle.padded, handle.chosen, handle.weights, handle.native, return_recv_hook=True
        )
        yield from self._pause_until(receive)
        add_to.add_(total)

    def _pause_until(self, receive: Callable[[], None]) -> Pausable[None]:
        self._pending = receive
        yield
        if self._pending is receive:
            self._receive()

    def _receive(self) -> None:
        """It must also run before each send, which wipes the signals of the last one, even of the other half's."""
        receive = self._pending
        self._pending = None
        if receive:
            receive()


def _either(numbers: tuple[int, ...]) -> str:
    return f"{', '.join(map(str, numbers[:-1]))} or {numbers[-1]}"
