"""Activations, plain and gated."""

import triton
import triton.language as tl
from torch import Tensor

from mirada.ops.activation import Activation

_BLOCK = 1024


@triton.jit
def activate(x, KIND: tl.constexpr):
    """float32 -> float32. KIND is an `Activation`, or None."""
    if KIND == "silu":
        x = x / (1.0 + tl.exp(-x))
    elif KIND == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        x = x / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif KIND == "quick_gelu":
        x = x / (1.0 + tl.exp(-1.702 * x))
    elif KIND == "sigmoid":
        x = 1.0 / (1.0 + tl.exp(-x))
    return x


@triton.jit
def _activation(x, out, stride, WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    y = activate(tl.load(x + row * stride + columns, inside, other=0.0).to(tl.float32), KIND)
    if GATED:
        main = tl.load(x + row * stride + WIDTH + columns, inside, other=0.0).to(tl.float32)
        y = y.to(out.dtype.element_ty).to(tl.float32) * main
    tl.store(out + row * WIDTH + columns, y.to(out.dtype.element_ty), inside)


def activated(x: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    """[rows, width] -> the same, or, if `gated`, [rows, 2 * width] with the gate first -> [rows, width]."""
    rows = x.shape[0]
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty((rows, width))
    grid = rows, -(-width // _BLOCK)
    _activation[grid](x, out, x.stride(0), width, activation, gated, _BLOCK)
    return out
