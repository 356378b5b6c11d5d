"""The native kernel of Gated DeltaNet, against the reference operation."""

import pytest
import torch

from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.interface import DeltaNetInputs
from mirada.ops.reference.delta_net import gated_delta_net
from tests.support.delta_net import batch_of, mixed_step, random_inputs, random_weights

pytestmark = pytest.mark.parametrize("instruction_set", instruction_sets())
SIZES = [(2, 128, 2, 128, 4), (2, 16, 6, 8, 4), (1, 5, 2, 83, 2), (1, 3, 1, 1, 1)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def ops(instruction_set):
    return CpuOps(instruction_set, 2, "float32")


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_outputs_and_states_are_the_references(ops, sizes):
    weights = random_weights(*sizes)
    batch = batch_of(mixed_step(70), padding=2)
    inputs = random_inputs(weights, len(batch.slots))
    states = torch.randn(10, weights.state_size)
    expected_states = states.clone()
    expected = gated_delta_net(inputs, weights, expected_states, batch)
    torch.testing.assert_close(ops.gated_delta_net(inputs, weights, states, batch), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(states, expected_states, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_bits_do_not_depend_on_chunks_neighbours_or_threads(ops, instruction_set, sizes):
    weights = random_weights(*sizes)
    inputs = random_inputs(weights, 75)
    states = torch.full((3, weights.state_size), torch.nan)
    alone = CpuOps(instruction_set, 1, "float32")
    whole = alone.gated_delta_net(inputs, weights, states, batch_of([(-1, [-1] * 74 + [0])]))
    first = 0
    for count in (1, 2, 33, 1, 32, 6):
        rows = DeltaNetInputs(*(torch.cat([part[:3], part[first : first + count]]) for part in inputs))
        batch = batch_of([(-1, [-1, -1, 2]), (1 if first else -1, [-1] * (count - 1) + [1])])
        assert torch.equal(ops.gated_delta_net(rows, weights, states, batch)[3:], whole[first : first + count])
        first += count
    assert torch.equal(states[1], states[0])


def test_a_replay_reads_the_slots_anew(ops):
    weights = random_weights(*SIZES[1])
    inputs = random_inputs(weights, 3)
    states = torch.randn(4, weights.state_size)
    expected_states = states.clone()
    batch = batch_of([(0, [-1, 0]), (1, [1])])
    replay = ops.capture(lambda: ops.gated_delta_net(inputs, weights, states, batch))
    other = batch_of([(2, [3]), (-1, [0, 1])])
    for name in ("starts", "slots", "blocks"):
        getattr(batch, name).copy_(getattr(other, name))
    assert torch.equal(replay(), ops.gated_delta_net(inputs, weights, expected_states, other))
    assert torch.equal(states, expected_states)


@pytest.mark.parametrize("sequences", [[(2, [0])], [(0, [2])]], ids=["read", "written"])
def test_a_slot_beyond_the_cache_is_refused(ops, sequences):
    weights = random_weights(*SIZES[1])
    with pytest.raises(ValueError, match="no such slot"):
        ops.gated_delta_net(random_inputs(weights, 1), weights, torch.zeros(2, weights.state_size), batch_of(sequences))
