"""Where tensors come from: safetensors files, read one tensor at a time, or a random generator."""

import contextlib
import json
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from mirada.core.errors import CheckpointError


class Weights(ABC):
    names: Collection[str] = ()
    """The tensors that are stored; none for random weights."""

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def check_all_read(self) -> None:  # noqa: B027
        """Raises if a stored tensor was left over: the model would then differ from the one that was saved."""


class StoredWeights(Weights):
    def __init__(self, files: list[Path]) -> None:
        self._file_of: dict[str, Any] = {}
        for path in files:
            try:
                # Mapped pages would count as this process's memory, beside the packed copy.
                file = safetensors.safe_open(path, "pt", backend="pread")
            except (safetensors.SafetensorError, OSError) as error:
                raise CheckpointError(f"{path.name} is damaged: {_damage(path) or error}") from None
            if repeated := self._file_of.keys() & file.keys():
                raise CheckpointError(f"tensor {min(repeated)} is stored twice: in {path.name} and in another shard")
            self._file_of.update(dict.fromkeys(file.keys(), file))
        self.names = self._file_of.keys()
        # Old checkpoints store the rotary frequencies, which the reference recomputes too.
        self._unread = {name for name in self.names if not name.endswith(".inv_freq")}

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.names:
            raise CheckpointError(f"the checkpoint lacks tensor {name}")
        try:
            tensor: Tensor = self._file_of[name].get_tensor(name)
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(f"tensor {name} cannot be read: {error}") from None
        if tensor.shape != shape:
            raise CheckpointError(f"tensor {name} is {list(tensor.shape)}, but the config makes it {list(shape)}")
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise CheckpointError(f"tensor {name} is {tensor.dtype}, a quantisation that is not supported")
        if not all(map(math.isfinite, tensor.aminmax())):
            raise CheckpointError(f"tensor {name} is damaged: it holds values that are not finite")
        self._unread.discard(name)
        return tensor

    def check_all_read(self) -> None:
        if self._unread:
            more = f" and {len(self._unread) - 1} more" * (len(self._unread) > 1)
            raise CheckpointError(
                f"the checkpoint has tensor {min(self._unread)}{more}, but its config has no use for it"
            )


class RandomWeights(Weights):
    """Depends on the seed and the tensor's name alone."""

    _PERIOD = 1_000_003  # drawing billions of numbers would take minutes; a prime, so that rows do not repeat

    def __init__(self, seed: int) -> None:
        self._noise = torch.randn(self._PERIOD, generator=torch.Generator().manual_seed(seed % 2**63))

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        count = math.prod(shape)
        noise = self._noise.roll(zlib.crc32(name.encode()) % self._PERIOD)[:count]
        gain = float(not name.endswith("bias"))
        noise = gain + 0.1 * noise if len(shape) == 1 else noise / math.sqrt(count / shape[0])
        return noise.bfloat16().repeat(math.ceil(count / self._PERIOD))[:count].view(shape)


def _damage(path: Path) -> str | None:
    """safetensors says only that a file is incomplete, or that its header is too large."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError), path.open("rb") as file:
        if (start := file.read(8)) == b"version ":
            return "it is a Git LFS pointer, so run git lfs pull"
        header_size = min(int.from_bytes(start, "little"), 100 << 20)
        header, size = json.loads(file.read(header_size)), path.stat().st_size - 8 - header_size
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"]
        return f"it is cut off at tensor {min(end for end in ends if end[0] > size)[1]}"
    return None
