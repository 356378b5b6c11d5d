"""Adapters' updates in awkward sizes, and what they must give."""

import numpy as np
import torch

from mirada.core.adapters import NO_SLOT, ModuleUpdate
from mirada.ops.low_rank import LowRankSizes

SIZES = LowRankSizes(inputs=203, parts=[150, 7, 33], slots=3, rank=21)
SLOTS = [2, NO_SLOT, *[0] * 9, 1, 2, 2, NO_SLOT, NO_SLOT, 1, 1, 0]
# For each slot and part: the rank, and whether there are gains and offsets.
_KINDS = [
    [(21, False), (1, True), (16, False)],
    [(0, False), (5, False), (0, True)],
    [(8, True), (0, False), (3, False)],
]


def filled(ops):
    """Each slot has held a larger update before."""
    generator = np.random.default_rng(0)

    def draw(*shape):
        return generator.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[-1]))

    def update(outputs, rank, is_affine):
        factors = (draw(rank, SIZES.inputs), draw(outputs, rank)) if rank else (None, None)
        return ModuleUpdate(*factors, *((1 + draw(outputs), draw(outputs)) if is_affine else ()))

    low_ranks = ops.new_low_ranks(SIZES)
    updates = [[update(outputs, *kind) for outputs, kind in zip(SIZES.parts, own, strict=True)] for own in _KINDS]
    for slot, own in enumerate(updates):
        low_ranks.put(slot, [update(outputs, SIZES.rank, True) for outputs in SIZES.parts])
        low_ranks.put(slot, own)
    return low_ranks, updates


def assert_right(ops, tolerance):
    low_ranks, updates = filled(ops)
    generator = torch.Generator().manual_seed(0)
    for slots in (SLOTS, [2]):
        x = ops.constant(torch.randn(len(SLOTS), SIZES.inputs + 5, generator=generator))[:, 5:]
        y = ops.constant(torch.randn(len(SLOTS), sum(SIZES.parts), generator=generator))
        expected = y.double().cpu().numpy()
        for row, slot in enumerate(np.broadcast_to(slots, len(x))):
            parts = np.split(expected[row], SIZES.bounds[1:-1])
            for part, update in zip(parts, [] if slot == NO_SLOT else updates[slot], strict=False):
                if update.gains is not None:
                    part[:] = part * update.gains + update.offsets
                if update.down is not None:
                    part += update.up @ (update.down @ x[row].double().cpu().numpy())
        low_ranks.apply(x, y, torch.tensor(slots, dtype=torch.int32, device=ops.device))
        np.testing.assert_allclose(y.double().cpu().numpy(), expected, atol=tolerance, rtol=tolerance)
