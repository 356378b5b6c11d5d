"""How much memory is left, in bytes, and how running out of it shows."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch

from mirada.core.utils.machine import free_memory

LOOK_EVERY = 32 << 20
LEAST_FREE = 128 << 20


def is_shortage(error: BaseException | None) -> bool:
    """Whether an allocation failed. The kernels raise MemoryError, a mapping OSError, and torch RuntimeError."""
    plain = isinstance(error, OSError | RuntimeError) and ("allocate memory" in str(error) or "bad_alloc" in str(error))
    return plain or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Headroom:
    """Linux grants main memory that it does not have, and kills the process that then touches it. This asks first."""

    def __init__(self) -> None:
        self._unchecked = 0

    def claim(self, size: int) -> None:
        self._unchecked += size
        if self._unchecked >= LOOK_EVERY:
            self._unchecked = 0
            if free_memory() < size + LEAST_FREE:
                raise MemoryError


class Reading(NamedTuple):
    total: int
    free: int
    held: int
    """By the tensors made since the first reading, so that another model in this process does not count."""


class CardMemory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held_before: int | None = None

    def read(self) -> Reading:
        self.release()
        free, total = torch.cuda.mem_get_info(self._device)
        held = torch.cuda.memory_allocated(self._device)
        if self._held_before is None:
            self._held_before = held
        return Reading(total, free, max(0, held - self._held_before))

    def peak(self, work: Callable[[], object]) -> int:
        """The most that `work` holds at once."""
        with torch.cuda.device(self._device):  # Triton launches on the thread's current device.
            before = torch.cuda.memory_allocated(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            work()
            torch.cuda.synchronize(self._device)
            return torch.cuda.max_memory_allocated(self._device) - before

    def release(self) -> None:
        """Hands back what PyTorch keeps for reuse, and what only a traceback or a closed engine still holds."""
        gc.collect()
        torch.cuda.empty_cache()
