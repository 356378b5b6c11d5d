"""Readings of a card's memory, in bytes."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch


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
        with torch.cuda.device(self._device):  # Triton launches on the thread's current device
            before = torch.cuda.memory_allocated(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            work()
            torch.cuda.synchronize(self._device)
            return torch.cuda.max_memory_allocated(self._device) - before

    def release(self) -> None:
        """Hands back what PyTorch keeps for reuse, and what only a traceback or a closed engine still holds."""
        gc.collect()
        torch.cuda.empty_cache()
