"""How a layer gets its tensors: it asks for each by name and shape."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from mirada.checkpoint.codes import FourBit, Fp8
from mirada.checkpoint.weights import Weights
from mirada.ops.interface import Grid, Ops, Projection, Role


@dataclass(frozen=True)
class Loader:
    ops: Ops
    weights: Weights
    prefix: str = ""
    decoder: "Loader | None" = None
    """The loader for the decoder's tensors, where the encoder's are treated differently."""
    role: Role | None = None

    def with_role(self, role: Role | None) -> Self:
        return dataclasses.replace(self, role=role)

    def for_decoder(self) -> "Loader":
        return dataclasses.replace(self.decoder or self, prefix=self.prefix)

    def at(self, *spellings: str) -> Self:
        """A loader for the tensors under a name. Of several spellings, the first that the checkpoint uses."""
        prefixes = [f"{self.prefix}{spelling}." for spelling in spellings]
        used = (prefix for prefix in prefixes if any(name.startswith(prefix) for name in self.weights.names))
        return dataclasses.replace(self, prefix=next(used, prefixes[0]) if len(prefixes) > 1 else prefixes[0])

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights.names

    def skip(self, *parts: str) -> None:
        """Leaves out on purpose, unread, any tensors that have these names or are under them."""
        under = tuple(f"{self.prefix}{part}." for part in parts)
        for name in self.weights.names:
            if f"{name}.".startswith(under):
                self.weights.skip(name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.weights.shape(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(self.prefix + name, shape)

    def stack(self, name: str, *shape: int) -> Iterator[Tensor | Fp8]:
        """The matrices of a [count, rows, columns] tensor, one at a time."""
        return self.weights.read_stack(self.prefix + name, shape)

    def constant(self, name: str, *shape: int) -> Tensor:
        return self.ops.constant(self.tensor(name, *shape))

    def projection(self, name: str, outputs: int, *inputs: int, bias: bool) -> Projection:
        """A convolution over whole patches is a projection too, of its flattened `inputs`."""
        weight, grid = self.weights.read_matrix(f"{self.prefix}{name}.weight", (outputs, *inputs)), None
        if isinstance(weight, FourBit):
            grid = Grid(weight.steps, weight.floors, weight.group)
            weight = weight.values
        elif isinstance(weight, Tensor):
            weight = weight.flatten(1)
        return Projection(weight, self.tensor(f"{name}.bias", outputs) if bias else None, grid, role=self.role)
