"""Where tensors come from: safetensors files, read one tensor at a time, or a random generator."""

import contextlib
import json
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import safetensors
import torch
from torch import Tensor

from mirada.checkpoint.quantization import Block
from mirada.core.errors import CheckpointError

SCALES = "_scale_inv"  # after an FP8 tensor's name. Despite the name, they multiply.


class Weights(ABC):
    names: Collection[str] = ()
    """The tensors that are stored; none for random weights."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if no such tensor is stored."""
        return None

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """In a floating-point type of 16 bits or more."""

    def read_stack(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        yield from self.read(name, shape)

    def skip(self, name: str) -> None:  # noqa: B027
        """The tensor is left out on purpose."""

    def check_all_read(self) -> None:  # noqa: B027
        """Raises if a stored tensor was left over: the model would then differ from the one that was saved."""


class StoredWeights(Weights):
    """A tensor is FP8 if it has scales beside it. The configs' lists of unquantised layers are not reliable."""

    def __init__(self, file_of: Mapping[str, Any], fp8_block: Block | None = None) -> None:
        """`file_of` gives the open safetensors file of each tensor."""
        self._file_of, self._block = file_of, fp8_block
        self.names = file_of.keys()
        # Old checkpoints store the rotary frequencies, which the reference recomputes too.
        self._unread = {name for name in self.names if not name.endswith(".inv_freq")}

    @classmethod
    def open(cls, paths: list[Path], fp8_block: Block | None = None) -> Self:
        file_of: dict[str, Any] = {}
        for path in paths:
            try:
                # Mapped pages would count as this process's memory, beside the packed copy.
                file = safetensors.safe_open(path, "pt", backend="pread")
            except (safetensors.SafetensorError, OSError) as error:
                raise CheckpointError(f"{path.name} is damaged: {_damage(path) or error}") from None
            if repeated := file_of.keys() & file.keys():
                raise CheckpointError(f"tensor {min(repeated)} is stored twice: in {path.name} and in another shard")
            file_of.update(dict.fromkeys(file.keys(), file))
        return cls(file_of, fp8_block)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._file_of[name].get_slice(name).get_shape()) if name in self.names else None

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._values(name, *self._stored(name, shape))

    def read_stack(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        stack, scales = self._stored(name, shape)
        return (self._values(name, stack[i], None if scales is None else scales[i]) for i in range(len(stack)))

    def skip(self, name: str) -> None:
        self._unread -= {name, name + SCALES}

    def check_all_read(self) -> None:
        if self._unread:
            more = f" and {len(self._unread) - 1} more" * (len(self._unread) > 1)
            raise CheckpointError(
                f"the checkpoint has tensor {min(self._unread)}{more}, but its config has no use for it"
            )

    def _stored(self, name: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        tensor = self._raw(name, shape)
        if self._block and len(shape) >= 2 and (tensor.dtype == torch.float8_e4m3fn or name + SCALES in self.names):
            blocks = (math.ceil(size / step) for size, step in zip(shape[-2:], self._block, strict=True))
            return tensor, self._raw(name + SCALES, (*shape[:-2], *blocks))
        return tensor, None

    def _raw(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.names:
            raise CheckpointError(f"the checkpoint lacks tensor {name}")
        try:
            tensor: Tensor = self._file_of[name].get_tensor(name)
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(f"tensor {name} cannot be read: {error}") from None
        if tensor.shape != shape:
            raise CheckpointError(f"tensor {name} is {list(tensor.shape)}, but the config makes it {list(shape)}")
        self._unread.discard(name)
        return tensor

    def _values(self, name: str, tensor: Tensor, scales: Tensor | None) -> Tensor:
        if scales is not None and self._block:
            if tensor.dtype != torch.float8_e4m3fn or tensor.ndim != 2:
                raise CheckpointError(f"tensor {name} has FP8 scales, but is not a matrix of FP8 values")
            tensor = _dequantise(tensor, scales, self._block)
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise CheckpointError(f"tensor {name} is {tensor.dtype}, a quantisation that is not supported")
        if not tensor.is_meta and not all(map(math.isfinite, tensor.aminmax())):
            raise CheckpointError(f"tensor {name} is damaged: it holds values that are not finite")
        return tensor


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


def _dequantise(codes: Tensor, scales: Tensor, block: Block) -> Tensor:
    # Looking the bytes up is several times faster than torch's own conversion on a CPU.
    table = torch.arange(256, device=codes.device).byte().view(codes.dtype).float()
    values = table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)
    by_column = scales.float().repeat_interleave(block[1], dim=1)[:, : codes.shape[1]]
    whole = len(codes) // block[0]
    values[: whole * block[0]].view(whole, block[0], codes.shape[1]).mul_(by_column[:whole, None])
    values[whole * block[0] :].mul_(by_column[-1])
    return values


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
