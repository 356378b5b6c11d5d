"""The native kernels under PyTorch's own modules. Tiny towers are too small to reach most of them."""

import pytest
import torch
import torch.nn.functional as F

from mirada.fallback.kernels import NativeKernels
from mirada.fallback.weights import Weight
from mirada.ops.cpu import CpuOps, instruction_sets

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the native kernels are not built")


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return CpuOps(instruction_sets()[0], 1, "float32")


@pytest.mark.parametrize("dim", [13, 72, 104, 512, 1024])
def test_attention(ops, dim):
    tokens = 12_000 // dim
    q, k, v = torch.randn(3, 2, tokens, 3, dim).transpose(2, 3)
    padding = (torch.arange(tokens) < tokens - 2).expand(2, 1, 1, -1)
    for options in ({}, {"scale": 0.03}, {"is_causal": True}, {"attn_mask": padding}, {"attn_mask": padding * 1.0}):
        with NativeKernels(ops):
            ours = F.scaled_dot_product_attention(q, k, v, **options)
        torch.testing.assert_close(ours, F.scaled_dot_product_attention(q, k, v, **options), atol=2e-5, rtol=0)


def test_element_wise_functions_leave_their_input_as_it_is(ops):
    x = torch.randn(2, 101, 400).transpose(1, 2)
    other = torch.randn(2, 400, 101)
    weight, bias = torch.randn(2, 101)
    before = x.clone(), other.clone()
    for function in (
        lambda: F.layer_norm(x, [101], weight, bias, 1e-3),
        lambda: F.layer_norm(x, [101]),
        lambda: F.gelu(x),
        lambda: F.gelu(other, approximate="tanh"),
        lambda: F.silu(other),
        lambda: x + other,
        lambda: x + bias,
        lambda: x.add(other, alpha=2),
    ):
        with NativeKernels(ops):
            ours = function()
        torch.testing.assert_close((x, other), before, atol=0, rtol=0)
        torch.testing.assert_close(ours, function(), atol=2e-5, rtol=0)


def test_a_packed_weight_serves_any_use(ops):
    stored = torch.randn(37, 21).bfloat16()
    bias = torch.randn(37)
    x = torch.randn(2, 5, 21)
    weight = Weight.of(stored, ops, bias)
    weight.pack(ops, None)
    for use in (
        lambda w: F.linear(x, w, bias),
        lambda w: F.linear(x, w),
        lambda w: F.linear(x[:0], w, bias),
        lambda w: F.embedding(torch.tensor([[36, 0]]), w),
        lambda w: x @ w.T,
        lambda w: torch.cat([w, w])[30:40],
        lambda w: w[3].to(w.dtype),
    ):
        torch.testing.assert_close(use(weight), use(stored.float()), atol=2e-5, rtol=0)
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([37]), weight)
