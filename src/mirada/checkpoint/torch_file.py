"""PyTorch's own format, which older models and some draft heads have. Only tensors are read from it, never code."""

from pathlib import Path

import torch
from torch import Tensor

from mirada.checkpoint.hub import remedy
from mirada.core.errors import CheckpointError


def _is_plain(entry: tuple[object, object]) -> bool:
    name, tensor = entry
    return (
        isinstance(name, str) and isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta
    )


class TorchFile:
    """As a `SafetensorsFile`."""

    def __init__(self, path: Path) -> None:
        try:
            self._tensors = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle raises a dozen kinds
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise CheckpointError(f"{path.name} does not fit in the free memory, or is damaged") from None
            raise CheckpointError(f"{path.name} is damaged, or holds more than tensors{remedy(path)}") from None
        if not isinstance(self._tensors, dict) or not all(map(_is_plain, self._tensors.items())):
            raise CheckpointError(f"{path.name} is not a dict of tensors")

    def keys(self) -> list[str]:
        return list(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def read(self, name: str, *part: int | slice) -> Tensor:
        tensor: Tensor = self._tensors[name].detach()
        return tensor[part].contiguous() if part else tensor
