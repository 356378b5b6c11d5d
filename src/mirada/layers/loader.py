"""How a layer gets its tensors: it asks for each by name and shape."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mirada.checkpoint.formats.codes import AnyMatrix
from mirada.checkpoint.weights import Weights
from mirada.core.adapters import AdapterTarget
from mirada.layers.adapters.slots import AdapterSlots
from mirada.ops.interface import Ops, Projection, Role
from mirada.ops.low_rank import Origin
from mirada.ops.place import WHOLE, Place

# Shares follow the groups of quantised weights, unless the largest would then exceed the mean by this factor.
MOST_UNEVEN = 1.15


@dataclass(frozen=True)
class Loader:
    ops: Ops
    weights: Weights
    prefix: str = ""
    decoder: "Loader | None" = None
    """The loader for the decoder's tensors, where the encoder's are treated differently."""
    role: Role | None = None
    """Given to the projections that it reads."""
    place: Place = WHOLE
    norm_offset: float = 0.0
    """Added to the stored weight of each `Norm` that it reads."""
    adapters: AdapterSlots | None = None
    """Where the layers that it loads register, if adapters are enabled."""

    def with_norm_offset(self, offset: float) -> Self:
        return dataclasses.replace(self, norm_offset=offset)

    def with_role(self, role: Role | None) -> Self:
        return dataclasses.replace(self, role=role)

    def without_adapters(self) -> Self:
        """For a weight that is not used through `Linear.__call__`. An adapter that changes it is then refused."""
        return dataclasses.replace(self, adapters=None)

    def for_decoder(self) -> "Loader":
        return dataclasses.replace(self.decoder or self, prefix=self.prefix)

    def at(self, *spellings: str) -> Self:
        """A loader for the tensors under a name. Of several spellings, it takes the first that the checkpoint uses."""
        prefixes = [f"{self.prefix}{spelling}." for spelling in spellings]
        if len(prefixes) > 1:
            for prefix in prefixes:
                if any(name.startswith(prefix) for name in self.weights.names):
                    return dataclasses.replace(self, prefix=prefix)
        return dataclasses.replace(self, prefix=prefixes[0])

    def within(self, name: str | None) -> Self:
        """`at` that name, or this loader itself if there is none."""
        return self if name is None else self.at(name)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights.names

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.weights.shape(self.prefix + name)

    def skip(self, *parts: str) -> None:
        """Leaves out on purpose, unread, any tensors that have these names or are under them."""
        if not parts:
            return
        under = tuple(f"{self.prefix}{part}." for part in parts)
        for name in self.weights.names:
            if name.startswith(self.prefix) and f"{name}.".startswith(under):
                self.weights.skip(name)

    def share(self, hidden: int) -> slice:
        """This device's channels of an MLP."""
        shards = self.place.shards
        largest = max(share.stop - share.start for share in shards.shares(hidden, self.weights.group))
        if largest <= MOST_UNEVEN * hidden / shards.count:
            return shards.share(hidden, self.weights.group)
        return shards.share(hidden)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """As it is stored, in main memory."""
        return self.weights.read(self.prefix + name, shape)

    def constant(self, name: str, *shape: int) -> Tensor:
        """As the operations take it."""
        return self.ops.constant(self.tensor(name, *shape))

    def number(self, name: str) -> float:
        """The value of a tensor of shape [1]. It is 1 where only the tensors' shapes are known."""
        tensor = self.tensor(name, 1)
        return 1.0 if tensor.is_meta else float(tensor)

    def part(self, name: str, shape: tuple[int, ...], rows: slice, columns: slice, *index: int) -> AnyMatrix:
        """Of a matrix, or of the one at `index` in a stack of them."""
        return self.weights.read_part(self.prefix + name, shape, rows, columns, *index)

    def projection(
        self, name: str, outputs: int, *inputs: int, bias: bool, rows: slice | None = None, columns: slice | None = None
    ) -> Projection:
        """A convolution over whole patches is a projection too, of its flattened `inputs`.

        Devices that divide the `columns` add their results up, so only the first of them gets the bias.
        """
        all_rows = slice(0, outputs)
        all_columns = slice(0, inputs[0])
        rows = rows or all_rows
        columns = columns or all_columns
        if rows == all_rows and columns == all_columns:
            weight = self.weights.read_matrix(f"{self.prefix}{name}.weight", (outputs, *inputs))
        else:
            weight = self.part(f"{name}.weight", (outputs, *inputs), rows, columns)
        offsets = self.tensor(f"{name}.bias", outputs)[rows] if bias else None
        if columns.start > 0:
            offsets = None
        if isinstance(weight, Tensor):
            weight = weight.flatten(1)
        projection = Projection(weight, offsets, role=self.role)
        if self.adapters is None:
            return projection
        target = AdapterTarget("linear", self.adapters.in_encoder, (outputs, *inputs), bias)
        flat_columns = slice(0, math.prod(inputs)) if columns == all_columns else columns
        origin = Origin(self.adapters, f"{self.prefix}{name}.weight", target, torch.arange(outputs)[rows], flat_columns)
        return dataclasses.replace(projection, origin=origin)

    def transposed_projection(self, name: str, outputs: int, inputs: int) -> Projection:
        """From the bare tensor of this name, which is [inputs, outputs]."""
        origin = None
        if self.adapters:
            target = AdapterTarget("transposed", self.adapters.in_encoder, (inputs, outputs))
            origin = Origin(self.adapters, self.prefix + name, target, torch.arange(outputs), slice(0, inputs))
        return Projection(self.tensor(name, inputs, outputs).T.contiguous(), origin=origin)
