"""PyTorch's own format, which older models and some draft heads have. Only tensors are read from it, never code."""

import pickle
from pathlib import Path

import torch
from torch import Tensor

from mirada.core.errors import CheckpointError


class TorchFile:
    """As a `SafetensorsFile`."""

    def __init__(self, path: Path) -> None:
        try:
            self._tensors = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError, ValueError):
            raise CheckpointError(f"{path.name} is damaged, or holds more than tensors") from None
        if not isinstance(self._tensors, dict) or not all(isinstance(one, Tensor) for one in self._tensors.values()):
            raise CheckpointError(f"{path.name} is not a dict of tensors")

    def keys(self) -> list[str]:
        return list(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def read(self, name: str, *part: int | slice) -> Tensor:
        tensor: Tensor = self._tensors[name].detach()
        return tensor[part].contiguous() if part else tensor
