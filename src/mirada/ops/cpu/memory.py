"""Memory for weights, caches and activations."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.ops.memory import Headroom

_CHUNK = 64 << 20
_LINE = 64
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0)


def _map(size: int, advice: str) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(getattr(mmap, advice))
    return memory


def untouched(shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    """An array that takes memory only where it is written, in small pages."""
    return np.frombuffer(_map(math.prod(shape) * np.dtype(dtype).itemsize, "MADV_NOHUGEPAGE"), dtype).reshape(shape)


def aligned(count: int) -> npt.NDArray[np.float32]:
    """Floats that start on a cache line.

    torch asks the C library to align them. glibc then cannot fit a request into a freed block of the same
    size, and the heap grows by hundreds of megabytes over a few photos.
    """
    array = np.empty(count + _LINE // 4, np.float32)
    return array[-array.ctypes.data % _LINE // 4 :][:count]


class Arena:
    """Lays arrays end to end in huge pages: a decode step streams all weights, and small pages would slow it."""

    def __init__(self) -> None:
        self._free, self._headroom = np.empty(0, np.uint8), Headroom()

    def zeros(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._headroom.claim(size)
        if size > len(self._free):
            self._free = np.frombuffer(_map(max(size, _CHUNK), "MADV_HUGEPAGE"), np.uint8)
        array, self._free = self._free[:size], self._free[math.ceil(size / _LINE) * _LINE :]
        return array.view(dtype).reshape(shape)
