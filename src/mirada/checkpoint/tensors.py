"""A checkpoint's tensors as they are stored, whichever file holds each, with a record of those not yet read."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from mirada.checkpoint.formats.base import TensorFile
from mirada.core.errors import CheckpointError

_SIGNED_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class StoredTensors:
    def __init__(self, file_of: Mapping[str, TensorFile]) -> None:
        self._file_of = file_of
        self.names = file_of.keys()
        # Old checkpoints store the rotary frequencies, which the reference recomputes too.
        self.unread = {name for name in self.names if not name.endswith(".inv_freq")}

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._file_of[name].shape(name) if name in self.names else None

    def read(self, name: str, shape: tuple[int, ...], *part: int | slice) -> Tensor:
        """In whatever type it has. `shape` is that of the whole tensor, and `part` indexes its first axes."""
        stored = self.shape(name)
        if stored is None:
            raise CheckpointError(f"the checkpoint lacks tensor {name}")
        if stored != shape:
            raise CheckpointError(f"tensor {name} is {list(stored)}, but the config makes it {list(shape)}")
        tensor = self._file_of[name].read(name, *part)
        self.unread.discard(name)
        return tensor

    def read_floats(self, name: str, shape: tuple[int, ...], *part: int | slice) -> Tensor:
        """As `read`, for a tensor that must hold finite numbers of 16 bits or more."""
        tensor = self.read(name, shape, *part)
        if tensor.dtype == torch.float8_e4m3fn:
            raise CheckpointError(f"tensor {name} is {tensor.dtype}, which needs {name}_scale_inv and an FP8 config")
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise CheckpointError(f"tensor {name} is {tensor.dtype}, a quantisation that is not supported")
        if not tensor.is_meta and not _is_finite(tensor):
            raise not_finite(name)
        return tensor

    def skip(self, names: Iterable[str]) -> None:
        self.unread.difference_update(names)


def not_finite(name: str) -> CheckpointError:
    return CheckpointError(f"tensor {name} is damaged: it holds values that are not finite")


def _is_finite(tensor: Tensor) -> bool:
    """By its bits, in NumPy: PyTorch's threads would go on spinning on the cores that pack the weights."""
    signed = _SIGNED_OF_SIZE[tensor.dtype.itemsize]
    unsigned = f"u{tensor.dtype.itemsize}"
    infinity, minus_infinity = torch.tensor([torch.inf, -torch.inf], dtype=tensor.dtype).view(signed).numpy()
    bits = tensor.view(signed).numpy()
    # As signed integers the positive floats keep their order, and as unsigned ones the negative floats come last.
    return bool(bits.max(initial=0) < infinity and bits.view(unsigned).max(initial=0) < minus_infinity.view(unsigned))
