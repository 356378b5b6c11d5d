"""Gated DeltaNet in three launches: the convolution, the recurrence, and the gated norm.

Only the recurrence writes states, and each of its programs owns its share of them, so a slot may be written in place.
The launches depend on shapes alone. Rows past `starts[-1]` are padding: they touch no state, and give zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mirada.ops.cuda.kernels.activations import activate
from mirada.ops.interface import Batch, DeltaNetInputs, DeltaNetWeights
from mirada.ops.reference.delta_net import UNIT_LENGTH_EPS

_CHANNELS = 1024  # A program of the convolution takes so many of one row.
_COLUMNS = 16  # A program of the recurrence keeps so many of one head's matrix in its registers.
_HEADS = 8  # A program of the norm takes so many of one row.


@triton.jit(do_not_specialize=["starts", "sources", "source_stride", "sequences"])
def _convolve(
    qkv, convolution, states, out, starts, sources, source_stride, sequences, qkv_stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, MATRICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, blocks of channels). A state has MATRICES floats before the convolution's earlier inputs."""
    row = tl.program_id(0).to(tl.int64)
    ended = tl.zeros([512], tl.int32)
    for base in range(0, sequences, 512):
        later = base + 1 + tl.arange(0, 512)
        ended += ((later <= sequences) & (tl.load(starts + later, later <= sequences, other=0) <= row)).to(tl.int32)
    sequence = tl.sum(ended, 0)
    if sequence == sequences:
        return
    place = row - tl.load(starts + sequence)
    source = tl.load(sources + sequence * source_stride).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    earlier = states + source * (MATRICES + (TAPS - 1) * CHANNELS) + MATRICES + channels
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        is_new = place + tap >= TAPS - 1
        new = tl.load(qkv + (row + tap - (TAPS - 1)) * qkv_stride + channels, inside & is_new, other=0.0)
        old = tl.load(earlier + (place + tap) * CHANNELS, inside & ~is_new & (source >= 0), other=0.0)
        total += (new.to(tl.float32) + old) * tl.load(convolution + tap * CHANNELS + channels, inside, other=0.0)
    tl.store(out + row * CHANNELS + channels, activate(total, "silu"), inside)


@triton.jit
def _unit_length(x, EPS: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, 0) + EPS)


