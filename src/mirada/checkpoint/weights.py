"""Where tensors come from: safetensors files, read one tensor at a time, or a random generator."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import safetensors
import torch
from torch import Tensor

from mirada.checkpoint.codes import AnyMatrix, FourBit, Fp8, cut, groups_of, unpack_awq
from mirada.checkpoint.hub import remedy
from mirada.checkpoint.quantization import Awq, Block, Scheme
from mirada.checkpoint.safetensors_file import SafetensorsFile, damage_of
from mirada.checkpoint.torch_file import TorchFile
from mirada.core.errors import CheckpointError

SCALES = "_scale_inv"  # after an FP8 tensor's name. Despite the name, they multiply.
_AWQ_PARTS = ("qweight", "qzeros", "scales")  # in place of "weight"


class Weights(ABC):
    names: Collection[str] = ()
    """The tensors that are stored; none for random weights."""
    group = 1
    """The inputs that share a scale, in a quantised matrix."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if no such tensor is stored."""
        return None

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """In a floating-point type of 16 bits or more."""

    def read_matrix(self, name: str, shape: tuple[int, ...]) -> AnyMatrix:
        """As `read`, but the weight of a linear map may be quantised."""
        return self.read(name, shape)

    def read_part(self, name: str, shape: tuple[int, ...], rows: slice, columns: slice, *index: int) -> AnyMatrix:
        """Of a matrix, or of the one at `index` in a stack of them."""
        return cut(self.read(name, shape)[index] if index else self.read_matrix(name, shape), rows, columns)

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
        """`file_of` gives the open file of each tensor."""
        self._file_of, self._scheme, self.group = file_of, scheme, _group_of(scheme)
        self.names = file_of.keys()
        # Old checkpoints store the rotary frequencies, which the reference recomputes too.
        self._unread = {name for name in self.names if not name.endswith(".inv_freq")}

    @classmethod
    def open(cls, paths: list[Path], scheme: Scheme = None) -> Self:
        file_of: dict[str, Any] = {}
        for path in paths:
            try:
                file = TorchFile(path) if path.suffix == ".bin" else SafetensorsFile(path)
            except (safetensors.SafetensorError, OSError) as error:
                raise CheckpointError(f"{path.name} is damaged: {damage_of(path) or error}{remedy(path)}") from None
            if repeated := file_of.keys() & file.keys():
                raise CheckpointError(f"tensor {min(repeated)} is stored twice: in {path.name} and in another shard")
            file_of.update(dict.fromkeys(file.keys(), file))
        return cls(file_of, scheme)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._file_of[name].shape(name) if name in self.names else None

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return _checked(name, self._raw(name, shape))

    def read_matrix(self, name: str, shape: tuple[int, ...]) -> AnyMatrix:
        if len(shape) == 2 and self._is_awq(name):
            return self._awq(name, shape)
        if len(shape) == 2 and (block := self._block_of(name)):
            return self._fp8(name, shape, block)
        return self.read(name, shape)

    def read_part(self, name: str, shape: tuple[int, ...], rows: slice, columns: slice, *index: int) -> AnyMatrix:
        """Reads no more than the blocks that the part touches."""
        awq = not index and self._is_awq(name)
        if not (block := (8, self.group) if awq else self._block_of(name)):
            return _checked(name, self._raw(name, shape, *index, rows, columns))
        blocks = groups_of(rows, block[0]), groups_of(columns, block[1])
        matrix = self._awq(name, shape, *blocks) if awq else self._fp8(name, shape, block, *index, *blocks)
        starts = blocks[0].start * block[0], blocks[1].start * block[1]
        return cut(matrix, *(slice(s.start - at, s.stop - at) for s, at in zip((rows, columns), starts, strict=True)))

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

    def _is_awq(self, name: str) -> bool:
        return isinstance(self._scheme, Awq) and _awq_names(name)[0] in self.names

    def _fp8(self, name: str, shape: tuple[int, ...], block: Block, *part: Any) -> Fp8:
        """The last two of `part` count blocks."""
        blocks = (math.ceil(size / step) for size, step in zip(shape[-2:], block, strict=True))
        codes = self._raw(name, shape, *part[:-2], *map(_spanned, part[-2:], block, shape[-2:]))
        return _checked_fp8(name, Fp8(codes, self._raw(name + SCALES, (*shape[:-2], *blocks), *part), block))

    def _awq(self, name: str, shape: tuple[int, ...], *part: slice) -> FourBit:
        """`part` counts words of outputs, and groups of inputs."""
        (outputs, inputs), group, (codes, zeros, scales) = shape, self.group, _awq_names(name)
        if outputs % 8 or inputs % group:
            raise CheckpointError(f"tensor {codes} cannot hold {list(shape)} in words of 8 and groups of {group}")

        def read(tensor: str, per_group: int, per_word: int) -> Tensor:
            stored = inputs // group * per_group, outputs // 8 * per_word
            return self._raw(tensor, stored, *map(_spanned, part[::-1], (per_group, per_word), stored))

        words = read(codes, group, 1), read(zeros, 1, 1)
        for tensor, values in zip((codes, zeros), words, strict=True):
            if values.dtype != torch.int32:
                raise CheckpointError(f"tensor {tensor} is {values.dtype}, but AWQ packs into int32")
        return unpack_awq(*words, _checked(scales, read(scales, 1, 8)))

    def _raw(self, name: str, shape: tuple[int, ...], *part: int | slice) -> Tensor:
        if (stored := self.shape(name)) is None:
            raise CheckpointError(f"the checkpoint lacks tensor {name}")
        if stored != shape:
            raise CheckpointError(f"tensor {name} is {list(stored)}, but the config makes it {list(shape)}")
        try:
            tensor: Tensor = self._file_of[name].read(name, *part)
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(f"tensor {name} cannot be read: {error}") from None
        self._unread.discard(name)
        return tensor


class RandomWeights(Weights):
    """Depends on the seed and the tensor's name alone."""

    _PERIOD = 1_000_003  # drawing billions of numbers would take minutes; a prime, so that rows do not repeat
    _FP8_SPREAD = 64  # the codes' standard deviation, a seventh of the largest

    def __init__(self, seed: int, scheme: Scheme = None) -> None:
        """With an FP8 `scheme`, the projections of attention and of MLPs are FP8, as in published checkpoints."""
        self.group = _group_of(scheme)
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


def _group_of(scheme: Scheme) -> int:
    return scheme.group if isinstance(scheme, Awq) else scheme[1] if scheme else 1


def _spanned(groups: slice, size: int, total: int) -> slice:
    return slice(groups.start * size, min(total, groups.stop * size))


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
