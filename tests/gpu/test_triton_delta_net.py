"""The GPU's Gated DeltaNet against the reference operation, and its check at start."""

import pytest
import torch

pytest.importorskip("triton")

from mirada.ops.cuda.backend import CudaOps
from mirada.ops.cuda.kernels import delta_net
from mirada.ops.interface import Batch, DeltaNetInputs
from mirada.ops.reference.delta_net import gated_delta_net
from tests.support.delta_net import batch_of, mixed_step, random_inputs, random_weights
from tests.support.triton_checks import DEVICE, DTYPES, meta

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def compile_cases(capability):
    weights = random_weights(16, 128, 48, 128, device="meta")
    inputs = DeltaNetInputs(*meta(512, 16480).split([10240, 6144, 48, 48], dim=1))
    batch = Batch(None, *(meta(*shape, dtype=torch.int32) for shape in [(512,), (65,), (64,), (64, 1)]), 16)
    delta_net.gated_delta_net(inputs, weights, meta(100, weights.state_size, dtype=torch.float32), batch)


def step_of(sizes, dtype):
    torch.manual_seed(0)
    weights = random_weights(*sizes, device=DEVICE)
    batch = batch_of(mixed_step(6), padding=2, device=DEVICE)
    inputs = random_inputs(weights, len(batch.slots), dtype)
    for part in inputs:
        part[-2:] = torch.nan
    return inputs, weights, torch.randn(10, weights.state_size).to(DEVICE), batch


def assert_as_the_reference(operation, inputs, weights, states, batch):
    expected_states = states.clone()
    expected = gated_delta_net(inputs, weights, expected_states, batch)
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 1e-4)
    torch.testing.assert_close(operation(inputs, weights, states, batch), expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(states, expected_states, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("sizes", "dtype"), [((1, 5, 2, 19, 2), torch.float32), ((2, 16, 4, 16, 4), DTYPES[-1])], ids=str
)
def test_outputs_and_states_are_the_references(sizes, dtype):
    assert_as_the_reference(delta_net.gated_delta_net, *step_of(sizes, dtype))


@pytest.mark.parametrize("faulty", [False, True])
def test_the_check_compares_states_and_leaves_them_alone(faulty, monkeypatch, tmp_path):
    kernel = delta_net.gated_delta_net

    def keeping_no_state(inputs, weights, states, batch):
        return kernel(inputs, weights, states.clone(), batch)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(delta_net, "gated_delta_net", keeping_no_state if faulty else kernel)
    ops = CudaOps(DEVICE, torch.float32)
    with ops.checks.watching():
        assert_as_the_reference(ops.gated_delta_net, *step_of((1, 8, 1, 8), torch.float32))
    assert ops.checks.all_kernels_stand() != faulty