@triton.jit(do_not_specialize=["starts", "sources", "targets", "source_stride"])
def _recur(
    convolved, qkv, beta, step, decay_rates, step_bias, states, out, starts, sources, targets, source_stride,
    qkv_stride, beta_stride, step_stride, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, TAPS: tl.constexpr, EPS: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
    AGES: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    """Grid: (sequences, HEADS, blocks of columns). A program also keeps SHARE channels of the convolution's inputs.

    LINES and AGES are the powers of two that hold KEY_DIM and TAPS - 1.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    MATRICES: tl.constexpr = HEADS * KEY_DIM * DIM
    STATE: tl.constexpr = MATRICES + (TAPS - 1) * CHANNELS
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    first = tl.load(starts + sequence).to(tl.int64)
    count = tl.load(starts + sequence + 1) - tl.load(starts + sequence)
    if count <= 0:
        return
    lines = tl.arange(0, LINES)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    cells = (head * KEY_DIM + lines[:, None]) * DIM + columns[None, :]
    real_cells = (lines[:, None] < KEY_DIM) & (columns[None, :] < DIM)
    ages = tl.arange(0, AGES)
    channels = (head * tl.num_programs(2) + tl.program_id(2)) * SHARE + tl.arange(0, SHARE)
    inputs = MATRICES + ages[:, None] * CHANNELS + channels[None, :]
    real_inputs = (ages[:, None] < TAPS - 1) & (channels[None, :] < CHANNELS)

    source = tl.load(sources + sequence * source_stride).to(tl.int64)
    matrix = tl.load(states + source * STATE + cells, real_cells & (source >= 0), other=0.0)
    earlier = tl.load(states + source * STATE + inputs, real_inputs & (source >= 0), other=0.0)
    tl.debug_barrier()  # Every thread has read the old state before any overwrites it.
    rate = tl.load(decay_rates + head)
    bias = tl.load(step_bias + head)
    query_channels = head // (HEADS // KEY_HEADS) * KEY_DIM + lines
    for place in range(count):
        row = first + place
        own = convolved + row * CHANNELS
        query = _unit_length(tl.load(own + query_channels, lines < KEY_DIM, other=0.0), EPS) * KEY_DIM**-0.5
        key = _unit_length(tl.load(own + KEY_HEADS * KEY_DIM + query_channels, lines < KEY_DIM, other=0.0), EPS)
        value = tl.load(own + 2 * KEY_HEADS * KEY_DIM + head * DIM + columns, columns < DIM, other=0.0)
        strength = activate(tl.load(beta + row * beta_stride + head).to(tl.float32), "sigmoid")
        time = tl.load(step + row * step_stride + head).to(tl.float32) + bias
        matrix *= tl.exp(-rate * (tl.maximum(time, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(time)))))
        correction = (value - tl.sum(matrix * key[:, None], 0)) * strength
        matrix += key[:, None] * correction[None, :]
        tl.store(out + (row * HEADS + head) * DIM + columns, tl.sum(matrix * query[:, None], 0), columns < DIM)

        target = tl.load(targets + row).to(tl.int64)
        if target >= 0:
            tl.store(states + target * STATE + cells, matrix, real_cells)
            # These count from the oldest of the earlier inputs, and go on into the sequence's rows.
            kept = place + 1 + ages
            new_rows = (first + kept - (TAPS - 1))[:, None] * qkv_stride + channels[None, :]
            is_new = kept[:, None] >= TAPS - 1
            new = tl.load(qkv + new_rows, real_inputs & is_new, other=0.0).to(tl.float32)
            old = tl.sum(tl.where(kept[:, None, None] == ages[None, :, None], earlier[None, :, :], 0.0), 1)
            tl.store(states + target * STATE + inputs, tl.where(is_new, new, old), real_inputs)


@triton.jit(do_not_specialize=["starts", "sequences"])
def _gated_norm(
    x, gate, gain, out, starts, sequences, gate_stride, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, blocks of heads)."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    channels = heads * DIM + columns
    inside = (heads < HEADS) & (columns < DIM)
    real = inside & (row < tl.load(starts + sequences))
    y = tl.load(x + row * (HEADS * DIM) + channels, real, other=0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1) / DIM + eps)[:, None] * tl.load(gain + columns, columns < DIM, other=0.0)
    y *= activate(tl.load(gate + row * gate_stride + channels, real, other=0.0).to(tl.float32), "silu")
    tl.store(out + row * (HEADS * DIM) + channels, y.to(out.dtype.element_ty), inside)


def gated_delta_net(inputs: DeltaNetInputs, weights: DeltaNetWeights, states: Tensor, batch: Batch) -> Tensor:
    """As `Ops.gated_delta_net`, with `states` as [slots, state size] float32, contiguous."""
    qkv, gate, beta, step = inputs
    heads, key_dim, dim = weights.matrices_shape
    taps, channels = weights.convolution.shape
    rows = len(qkv)
    sequences = len(batch.blocks)
    power_of_two = triton.next_power_of_2

    convolved = qkv.new_empty(qkv.shape, dtype=torch.float32)
    _convolve[rows, triton.cdiv(channels, _CHANNELS)](
        qkv, weights.convolution, states, convolved, batch.starts, batch.blocks, batch.blocks.stride(0), sequences,
        qkv.stride(0), channels, taps, heads * key_dim * dim, _CHANNELS,
    )  # fmt: skip

    read = gate.new_empty(gate.shape, dtype=torch.float32)
    strips = triton.cdiv(dim, _COLUMNS)
    _recur[sequences, heads, strips](
        convolved, qkv, beta, step, weights.decay_rates, weights.step_bias, states, read, batch.starts, batch.blocks,
        batch.slots, batch.blocks.stride(0), qkv.stride(0), beta.stride(0), step.stride(0), weights.key_heads, key_dim,
        heads, dim, taps, UNIT_LENGTH_EPS, power_of_two(key_dim), _COLUMNS, power_of_two(taps),
        power_of_two(triton.cdiv(channels, heads * strips)), num_warps=1,
    )  # fmt: skip

    out = gate.new_empty(gate.shape)
    _gated_norm[rows, triton.cdiv(heads, _HEADS)](
        read, gate, weights.norm, out, batch.starts, sequences, gate.stride(0), weights.eps, heads, dim, _HEADS,
        power_of_two(dim),
    )  # fmt: skip
    return out
