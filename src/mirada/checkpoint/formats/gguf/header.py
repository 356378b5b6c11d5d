"""Reads what a GGUF file says before its weights: metadata, and where each tensor lies.

The `gguf` package's reader makes several arrays for each token, which takes seconds for a vocabulary, and it reports a
cut-off file as a failed reshape. So the header is read here, and the package gives the types of tensors.
"""

import dataclasses
import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from mirada.checkpoint.config import Config
from mirada.checkpoint.hub import remedy
from mirada.core.checks import show
from mirada.core.errors import CheckpointError

Bytes = npt.NDArray[np.uint8]

SPLIT_ENDING = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_VERSIONS = (2, 3)
_USUAL_ALIGNMENT = 32
_MOST_AXES = 4
_SHORT_LIST = 16
# A damaged count may still lie within a file of gigabytes. The largest real headers have a tenth of these, or less.
_MOST_HEADER_BYTES = 1 << 28
_MOST_ITEMS = 1 << 23
# The types of metadata, by their numbers. Those of a fixed size have struct's letters.
_LETTERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32 = 6
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufTensor:
    """A stored tensor, or a run of its rows."""

    name: str
    kind: str
    """Its type, such as F16 or Q4_K."""
    shape: tuple[int, ...]
    """In PyTorch's order. Blocks run along the last axis."""
    path: Path
    offset: int
    size: int
    """In bytes."""

    def rows(self, start: int, stop: int) -> Self:
        if not 0 <= start < stop <= self.shape[0] or self.size % self.shape[0]:
            raise CheckpointError(f"tensor {self.name} is {list(self.shape)}, which does not fit the file's own sizes")
        row_size = self.size // self.shape[0]
        shape = (stop - start, *self.shape[1:])
        return dataclasses.replace(self, shape=shape, offset=self.offset + start * row_size, size=shape[0] * row_size)

    def at(self, index: int) -> Self:
        """One of a stack."""
        return dataclasses.replace(self.rows(index, index + 1), shape=self.shape[1:])

    def read(self) -> Bytes:
        """[size]. The file is not mapped, since its pages would then count as memory beside the packed weights."""
        data = np.empty(self.size, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                count = file.readinto(data.data)
        except OSError as error:
            raise CheckpointError(f"tensor {self.name} cannot be read: {error}") from None
        if count != self.size:
            raise _damaged(self.path, f"it is cut off at tensor {self.name}")
        return data


class _Strings(NamedTuple):
    """A list of strings as it is stored. Most uses of a file need few of these, so they are decoded on demand."""

    data: bytes
    length: int


class GgufFile:
    """One file, or all the parts of a split one."""

    def __init__(self, path: Path) -> None:
        self.paths = _parts_of(path)
        self.name = self.paths[0].name
        values, self.tensors = _read_header(self.paths[0])
        for part in self.paths[1:]:
            self.tensors |= _read_header(part)[1]
        self._values = values
        self.metadata = Config(values, f"{self.name}: ")
        expected = self.metadata.get("split.tensors.count", len(self.tensors))
        if expected != len(self.tensors):
            problem = (
                f"{self.name} is a part of a model of {show(expected)} tensors, but {len(self.tensors)} were found"
            )
            raise CheckpointError(f"{problem}; keep all its parts in one folder, under their own names")
        self.architecture = str(self.metadata.get("general.architecture"))

    def section(self, name: str) -> Config:
        """The metadata whose keys begin with that name and a dot."""
        prefix = f"{name}."
        own = {key.removeprefix(prefix): value for key, value in self._values.items() if key.startswith(prefix)}
        return Config(own, self.metadata.path + prefix)

    def strings(self, key: str) -> list[str]:
        stored = self._values.get(key)
        if not isinstance(stored, _Strings):
            raise CheckpointError(f"{self.name} has no list {key}")
        data = stored.data
        strings = []
        end = 0
        for _ in range(stored.length):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings

    def shape(self, name: str, axes: int | None = None) -> tuple[int, ...]:
        if name not in self.tensors:
            raise CheckpointError(f"{self.name} lacks tensor {name}")
        shape = self.tensors[name].shape
        if axes not in (None, len(shape)):
            raise CheckpointError(f"tensor {name} of {self.name} is {list(shape)}, but must have {axes} axes")
        return shape

    def floats(self, name: str) -> npt.NDArray[np.float32]:
        """[n], of a small tensor that stands for a setting."""
        self.shape(name, axes=1)
        if self.tensors[name].kind != "F32":
            raise CheckpointError(f"tensor {name} of {self.name} is {self.tensors[name].kind}, but must be F32")
        return self.tensors[name].read().view(np.float32)


def _parts_of(path: Path) -> list[Path]:
    ending = SPLIT_ENDING.search(path.name)
    if not ending:
        return [path]
    stem = path.name[: ending.start()]
    parts = [path.with_name(f"{stem}-{number:05}-of-{ending[2]}.gguf") for number in range(1, int(ending[2]) + 1)]
    for part in parts:
        if not part.is_file():
            raise CheckpointError(f"{path.name} is a part of a model, and {part.name} is not beside it")
    return parts or [path]


def _damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{path.name} is damaged: {problem}{remedy(path)}")


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(8))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _HeaderReader(path, data).read()
    except OSError as error:
        raise CheckpointError(f"{path.name} cannot be read: {error}") from None
    except (struct.error, OverflowError):
        raise _damaged(path, "it is cut off in its header") from None


