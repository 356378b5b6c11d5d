"""Memory for weights, caches and activations."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.ops.memory import Headroom

_ARENA_BYTES = 64 << 20
_CACHE_LINE = 64
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0)


def _map(size: int, advice: str) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(getattr(mmap, advice))
    return memory


def untouched(shape: tuple[int, ...], dtype: npt.DTypeLike, huge_pages: bool = False) -> npt.NDArray[Any]:
    """An array that takes memory only where it is written. Huge pages suit one that is written in long runs."""
    advice = "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE"
    return np.frombuffer(_map(math.prod(shape) * np.dtype(dtype).itemsize, advice), dtype).reshape(shape)


def aligned(count: int) -> npt.NDArray[np.float32]:
    """Floats that start on a cache line.

    torch asks the C library to align them. glibc then cannot fit a request into a freed block of the same
    size, and the heap grows by hundreds of megabytes over a few photos.
    """
    array = np.empty(count + _CACHE_LINE // 4, np.float32)
    first = (-array.ctypes.data % _CACHE_LINE) // array.itemsize
    return array[first : first + count]


class Arena:
    """Lays arrays end to end in huge pages: a decode step streams all weights, and small pages would slow it."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._headroom = Headroom()

    def zeros(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._headroom.claim(size)
        if size > len(self._free):
            self._free = np.frombuffer(_map(max(size, _ARENA_BYTES), "MADV_HUGEPAGE"), np.uint8)
        array = self._free[:size]
        self._free = self._free[math.ceil(size / _CACHE_LINE) * _CACHE_LINE :]
        return array.view(dtype).reshape(shape)
