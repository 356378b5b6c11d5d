"""RMS and layer norms, alone or after an add."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _norm(
    x,
    addend,
    weight,
    bias,
    out,
    eps,
    row_stride,
    head_stride,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    vector = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    place = x + (vector // HEADS) * row_stride + (vector % HEADS) * head_stride + columns
    gain = tl.load(weight + columns, inside, other=0.0).to(tl.float32)
    y = tl.load(place, inside, other=0.0).to(tl.float32)
    if addend is not None:
        total = (y + tl.load(addend + vector * WIDTH + columns, inside, other=0.0).to(tl.float32)).to(
            x.dtype.element_ty
        )
        tl.store(place, total, inside)
        y = total.to(tl.float32)
    if bias is not None:
        y = tl.where(inside, y - tl.sum(y, 0) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 0) / WIDTH + eps)
    if bias is not None:
        y = y * gain + tl.load(bias + columns, inside, other=0.0).to(tl.float32)
    else:  # The models round to the gain's type before they multiply.
        y = y.to(weight.dtype.element_ty).to(tl.float32) * gain
    tl.store(out + vector * WIDTH + columns, y.to(out.dtype.element_ty), inside)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, addend: Tensor | None = None) -> Tensor:
    """As `Ops.norm`. An `addend` of x's shape is first added to x, in place. The last axis of x has no gaps."""
    shape = x.shape
    strides = x.stride()
    width = shape[-1]
    heads, head_stride = (shape[1], strides[1]) if len(shape) == 3 else (1, 0)
    block = 1 << (width - 1).bit_length()
    out = x.new_empty(shape)
    addend = None if addend is None else addend.contiguous()
    warps = min(max(block // 256, 1), 16)
    _norm[(shape[0] * heads,)](
        x, addend, weight, bias, out, eps, strides[0], head_stride, width, heads, block, num_warps=warps,
    )  # fmt: skip
    return out
