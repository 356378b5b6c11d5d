"""Runs transformers' modules on the native kernels, and a slice of time at a time."""

import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mirada.ops.activation import Activation
from mirada.ops.cpu import CpuOps
from mirada.ops.interface import Ops
from mirada.runner.encoder import SLICE_SECONDS

T = TypeVar("T")

_HEAVY = {"scaled_dot_product_attention", "conv1d", "conv2d", "conv3d", "matmul", "bmm", "einsum", "softmax"}
_LARGE = 1 << 16  # For fewer elements than this, neither a kernel nor a second thread is worth its call.


class NativeKernels(TorchFunctionMode):
    """Within it, those of PyTorch's functions for which the CPU has a kernel go to that kernel.

    It sees the calls themselves, so it serves any module, whichever library that is from. The products are not among
    them: a `Weight` sees to those.
    """

    def __init__(self, ops: Ops, threads: int | None = None, pause: Callable[[], None] = lambda: None) -> None:
        """`pause` is called before each product.

        PyTorch works alone in a thread that `ops` has claimed. Heavy work without a kernel gets so many `threads`.
        """
        super().__init__()
        self._ops = ops
        self._threads = threads
        self._pause = pause
        self._kernels: dict[Any, Callable[..., Tensor | None]] = {
            F.scaled_dot_product_attention: self._attention,
            F.layer_norm: self._layer_norm,
            Tensor.add: self._add,
            F.gelu: self._gelu,
            F.silu: self._silu,
        }

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_heavy = func.__name__ in _HEAVY
        if is_heavy or func is F.linear:
            self._pause()
        kernel = self._kernels.get(func)
        if not ((kernel or is_heavy) and isinstance(self._ops, CpuOps) and any(map(_is_large, args))):
            return func(*args, **kwargs)
        result = kernel(*args, **kwargs) if kernel else None
        if result is not None:
            return result
        if self._threads is None:
            return func(*args, **kwargs)
        torch.set_num_threads(self._threads)
        try:
            return func(*args, **kwargs)
        finally:
            self._ops.claim_thread()

    # Each of these gives None for a case that its kernel lacks.

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """[batch, heads, tokens, dim] each."""
        if is_causal or dropout_p or query.ndim != 4 or not query.shape == key.shape == value.shape:
            return None
        if attn_mask is not None and not (attn_mask.all() if attn_mask.dtype == torch.bool else not attn_mask.any()):
            return None
        batch, heads, tokens, dim = query.shape
        q, k, v = (x.transpose(1, 2).reshape(-1, heads, dim).contiguous() for x in (query, key, value))
        starts = torch.arange(batch + 1, dtype=torch.int32) * tokens
        mixed = self._ops.attention(q, k, v, starts, dim**-0.5 if scale is None else scale)
        return mixed.view(batch, tokens, heads, dim).transpose(1, 2)

    def _layer_norm(
        self,
        x: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if weight is None or bias is None or weight.ndim != 1:
            return None
        return self._ops.norm(_as_rows(x), weight, bias, eps).view(x.shape)

    def _add(self, x: Tensor, other: Any, alpha: float = 1) -> Tensor | None:
        """A tower's residual stream often starts transposed, and PyTorch would keep it so, which slows every layer."""
        if alpha != 1 or not (_is_large(other) and _is_large(x) and x.ndim == 3 and x.shape == other.shape):
            return None
        if not other.is_contiguous():
            return None
        return self._ops.add(_as_rows(x), to=self._copied(other)).view(x.shape)

    def _gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self._activated(x, "gelu" if approximate == "none" else "gelu_tanh")

    def _silu(self, x: Tensor, inplace: bool = False) -> Tensor | None:
        return None if inplace else self._activated(x, "silu")

    def _activated(self, x: Tensor, activation: Activation) -> Tensor:
        return self._ops.activate(self._copied(x), activation).view(x.shape)

    def _copied(self, x: Tensor) -> Tensor:
        """As [rows, width]."""
        rows = _as_rows(x)
        return self._ops.copy(rows, to=self._ops.empty(*rows.shape))


def _is_large(x: Any) -> bool:
    return type(x) is Tensor and x.dtype == torch.float32 and x.numel() >= _LARGE


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


class _Dropped(BaseException):
    """It ends work that nobody wants any more. No module catches it."""


def in_slices(work: Callable[[Callable[[], None]], T]) -> Generator[None, None, T]:
    """Makes a generator of `work`, which yields where `work` calls the function that it is given.

    A module's forward pass cannot yield, so it runs in a thread. That thread and the caller take strict turns.
    """
    resumed = threading.Semaphore(0)
    paused = threading.Semaphore(0)
    outcome: Future[T] = Future()
    is_dropped = False
    deadline = time.monotonic() + SLICE_SECONDS

    def pause() -> None:
        nonlocal deadline
        if time.monotonic() < deadline:
            return
        paused.release()
        resumed.acquire()
        if is_dropped:
            raise _Dropped
        deadline = time.monotonic() + SLICE_SECONDS

    def run() -> None:
        try:
            outcome.set_result(work(pause))
        except _Dropped:
            pass
        except BaseException as error:
            outcome.set_exception(error)
        paused.release()

    threading.Thread(target=run, name="mirada-encoder", daemon=True).start()
    paused.acquire()
    while not outcome.done():
        try:
            yield
        except GeneratorExit:
            is_dropped = True
            raise
        finally:
            if not sys.is_finalizing():  # By then the thread can no longer run.
                resumed.release()
                paused.acquire()
    return outcome.result()
