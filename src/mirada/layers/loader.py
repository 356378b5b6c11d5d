"""How a layer gets its tensors: it asks for each by name and shape."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from mirada.checkpoint.codes import AnyMatrix, FourBit
from mirada.checkpoint.weights import Weights
from mirada.ops.interface import Grid, Ops, Projection, Role
from mirada.ops.place import WHOLE, Place

MOST_UNEVEN = 1.15  # the largest share over the mean, up to which a cut follows the groups of quantised weights


@dataclass(frozen=True)
class Loader:
    ops: Ops
    weights: Weights
    prefix: str = ""
    decoder: "Loader | None" = None
    """The loader for the decoder's tensors, where the encoder's are treated differently."""
    role: Role | None = None
    place: Place = WHOLE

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
            if name.startswith(self.prefix) and f"{name}.".startswith(under):
                self.weights.skip(name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.weights.shape(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(self.prefix + name, shape)

    def share(self, hidden: int) -> slice:
        """This device's channels of an MLP."""
        shards = self.place.shards
        largest = max(share.stop - share.start for share in shards.shares(hidden, self.weights.group))
        return shards.share(hidden, self.weights.group if largest <= MOST_UNEVEN * hidden / shards.count else 1)

    def part(self, name: str, shape: tuple[int, ...], rows: slice, columns: slice, *index: int) -> AnyMatrix:
        return self.weights.read_part(self.prefix + name, shape, rows, columns, *index)

    def constant(self, name: str, *shape: int) -> Tensor:
        return self.ops.constant(self.tensor(name, *shape))

    def projection(
        self, name: str, outputs: int, *inputs: int, bias: bool, rows: slice | None = None, columns: slice | None = None
    ) -> Projection:
        """A convolution over whole patches is a projection too, of its flattened `inputs`.

        Of devices that divide the `columns`, and so add their results up, the first has the bias.
        """
        whole = slice(0, outputs), slice(0, inputs[0])
        rows, columns = rows or whole[0], columns or whole[1]
        if (rows, columns) == whole:
            weight = self.weights.read_matrix(f"{self.prefix}{name}.weight", (outputs, *inputs))
        else:
            weight = self.part(f"{name}.weight", (outputs, *inputs), rows, columns)
        offsets = self.tensor(f"{name}.bias", outputs)[rows] if bias else None
        offsets = None if columns.start else offsets
        if isinstance(weight, FourBit):
            return Projection(weight.values, offsets, Grid(weight.steps, weight.floors, weight.group), self.role)
        return Projection(weight.flatten(1) if isinstance(weight, Tensor) else weight, offsets, role=self.role)
