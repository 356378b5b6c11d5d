"""Each back end's low-rank updates against float64."""

import numpy as np
import pytest
import torch

from mirada.core.adapters import NO_SLOT, ModuleUpdate
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.interface import Projection
from mirada.ops.low_rank import LowRankSizes
from mirada.ops.reference import ReferenceOps
from tests.support.low_ranks import SIZES, SLOTS, assert_right, filled


# 12 bits err by about 1/2000 of an update in each of its two matrices, and these updates are about 1.
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("int12", 3e-3)])
@pytest.mark.parametrize("kernels", instruction_sets())
def test_native(kernels, precision, tolerance):
    assert_right(CpuOps(kernels, 2, precision), tolerance)


def test_reference():
    assert_right(ReferenceOps(torch.device("cpu"), torch.float32), 1e-5)


@pytest.mark.parametrize("kernels", instruction_sets())
def test_a_row_has_the_same_bits_among_any_others(kernels):
    low_ranks, _ = filled(CpuOps(kernels, 2, "int12"))
    x = torch.randn(len(SLOTS), SIZES.inputs, generator=torch.Generator().manual_seed(0))
    slots = torch.tensor(SLOTS, dtype=torch.int32)
    together = torch.ones(len(x), sum(SIZES.parts))
    alone = together.clone()
    low_ranks.apply(x, together, slots)
    for row in range(len(x)):
        low_ranks.apply(x[row : row + 1], alone[row : row + 1], slots[row : row + 1])
    assert torch.equal(together, alone)
    assert torch.equal(together[slots == NO_SLOT], torch.ones_like(together)[slots == NO_SLOT])


@pytest.mark.parametrize("kernels", instruction_sets()[:1])
def test_the_native_kernel_stays_within_its_arrays(kernels):
    low_ranks = CpuOps(kernels, 1, "int12").new_low_ranks(LowRankSizes(8, [8], slots=1, rank=4))
    low_ranks.put(0, [ModuleUpdate(np.ones((4, 8), np.float32), np.ones((8, 4), np.float32))])
    first = torch.zeros(1, dtype=torch.int32)
    for inputs, outputs, slots in ((8, 8, first + 1), (8, 7, first), (4096, 8, first), (8, 8, first.repeat(2))):
        with pytest.raises(ValueError, match="add_low_rank"):
            low_ranks.apply(torch.ones(1, inputs), torch.ones(1, outputs), slots)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("kernels", instruction_sets())
def test_updates_beside_the_product_give_the_bits_of_those_after_it(kernels, threads):
    ops = CpuOps(kernels, threads, "int12")
    low_ranks, _ = filled(ops)
    generator = torch.Generator().manual_seed(0)
    matrix = ops.pack([Projection(torch.randn(sum(SIZES.parts), SIZES.inputs, generator=generator))])
    for slots in ([1], [NO_SLOT], SLOTS[:4], SLOTS[-8:], SLOTS):
        x = torch.randn(len(slots), SIZES.inputs, generator=generator)
        own = torch.tensor(slots, dtype=torch.int32)
        expected = ops.linear(x, matrix)
        low_ranks.apply(x, expected, own)
        assert torch.equal(low_ranks.linear(ops, x, matrix, own), expected)
