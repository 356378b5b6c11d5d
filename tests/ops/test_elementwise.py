"""The native gates, clamps and operations of a Conformer, against formulas in float64."""

import math
from typing import get_args

import pytest
import torch
import torch.nn.functional as F

from mirada.ops.activation import Activation
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.interface import Bounds, Ops, Projection
from mirada.ops.reference import ReferenceOps
from mirada.ops.reference.backend import ACTIVATIONS


@pytest.fixture(params=["reference", *instruction_sets()])
def ops(request):
    torch.manual_seed(0)
    if request.param == "reference":
        return ReferenceOps(torch.device("cpu"), torch.float32)
    return CpuOps(request.param, 2, "float32")


def columns(rows, width):
    return (3 * torch.randn(rows, width + 5))[:, 2 : 2 + width]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations_and_gates(ops, activation):
    for rows, width, gate_width in ((1, 1, 1), (300, 77, 77), (5, 33, 1)):
        x = columns(rows, width)
        gate = columns(rows, gate_width)
        activated = ACTIVATIONS[activation](gate.double())
        expected = x * activated
        assert ops.multiply_activated(x, gate, activation) is x
        assert_close(x, expected)
        assert ops.activate(gate, activation) is gate
        assert_close(gate, activated)


def test_factors_and_clamps_are_exact(ops):
    x = columns(300, 77)
    x[3, 4] = torch.nan
    by_row = columns(300, 77)
    by_column = torch.randn(77)
    expected = (x * by_row * by_column * 0.3).clamp(-1, 2)
    ops.clamp(ops.scale(ops.multiply(ops.multiply(x, by_row), by_column), 0.3), -1, 2)
    torch.testing.assert_close(x, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("precision", ["float32", "int12", "int8"])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_a_fused_clamped_product_has_the_bits_of_its_parts(instruction_set, precision):
    torch.manual_seed(0)
    ops = CpuOps(instruction_set, 2, precision)
    matrix = ops.pack([Projection(torch.randn(45, 70) / 8, torch.randn(45), role="tower")])
    for rows in (1, 21):
        x = columns(rows, 70)
        for bounds in (Bounds(), Bounds(-2, 3, -1, 0.5), Bounds(input_max=1), Bounds(output_min=0)):
            assert torch.equal(ops.clamped_linear(x, matrix, bounds), Ops.clamped_linear(ops, x, matrix, bounds))
            factors = columns(rows, 45)
            expected = Ops.clamped_linear(ops, x, matrix, bounds, "gelu_tanh", factors.clone())
            assert ops.clamped_linear(x, matrix, bounds, "gelu_tanh", factors) is factors
            assert torch.equal(factors, expected)


@pytest.mark.parametrize("rows", [1, 3, 200])
def test_causal_convolution(ops, rows):
    x = columns(rows, 77)
    taps = torch.randn(5, 77)
    expected = F.conv1d(F.pad(x.double().T, (4, 0)), taps.double().T[:, None], groups=77).T
    assert_close(ops.causal_convolution(x, taps), expected)


@pytest.mark.parametrize("rows", [1, 7, 150])
def test_local_attention(ops, rows):
    queries, keys, values = torch.randn(rows, 3, 3, 21).unbind(1)
    relative = torch.randn(12, 3, 21)
    ages = torch.arange(rows)[:, None] - torch.arange(rows)
    seen_keys = keys.double() + relative[ages.clamp(0, 11)]
    scores = 5 * torch.tanh((queries[:, None] * seen_keys).sum(dim=-1) / 5)
    weights = scores.masked_fill(((ages < 0) | (ages > 11))[..., None], -math.inf).softmax(dim=1)
    assert_close(ops.local_attention(queries, keys, values, relative, 5), (weights[..., None] * values).sum(dim=1))
