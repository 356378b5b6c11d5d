"""Says where each tensor of the original model lies in GGUF files, and what the converter did to it."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from mirada.checkpoint.formats.gguf.header import GgufTensor
from mirada.core.errors import CheckpointError

Indices = npt.NDArray[np.int64]
Restore = Callable[[npt.NDArray[np.float32]], npt.NDArray[np.float32]]

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class TensorSource:
    """A matrix whose rows or columns were only moved stays quantised."""

    tensors: tuple[GgufTensor, ...]
    """Their rows follow one another."""
    shape: tuple[int, ...]
    """The original's."""
    rows: Indices | None = None
    """For each of the original's rows, the stored one."""
    columns: Indices | None = None
    restore: Restore | None = None
    """Gives the original's values from the stored ones, once these are in order."""

    @property
    def height(self) -> int:
        """The rows that are read, before any `restore`."""
        return sum(tensor.shape[0] for tensor in self.tensors) if self.rows is None else len(self.rows)


class SourceTable:
    """Tensors are taken from `stored` under the converter's names, and put in `sources` under the original's."""

    def __init__(self, stored: Mapping[str, GgufTensor]) -> None:
        self.stored = dict(stored)
        self.sources: dict[str, TensorSource] = {}

    def take(self, name: str) -> GgufTensor:
        if name not in self.stored:
            raise CheckpointError(f"the checkpoint lacks tensor {name}")
        return self.stored.pop(name)

    def put(self, name: str, *tensors: GgufTensor) -> None:
        """Several tensors are joined along their first axis."""
        first = tensors[0]
        for other in tensors:
            if other.shape[1:] != first.shape[1:]:
                raise CheckpointError(f"tensors {first.name} and {other.name} belong together, but differ in shape")
        self.sources[name] = TensorSource(tensors, (sum(tensor.shape[0] for tensor in tensors), *first.shape[1:]))

    def rename(self, names: Mapping[str, str], under: str = "", old_under: str = "") -> None:
        """`{}` stands for a layer's number. A name without its last part, such as `.bias`, stands for all of these."""
        for old in [name for name in self.stored if name.startswith(old_under)]:
            new = _new_name(names, old.removeprefix(old_under))
            if new is not None:
                self.put(under + new, self.take(old))

    def rename_layers(self, names: Mapping[str, str], under: str, old_under: str) -> None:
        """As `rename`, for names within numbered layers. The two prefixes end before the number."""
        self.rename({f"{old_under}{{}}.{old}": f"{{}}.{new}" for old, new in names.items()}, under)

    def split(self, joined: str, parts: Mapping[str, int], stacked: bool = False, within: str = "") -> None:
        """In each layer, or `within` one, replaces a stored tensor by parts that have these names and numbers of rows.

        Of a `stacked` one it divides each matrix, and the name of each part gets the matrix's index.
        """
        for name in self.stored_with(f"{within or '.'}{joined}."):
            tensor = self.take(name)
            matrices = {f".{index}": tensor.at(index) for index in range(tensor.shape[0])} if stacked else {"": tensor}
            for index, matrix in matrices.items():
                if matrix.shape[:1] != (sum(parts.values()),):
                    raise CheckpointError(f"tensor {name} is {list(tensor.shape)}, which does not fit the file's sizes")
                start = 0
                for part, rows in parts.items():
                    self.stored[name.replace(joined, part + index)] = matrix.rows(start, start + rows)
                    start += rows

    def stored_with(self, text: str) -> list[str]:
        return [name for name in self.stored if text in name]

    def ending_in(self, *endings: str) -> list[str]:
        """Of the original's names."""
        return [name for name in self.sources if name.endswith(endings)]

    def reorder(self, endings: Sequence[str], order: Indices, axis: int = 0) -> None:
        """`order` gives the stored place of each of the original's rows, or with `axis` 1 its columns."""
        for name in self.ending_in(*endings):
            source = self.sources[name]
            if source.shape[axis : axis + 1] != order.shape:
                raise CheckpointError(f"tensor {name} is {list(source.shape)}, which does not fit the file's sizes")
            if axis:
                self.sources[name] = dataclasses.replace(source, columns=order)
            else:
                self.sources[name] = dataclasses.replace(source, rows=order)

    def restore(self, name: str, function: Restore = np.asarray, shape: tuple[int, ...] | None = None) -> None:
        """The original is the `function` of the stored values, in the given `shape`."""
        if name not in self.sources:
            raise CheckpointError(f"the checkpoint lacks tensor {name}")
        source = self.sources[name]
        shape = source.shape if shape is None else shape
        if math.prod(shape) != math.prod(source.shape):
            raise CheckpointError(f"tensor {name} is {list(source.shape)}, which does not fit the file's sizes")
        self.sources[name] = dataclasses.replace(source, restore=function, shape=shape)

    def finished(self) -> dict[str, TensorSource]:
        """What no rule took keeps its name, so that loading refuses it as it does any tensor that is left over."""
        for name in list(self.stored):
            self.put(name, self.take(name))
        return self.sources


def transposed_order(outer: int, inner: int, size: int = 1) -> Indices:
    """Runs of `size` were stored as [inner, outer], and belong in the order [outer, inner]."""
    return np.arange(inner * outer * size).reshape(inner, outer, size).swapaxes(0, 1).ravel()


def _new_name(names: Mapping[str, str], old: str) -> str | None:
    stem, _, last = old.rpartition(".")
    for candidate, ending in ((old, ""), (stem, f".{last}")):
        if candidate in names:
            return names[candidate] + ending
        general = _NUMBER.sub("{}", candidate + ".")[:-1]
        if general in names:
            return names[general].format(*_NUMBER.findall(candidate + ".")) + ending
    return None
