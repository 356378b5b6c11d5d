"""A step that is run in two halves, one after the other, hands a recurrent state across the cut."""

import random

import pytest
import torch

from mirada.ops.interface import Batch, DeltaNetInputs, DeltaNetWeights
from mirada.ops.reference.delta_net import gated_delta_net
from mirada.runner.stage import rows_of

HEADS, DIM, CHANNELS, SLOTS = 2, 4, 16, 40


def random_batch(rng):
    """Sequences start from zeros, a snapshot or the slot that they end in. Some rows and one sequence are padding."""
    free = rng.sample(range(SLOTS), SLOTS)
    starts, sources, slots = [0], [], []
    for _ in range(rng.randint(1, 3)):
        slots += [free.pop() if rng.random() < 0.3 else -1 for _ in range(rng.randrange(6))] + [free.pop()]
        sources.append(rng.choice([-1, free.pop(), slots[-1], slots[starts[-1]]]))
        starts.append(len(slots))
    slots += [-1] * rng.randrange(1, 4)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32)

    starts = ints([*starts, starts[-1]])
    blocks = ints([*sources, 0])[:, None]
    return Batch(torch.zeros(1, len(slots)), ints(slots), starts, starts.diff(), blocks, 16, recurrent=True)


@pytest.mark.parametrize("seed", range(12))
def test_any_cut_leaves_the_same_outputs_and_states(seed):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.rand(shape, generator=generator)

    batch = random_batch(random.Random(seed))
    rows = len(batch.slots)
    weights = DeltaNetWeights(draw(4, CHANNELS), draw(HEADS), draw(HEADS), draw(DIM), 1e-6, key_heads=1, key_dim=DIM)
    inputs = DeltaNetInputs(draw(rows, CHANNELS), draw(rows, HEADS * DIM), draw(rows, HEADS), draw(rows, HEADS))
    before = draw(SLOTS, weights.state_size)
    after = before.clone()
    expected = gated_delta_net(inputs, weights, after, batch)
    for cut in range(1, rows):
        states = before.clone()
        outputs = [
            gated_delta_net(DeltaNetInputs(*(part[half] for part in inputs)), weights, states, rows_of(batch, half))
            for half in (slice(0, cut), slice(cut, rows))
        ]
        torch.testing.assert_close(torch.cat(outputs), expected)
        torch.testing.assert_close(states, after)
