"""The GPU's norms, activations, rotary positions and sampling, against the reference operations."""

from typing import get_args

import pytest
import torch

pytest.importorskip("triton")

from mirada.ops.activation import Activation
from mirada.ops.cuda.kernels import activations, norms, rotary, sampling
from mirada.ops.reference import ReferenceOps
from mirada.ops.reference.backend import ACTIVATIONS
from tests.support.triton_checks import DEVICE, DTYPES, meta

# The interpreter computes in numpy, which warns of the infinities that masks then drop.
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
REFERENCE = ReferenceOps(DEVICE, torch.float32)


def compile_cases(capability):
    norms.norm(meta(4096, 2048), meta(2048), None, 1e-6, meta(4096, 2048))
    norms.norm(meta(4096, 5120), meta(5120), meta(5120), 1e-6)
    norms.norm(meta(7, 32, 128)[:, :16], meta(128), None, 1e-6)
    norms.norm(meta(7, 1024), meta(1024, dtype=torch.float32), None, 1e-6)
    for kind in get_args(Activation):
        activations.activated(meta(4096, 6840), kind, kind == "silu")
    table = rotary.table(meta(3, 77, dtype=torch.float32), meta(36, dtype=torch.float32), meta(36, dtype=torch.int32))
    rotary.rotate(meta(77, 3, 16, 72)[:, 1], table)
    sampling.sample(meta(64, 151936, dtype=torch.float32), meta(64, 5, dtype=torch.float64))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(result, expected):
    """Within two roundings in 16 bits."""
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 1e-5)
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (3, 72), (2, 1152), (3, 5, 24)], ids=str)
def test_norm(shape, centred, dtype):
    x = (random(*(size + 2 for size in shape), dtype=dtype) + 3)[tuple(slice(1, size + 1) for size in shape)]
    weights = (random(shape[-1], dtype=dtype), random(shape[-1], dtype=dtype) if centred else None, 1e-2)
    assert_close(norms.norm(x, *weights), REFERENCE.norm(x, *weights))
    addend = random(*shape, dtype=dtype)
    total = x + addend
    assert_close(norms.norm(x, *weights, addend), REFERENCE.norm(total, *weights))
    assert torch.equal(x, total)


def test_a_norm_with_a_float32_weight_rounds_only_its_result():
    x = random(3, 256, dtype=torch.float16)
    weight = 1 + random(256) / 10
    expected = torch.nn.functional.rms_norm(x.float(), [256], weight, 1e-6).half()
    assert (norms.norm(x, weight, None, 1e-6) == expected).float().mean() > 0.99


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", list(ACTIVATIONS))
def test_activations(kind, dtype):
    x = 3 * random(2, 2 * 1100, dtype=dtype)
    x[0, :4] = torch.tensor([-200, 200, 0, -20])
    assert_close(activations.activated(x[:, :1030], kind, False), ACTIVATIONS[kind](x[:, :1030]))
    assert_close(activations.activated(x, kind, True), ACTIVATIONS[kind](x[:, :1100]) * x[:, 1100:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "heads", "dim", "pairs"), [(1, 1, 2, 1), (11, 3, 72, 36), (2, 18, 32, 10)])
def test_rotary(rows, heads, dim, pairs, dtype):
    positions = torch.randint(200_000, (3, 20)).float().to(DEVICE)[:, :rows]
    arguments = positions, torch.rand(pairs).to(DEVICE), torch.randint(3, (pairs,), dtype=torch.int32).to(DEVICE)
    table = rotary.table(*arguments)
    assert_close(table, REFERENCE.rotary_table(*arguments))
    x = random(rows, 3, heads, dim, dtype=dtype)
    expected = x.clone()
    rotary.rotate(x[:, 1], table)
    REFERENCE.rotate(expected[:, 1], table)
    assert_close(x, expected)


def sampled(logits, settings):
    return sampling.sample(logits, torch.tensor(settings, dtype=torch.float64)).tolist()


@pytest.mark.parametrize(("size", "ties"), [(50, False), (5001, False), (5001, True)])
def test_sampling_draws_the_references_token(size, ties):
    filters = [(0, 1, 0), (1, 1, 0), (5, 1, 0), (30, 0.8, 0), (-1, 0.9, 0), (0, 1, 0.05), (7, 0.6, 0.2), (2**40, 1, 1)]
    heats = [0.7, 3] if ties else [1.3]
    settings = [(0, 5, 0.5, 0, 0.9), *((t, *rest, torch.rand(()).item()) for t in heats for rest in filters)]
    logits = 2 * random(len(settings), size)
    logits = logits.round() if ties else logits
    logits[::2, ::3] = -torch.inf
    assert sampled(logits, settings) == REFERENCE.sample(logits, torch.tensor(settings, dtype=torch.float64)).tolist()


def test_sampling_a_whole_vocabulary():
    settings = [(0.7, 20, 0.8, 0, 0.9)]
    logits = 3 * random(1, 151936)
    assert sampled(logits, settings) == REFERENCE.sample(logits, torch.tensor(settings, dtype=torch.float64)).tolist()


@pytest.mark.parametrize("temperature", [1e-40, 1, 1e300])
def test_the_ends_of_the_range_draw_allowed_tokens(temperature):
    logits = torch.full((2, 9001), -torch.inf, device=DEVICE)
    logits[:, [4100, 5000]] = torch.tensor([-0.0, 0.0], device=DEVICE)
    assert sampled(logits, [(temperature, 3, 1e-9, 0, uniform) for uniform in (0, 1 - 2**-53)]) == [4100, 5000]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_give_a_token_of_the_vocabulary(value):
    logits = random(4, 1500)
    logits[:2], logits[2:, 1::2] = value, value
    assert all(0 <= token < 1500 for token in sampled(logits, [(0, 0, 1, 0, 0.5), (1, 2, 0.9, 0, 0.99)] * 2))
