"""What a recorded step needs besides its tape: buffers that stay, and a guard against work that is not on it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mirada.ops.cpu.memory import aligned

# Calls that describe a tensor, and calls that usually give another view of the same memory.
_QUERIES = {"__get__", "__len__", "size", "dim", "numel", "stride", "numpy", "untyped_storage"}
_VIEWS = {"__getitem__", "view", "reshape", "flatten", "unflatten", "split", "chunk", "narrow", "unsqueeze"}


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
        lease = buffer[:count].reshape(shape)  # lives as long as the tensor or any view of it
        weakref.finalize(lease, self._free[size].append, buffer).atexit = False
        return torch.from_numpy(lease)

    def owns(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._by_address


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
