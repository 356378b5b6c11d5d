"""What adapters do to one product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.core.adapters import ModuleUpdate
from mirada.layers.adapters.slots import AdapterSlots, Updates
from mirada.ops.interface import Matrix, Ops, Projection
from mirada.ops.low_rank import LowRankSizes, Origin


class AdaptedProduct:
    def __init__(self, ops: Ops, origins: Sequence[Origin]) -> None:
        """`origins` are those of the projections whose outputs the product has side by side."""
        self._ops = ops
        self._origins = origins
        self._adapters: AdapterSlots = origins[0].adapters
        columns = origins[0].columns
        parts = [len(origin.rows) for origin in origins]
        self._sizes = LowRankSizes(columns.stop - columns.start, parts, self._adapters.count, self._adapters.most_rank)
        self._low_ranks = ops.new_low_ranks(self._sizes)
        self._replacements: dict[int, dict[int, Matrix]] = {}
        """By slot and part, the weights that an adapter has whole. Only an encoder takes such."""
        self._adapters.register({origin.name: origin.target for origin in origins}, self._receive)

    @property
    def is_active(self) -> bool:
        return self._adapters.rows is not None

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[rows, inputs] -> [rows, outputs]: the product with the model's matrix, as the rows' adapters change it."""
        ops = self._ops
        rows = self._adapters.rows
        if rows is None:
            return ops.linear(x, matrix)
        replacements = self._replacements.get(rows.on_host[0])
        if not replacements:
            return self._low_ranks.linear(ops, x, matrix, rows.on_device)
        y = ops.linear(x, matrix)
        bounds = self._sizes.bounds
        for part, replacement in replacements.items():
            ops.copy(ops.linear(x, replacement), to=y[:, bounds[part] : bounds[part + 1]])
        self._low_ranks.apply(x, y, rows.on_device)
        return y

    def _receive(self, slot: int, updates: Updates) -> None:
        shares = [_share_of(updates.get(origin.name, ModuleUpdate()), origin) for origin in self._origins]
        self._low_ranks.put(slot, shares)
        self._replacements[slot] = {}
        for part, share in enumerate(shares):
            if share.weight is not None:
                bias = None if share.bias is None else torch.tensor(share.bias)
                self._replacements[slot][part] = self._ops.pack([Projection(torch.tensor(share.weight), bias)])


def _share_of(update: ModuleUpdate, origin: Origin) -> ModuleUpdate:
    """Of the rows and columns that the product has. Devices that divide the columns add their results up, so only the
    first of them adds the offsets."""
    rows = origin.rows.numpy()
    by_output = {
        name: array[rows]
        for name in ("up", "gains", "offsets", "weight", "bias")
        if (array := getattr(update, name)) is not None
    }
    if "offsets" in by_output and origin.columns.start > 0:
        by_output["offsets"].fill(0)
    return ModuleUpdate(down=None if update.down is None else update.down[:, origin.columns], **by_output)
