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

from mirada.checkpoint.codes import FourBit, Fp8, unpack_awq
from mirada.checkpoint.quantization import Awq, Block, Scheme
from mirada.checkpoint.torch_file import TorchFile
from mirada.core.errors import CheckpointError

SCALES = "_scale_inv"  # after an FP8 tensor's name. Despite the name, they multiply.
_AWQ_PARTS = ("qweight", "qzeros", "scales")  # in place of "weight"


class Weights(ABC):
    names: Collection[str] = ()
    """The tensors that are stored; none for random weights."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if no such tensor is stored."""
        return None

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """In a floating-point type of 16 bits or more."""

    def read_matrix(self, name: str, shape: tuple[int, ...]) -> Tensor | Fp8 | FourBit:
        """As `read`, but the weight of a linear map may be quantised."""
        return self.read(name, shape)

    def read_stack(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor | Fp8]:
        yield from self.read(name, shape)

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64)

    def skip(self, name: str) -> None:  # noqa: B027
        """The tensor is left out on purpose."""

    def check_all_read(self) -> None:  # noqa: B027
        """Raises if a stored tensor was left over: the model would then differ from the one that was saved."""


class StoredWeights(Weights):
    """A tensor is FP8 if it has scales beside it, and AWQ if it is stored as a `qweight`. The configs' lists of
    unquantised layers are not reliable."""

    def __init__(self, file_of: Mapping[str, Any], scheme: Scheme = None) -> None:
        """`file_of` gives the open safetensors file of each tensor."""
        self._file_of, self._scheme = file_of, scheme
        self.names = file_of.keys()
        # Old checkpoints store the rotary frequencies, which the reference recomputes too.
        self._unread = {name for name in self.names if not name.endswith(".inv_freq")}

    @classmethod
    def open(cls, paths: list[Path], scheme: Scheme = None) -> Self:
        file_of: dict[str, Any] = {}
        for path in paths:
            try:
                # Mapped pages would count as this process's memory, beside the packed copy.
                file = TorchFile(path) if path.suffix == ".bin" else safetensors.safe_open(path, "pt", backend="pread")
            except (safetensors.SafetensorError, OSError) as error:
                raise CheckpointError(f"{path.name} is damaged: {_damage(path) or error}") from None
            if repeated := file_of.keys() & file.keys():
                raise CheckpointError(f"tensor {min(repeated)} is stored twice: in {path.name} and in another shard")
            file_of.update(dict.fromkeys(file.keys(), file))
        return cls(file_of, scheme)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._file_of[name].get_slice(name).get_shape()) if name in self.names else None

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return _checked(name, self._raw(name, shape))

    def read_matrix(self, name: str, shape: tuple[int, ...]) -> Tensor | Fp8 | FourBit:
        if len(shape) == 2 and isinstance(self._scheme, Awq) and _awq_names(name)[0] in self.names:
            return self._awq(name, shape, self._scheme.group)
        if len(shape) == 2 and (block := self._block_of(name)):
            return _checked_fp8(name, Fp8(*self._fp8(name, shape, block), block))
        return self.read(name, shape)

    def read_stack(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor | Fp8]:
        if block := self._block_of(name):
            return (_checked_fp8(name, Fp8(*pair, block)) for pair in zip(*self._fp8(name, shape, block), strict=True))
        return (_checked(name, matrix) for matrix in self._raw(name, shape))

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := self._raw(name, shape)).dtype not in (torch.int32, torch.int64):
            raise CheckpointError(f"tensor {name} is {tensor.dtype}, but must hold integers")
        return tensor.long()

    def skip(self, name: str) -> None:
        self._unread -= {name, name + SCALES, *_awq_names(name)}

    def check_all_read(self) -> None:
        if self._unread:
            more = f" and {len(self._unread) - 1} more" * (len(self._unread) > 1)
            raise CheckpointError(
                f"the checkpoint has tensor {min(self._unread)}{more}, but its config has no use for it"
            )

    def _block_of(self, name: str) -> Block | None:
        return self._scheme if isinstance(self._scheme, tuple) and name + SCALES in self.names else None

    def _fp8(self, name: str, shape: tuple[int, ...], block: Block) -> tuple[Tensor, Tensor]:
        blocks = (math.ceil(size / step) for size, step in zip(shape[-2:], block, strict=True))
        return self._raw(name, shape), self._raw(name + SCALES, (*shape[:-2], *blocks))

    def _awq(self, name: str, shape: tuple[int, ...], group: int) -> FourBit:
        (outputs, inputs), (codes, zeros, scales) = shape, _awq_names(name)
        if outputs % 8 or inputs % group:
            raise CheckpointError(f"tensor {codes} cannot hold {list(shape)} in words of 8 and groups of {group}")
        words = [self._raw(part, (rows, outputs // 8)) for part, rows in ((codes, inputs), (zeros, inputs // group))]
        for part, tensor in zip((codes, zeros), words, strict=True):
            if tensor.dtype != torch.int32:
                raise CheckpointError(f"tensor {part} is {tensor.dtype}, but AWQ packs into int32")
        return unpack_awq(words[0], words[1], self.read(scales, (inputs // group, outputs)))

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


class RandomWeights(Weights):
    """Depends on the seed and the tensor's name alone."""

    _PERIOD = 1_000_003  # drawing billions of numbers would take minutes; a prime, so that rows do not repeat
    _FP8_SPREAD = 64  # the codes' standard deviation, a seventh of the largest

    def __init__(self, seed: int, scheme: Scheme = None) -> None:
        """With an FP8 `scheme`, the projections of attention and of MLPs are FP8, as in published checkpoints."""
        self._block = scheme if isinstance(scheme, tuple) else None
        self._noise = torch.randn(self._PERIOD, generator=torch.Generator().manual_seed(seed % 2**63))

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        noise, gain = self._draw(name, shape), float(not name.endswith("bias"))
        noise = gain + 0.1 * noise if len(shape) == 1 else noise / math.sqrt(math.prod(shape[1:]))
        return self._repeated(noise.bfloat16(), shape)

    def read_matrix(self, name: str, shape: tuple[int, ...]) -> Tensor | Fp8:
        if not self._block or not name.endswith("_proj.weight"):
            return self.read(name, shape)
        codes = (self._draw(name, shape) * self._FP8_SPREAD).to(torch.float8_e4m3fn).view(torch.uint8)
        blocks = [math.ceil(size / step) for size, step in zip(shape, self._block, strict=True)]
        scales = torch.full(blocks, 1 / (self._FP8_SPREAD * math.sqrt(shape[1])))
        return Fp8(self._repeated(codes, shape).view(torch.float8_e4m3fn), scales, self._block)

    def _draw(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._noise.roll(zlib.crc32(name.encode()) % self._PERIOD)[: math.prod(shape)]

    def _repeated(self, period: Tensor, shape: tuple[int, ...]) -> Tensor:
        count = math.prod(shape)
        return period.repeat(math.ceil(count / self._PERIOD))[:count].view(shape)


def _awq_names(name: str) -> list[str]:
    return [name.removesuffix("weight") + part for part in _AWQ_PARTS]


def _checked(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float8_e4m3fn:
        raise CheckpointError(f"tensor {name} is {tensor.dtype}, which needs {name + SCALES} and an FP8 config")
    if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
        raise CheckpointError(f"tensor {name} is {tensor.dtype}, a quantisation that is not supported")
    if not tensor.is_meta and not _is_finite(tensor):
        raise CheckpointError(f"tensor {name} is damaged: it holds values that are not finite")
    return tensor


def _checked_fp8(name: str, matrix: Fp8) -> Fp8:
    if matrix.codes.dtype != torch.float8_e4m3fn:
        raise CheckpointError(f"tensor {name} has FP8 scales, but is not a matrix of FP8 values")
    if not matrix.codes.is_meta and not matrix.is_finite():
        raise CheckpointError(f"tensor {name} is damaged: it holds values that are not finite")
    return matrix


def _is_finite(tensor: Tensor) -> bool:
    """By its bits, in NumPy: PyTorch's threads would go on spinning on the cores that pack the weights."""
    signed = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.dtype.itemsize]
    high, low = torch.tensor([torch.inf, -torch.inf], dtype=tensor.dtype).view(signed).numpy()
    bits, unsigned = tensor.view(signed).numpy(), f"u{tensor.dtype.itemsize}"
    return bool(bits.max(initial=0) < high and bits.view(unsigned).max(initial=0) < low.view(unsigned))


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
