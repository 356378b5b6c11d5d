"""What encoders for pictures and for sound both do before a tower."""

import numpy as np
import torch
from torch import Tensor

from mirada.core.media import Unit
from mirada.layers.towers.patches import Patches
from mirada.ops.interface import Ops


def upload(ops: Ops, unit: Unit) -> Tensor:
    """The unit's data, in its own shape and type, on the device."""
    return ops.upload(torch.from_numpy(np.require(unit.data, requirements=["C", "W"])))


def whole_units(ops: Ops, lengths: list[int]) -> Patches:
    """For units of these many rows, each of which attends to all of itself, without a rotary."""
    starts = ops.upload(torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)))
    return Patches(starts, starts, None)
