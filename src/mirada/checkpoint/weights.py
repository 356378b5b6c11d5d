"""Where a model's tensors come from: a checkpoint's files, read one tensor at a time, or a random generator."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from mirada.checkpoint.formats.base import Quantization, TensorFile, repeated
from mirada.checkpoint.formats.codes import AnyMatrix, cut, groups_of
from mirada.checkpoint.tensors import StoredTensors
from mirada.checkpoint.weight_files import open_file
from mirada.core.errors import CheckpointError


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
        matrix = self.read(name, shape)[index] if index else self.read_matrix(name, shape)
        return cut(matrix, rows, columns)

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64)

    def skip(self, name: str) -> None:  # noqa: B027
        """The tensor is left out on purpose."""

    def check_all_read(self) -> None:  # noqa: B027
        """Raises if a stored tensor was left over: the model would then differ from the one that was saved."""


class StoredWeights(Weights):
    def __init__(self, file_of: Mapping[str, TensorFile], quantization: Quantization | None = None) -> None:
        """`file_of` gives the open file of each tensor."""
        self._tensors = StoredTensors(file_of)
        self._quantization = quantization
        self.names = self._tensors.names
        self.group = quantization.block[1] if quantization else 1
        if quantization:
            self._tensors.skip(filter(quantization.leaves_out, self.names))

    @classmethod
    def open(cls, paths: list[Path], quantization: Quantization | None = None) -> Self:
        file_of: dict[str, TensorFile] = {}
        for path in paths:
            file = open_file(path)
            twice = file_of.keys() & file.names()
            if twice:
                raise CheckpointError(f"tensor {min(twice)} is stored twice: in {path.name} and in another shard")
            file_of.update(dict.fromkeys(file.names(), file))
        return cls(file_of, quantization)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._tensors.shape(name)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        matrix = self._read_as_stored(name, shape)
        return matrix if isinstance(matrix, Tensor) else matrix.values

    def read_matrix(self, name: str, shape: tuple[int, ...]) -> AnyMatrix:
        return self._read_as_stored(name, shape)

    def _read_as_stored(self, name: str, shape: tuple[int, ...]) -> AnyMatrix:
        quantization = self._quantization
        if quantization and len(shape) == 2 and quantization.holds(self._tensors, name, shape):
            return quantization.read(self._tensors, name, shape)
        return self._tensors.read_floats(name, shape)

    def read_part(self, name: str, shape: tuple[int, ...], rows: slice, columns: slice, *index: int) -> AnyMatrix:
        """Reads no more than the blocks that the part touches."""
        quantization = self._quantization
        if not quantization or not quantization.holds(self._tensors, name, shape):
            return self._tensors.read_floats(name, shape, *index, rows, columns)
        height, width = quantization.block
        part: tuple[int | slice, ...] = (*index, groups_of(rows, height), groups_of(columns, width))
        blocks = quantization.read(self._tensors, name, shape, *part)
        return cut(blocks, _from_its_first_block(rows, height), _from_its_first_block(columns, width))

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._tensors.read(name, shape)
        if tensor.dtype not in (torch.int32, torch.int64):
            raise CheckpointError(f"tensor {name} is {tensor.dtype}, but must hold integers")
        return tensor.long()

    def skip(self, name: str) -> None:
        self._tensors.skip([name])
        if self._quantization:
            self._tensors.skip(self._quantization.stored_names(name))

    def check_all_read(self) -> None:
        unread = self._tensors.unread
        if unread:
            more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
            raise CheckpointError(f"the checkpoint has tensor {min(unread)}{more}, but its config has no use for it")


def _from_its_first_block(span: slice, size: int) -> slice:
    start = span.start % size
    return slice(start, start + span.stop - span.start)


class RandomWeights(Weights):
    """A tensor depends on the seed and its name alone."""

    # Drawing billions of numbers would take minutes, so fewer are repeated. With a prime, no two rows are the same.
    _PERIOD = 1_000_003

    def __init__(self, seed: int, quantization: Quantization | None = None) -> None:
        """The projections of attention and of MLPs are quantised, as in published checkpoints."""
        self.group = quantization.block[1] if quantization else 1
        self._quantization = quantization
        self._noise = torch.randn(self._PERIOD, generator=torch.Generator().manual_seed(seed % 2**63))

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        noise = self._noise_for(name, shape)
        if len(shape) == 1:
            mean = 0.0 if name.endswith("bias") else 1.0
            values = mean + 0.1 * noise
        else:
            values = noise / math.sqrt(math.prod(shape[1:]))
        return repeated(values.bfloat16(), shape)

    def read_matrix(self, name: str, shape: tuple[int, ...]) -> AnyMatrix:
        if self._quantization and name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
            matrix = self._quantization.random_matrix(self._noise_for(name, shape), shape)
            if matrix is not None:
                return matrix
        return self.read(name, shape)

    def _noise_for(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._noise.roll(zlib.crc32(name.encode()) % self._PERIOD)[: math.prod(shape)]
