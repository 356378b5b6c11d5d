"""PyTorch's own format, which older models and some draft heads have. Only tensors are read from it, never code."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from mirada.checkpoint.formats.base import TensorFile
from mirada.checkpoint.hub import remedy
from mirada.core.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor


class TorchFile(TensorFile):
    usual_name = "pytorch_model.bin"

    def __init__(self, path: Path) -> None:
        import torch

        try:
            loaded = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle raises a dozen kinds.
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise CheckpointError(f"{path.name} does not fit in the free memory, or is damaged") from None
            raise CheckpointError(f"{path.name} is damaged, or holds more than tensors{remedy(path)}") from None
        if not isinstance(loaded, dict) or not all(_is_plain(name, tensor) for name, tensor in loaded.items()):
            raise CheckpointError(f"{path.name} is not a dict of tensors")
        self._tensors: dict[str, Tensor] = loaded

    def names(self) -> list[str]:
        return list(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def read(self, name: str, *part: int | slice) -> Tensor:
        tensor = self._tensors[name].detach()
        return tensor[part].contiguous() if part else tensor


def _is_plain(name: object, tensor: object) -> bool:
    import torch

    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_meta
