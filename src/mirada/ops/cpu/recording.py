"""Records a step, so that it can be replayed without the model's Python.

Kernels are appended to a native tape, and most steps are one tape. A call of PyTorch, from `Ops.in_place`, ends the
tape and begins another.
"""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mirada.ops.cpu.memory import aligned

# These are the calls that describe a tensor, and those that usually give another view of the same memory.
_QUERIES = {"__get__", "__len__", "size", "dim", "numel", "stride", "numpy", "untyped_storage", "storage_offset"}
_VIEWS = {"__getitem__", "view", "reshape", "flatten", "unflatten", "unsqueeze", "as_strided"}
_VIEWS |= {"split", "chunk", "narrow", "unbind"}


class Buffers:
    """Outputs of recorded operations.

    A buffer is handed out again once the model code has dropped its tensor. The tape keeps the order of the
    calls, so that is as safe in a replay as it was while recording, and a step stays in a few hot buffers.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[npt.NDArray[np.float32]]] = defaultdict(list)
        self._by_address: dict[int, npt.NDArray[np.float32]] = {}

    def take(self, shape: Sequence[int]) -> Tensor:
        count = math.prod(shape)
        size = 1 << count.bit_length()
        buffer = self._free[size].pop() if self._free[size] else aligned(size)
        self._by_address[buffer.ctypes.data] = buffer
        lease = buffer[:count].reshape(shape)  # This lives as long as the tensor or any view of it.
        weakref.finalize(lease, self._free[size].append, buffer).atexit = False
        return torch.from_numpy(lease)

    def owns(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._by_address

    def without_lease(self, tensor: Tensor) -> Tensor:
        """The same memory, in a tensor that can be kept without keeping its buffer from being handed out again."""
        if not self.owns(tensor):
            return tensor
        whole = torch.from_numpy(self._by_address[_address(tensor)]).view(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@dataclass(frozen=True)
class Replay:
    calls: list[Callable[[], object]]
    result: Any
    alive: list[object]
    """Everything that the tapes point into."""

    def __call__(self) -> Any:
        for call in self.calls:
            call()
        return self.result


class Recording:
    """One step while it is recorded. Nothing is computed meanwhile."""

    def __init__(self, kernels: Any, buffers: Buffers) -> None:
        self._kernels = kernels
        self._buffers = buffers
        self._calls: list[Callable[[], object]] = []
        self._alive: list[object] = [buffers]
        self._tape_is_empty = True

    def record(self, step: Callable[[], Any]) -> Replay:
        self._kernels.start_recording()
        try:
            with OnlyViews():
                result = step()
        finally:
            self._end_tape()
        return Replay(self._calls, result, self._alive)

    def keep_alive(self, arguments: Sequence[object]) -> None:
        """For the arguments of each kernel that goes onto the tape, which holds only their addresses."""
        self._tape_is_empty = False
        for argument in arguments:
            if not (isinstance(argument, Tensor) and self._buffers.owns(argument)):
                self._alive.append(argument)

    def add_torch_call(self, function: Callable[..., object], *tensors: Tensor) -> None:
        self._end_tape()
        self._kernels.start_recording()
        arguments = [self._buffers.without_lease(tensor) for tensor in tensors]
        self._calls.append(functools.partial(function, *arguments))

    def _end_tape(self) -> None:
        tape = self._kernels.stop_recording()
        if not self._tape_is_empty:
            self._calls.append(functools.partial(self._kernels.replay, tape))
        self._tape_is_empty = True


class OnlyViews(TorchFunctionMode):
    """Refuses torch calls that compute or copy: they would run once, now, and be missing from every replay."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", repr(func))
        if name in _QUERIES or name in _VIEWS:
            result = func(*args, **(kwargs or {}))
            parts = result if isinstance(result, tuple) else (result,)
            if name in _QUERIES or all(_address(part) == _address(args[0]) for part in parts):
                return result
        raise RuntimeError(f"torch's {name} was called in a recorded step, which may only use ops and views")


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