def _check_start(path: Path, start: bytes) -> None:
    if start == b"version ":
        raise _damaged(path, "it is a Git LFS pointer, so run git lfs pull")
    if len(start) < 8:
        raise _damaged(path, "it is cut off in its header")
    if not start.startswith(b"GGUF"):
        raise _damaged(path, "it does not begin as a GGUF file does")
    if int.from_bytes(start[4:], "big") in _VERSIONS:
        raise CheckpointError(f"{path.name} is big-endian, which is not supported")
    version = int.from_bytes(start[4:], "little")
    if version not in _VERSIONS:
        raise CheckpointError(f"{path.name} is of GGUF version {version}; only 2 and 3 are supported")


def _as_written(value: float) -> float:
    """The shortest decimal of a float32 is the number that the original's config had, such as 1e-06."""
    return float(str(np.float32(value)))


class _HeaderReader:
    """Whatever runs past the end of the file raises `struct.error`."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._at = 8

    def read(self) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
        tensor_count = self._count("tensors")
        value_count = self._count("values")
        values = {}
        for _ in range(value_count):
            key = self._key()
            values[key] = self._value(key, self._number("I"))
        listed = [self._tensor() for _ in range(tensor_count)]

        alignment = Config(values, f"{self._path.name}: ").count("general.alignment", _USUAL_ALIGNMENT)
        start = math.ceil(self._at / alignment) * alignment
        tensors = {}
        end = 0
        for tensor in sorted(listed, key=lambda tensor: tensor.offset):
            if tensor.offset < end or tensor.offset % alignment or tensor.name in tensors:
                raise _damaged(self._path, f"tensor {tensor.name} is out of place, or has another's name")
            end = tensor.offset + tensor.size
            if start + end > len(self._data):
                raise _damaged(self._path, f"it is cut off at tensor {tensor.name}")
            tensors[tensor.name] = dataclasses.replace(tensor, offset=start + tensor.offset)
        return values, tensors

    def _tensor(self) -> GgufTensor:
        import gguf  # It takes a twentieth of a second, which models in other formats are spared.

        name = self._key()
        axes = self._number("I")
        if not 1 <= axes <= _MOST_AXES:
            raise _damaged(self._path, f"tensor {name} has {axes} axes")
        shape = tuple(reversed([self._number("Q") for _ in range(axes)]))
        number = self._number("I")
        if number not in gguf.GGML_QUANT_SIZES:
            problem = f"tensor {name} of {self._path.name} has type {number}"
            raise CheckpointError(f"{problem}, which the installed gguf package does not know")
        kind = gguf.GGMLQuantizationType(number)
        block_values, block_size = gguf.GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block_values:
            raise _damaged(self._path, f"tensor {name} is {list(shape)}, which is no whole blocks of {kind.name}")
        size = math.prod(shape) // block_values * block_size
        return GgufTensor(name, kind.name, shape, self._path, self._number("Q"), size)

    def _value(self, key: str, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind == _FLOAT32:
            return _as_written(self._number("f"))
        if kind != _ARRAY:
            return self._number(self._letter(key, kind))
        kind = self._number("I")
        length = self._count(f"items in {key}")
        if kind == _STRING:
            return self._strings(length)
        item = np.dtype("<" + self._letter(key, kind))
        items = np.frombuffer(self._bytes(length * item.itemsize), item).tolist()
        return list(map(_as_written, items)) if kind == _FLOAT32 and length <= _SHORT_LIST else items

    def _letter(self, key: str, kind: int) -> str:
        if kind not in _LETTERS:
            raise _damaged(self._path, f"its {key} has the unknown type {kind}")
        return _LETTERS[kind]

    def _strings(self, length: int) -> _Strings:
        data = self._data
        unpack = _LENGTH.unpack_from
        end = self._at
        if length * _LENGTH.size > len(data):
            raise struct.error
        for _ in range(length):
            end += _LENGTH.size + unpack(data, end)[0]
        return _Strings(self._bytes(end - self._at), length)

    def _key(self) -> str:
        """The name of a value or of a tensor. It goes into messages."""
        key = self._string()
        if not (0 < len(key) < 256 and key.isprintable()):
            raise _damaged(self._path, f"its header has the name {show(key)}")
        return key

    def _string(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _count(self, what: str) -> int:
        count: int = self._number("Q")
        if count > _MOST_ITEMS:
            raise _damaged(self._path, f"its header counts {count:,} {what}")
        return count

    def _number(self, letter: str) -> Any:
        return struct.unpack("<" + letter, self._bytes(struct.calcsize("<" + letter)))[0]

    def _bytes(self, count: int) -> bytes:
        if self._at + count > len(self._data):
            raise struct.error
        if self._at + count > _MOST_HEADER_BYTES:
            raise _damaged(self._path, f"its header is over {_MOST_HEADER_BYTES >> 20} MiB long")
        self._at += count
        return self._data[self._at - count : self._at]
