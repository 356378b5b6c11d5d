"""Products with weights of 4 or 8 bits, which are widened in registers on their way to the tensor cores.

A row of codes is cut into steps of WORDS 16-bit words. Word i of a step holds the step's inputs i, WORDS + i and so on,
from its lowest bits up, so one shift gives a run of neighbouring inputs and nothing has to be interleaved.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from mirada.ops.activation import Activation
from mirada.ops.cuda.kernels.products import ProductPlan, store_tile, tile_columns
from mirada.ops.cuda.kernels.tiles import sum_parts

WORDS = 64
_WORDS = tl.constexpr(WORDS)
_WIDENED_OUTPUTS = 32


@dataclass(frozen=True)
class Codes:
    """One matrix on the card, or a stack of them. A value is offset + scale * (code - 2^(bits - 1))."""

    words: Tensor
    """[..., outputs, steps * WORDS] int16"""
    lines: Tensor
    """[..., groups, outputs, 2]: scales and offsets, of the activations' type. The groups cover whole steps."""
    order: Tensor | None
    """[..., inputs] int32, if column j belongs to input order[j]."""
    bits: int
    group: int
    """A multiple of WORDS, or else 16 or 32."""
    inputs: int

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.inputs

    def __getitem__(self, index: int) -> "Codes":
        """One matrix of a stack."""
        order = None if self.order is None else self.order[index]
        return Codes(self.words[index], self.lines[index], order, self.bits, self.group, self.inputs)


@triton.constexpr_function
def _two_at_once(run: int, bits: int) -> str:
    """`_centred` for two words in a register, in PTX. Triton would take them apart, at four times the instructions.

    In bfloat16, 0x4300 with up to seven low bits is 128 plus those. 0xEA is the truth table of (a & b) | c, and 0x6A
    that of (a & b) ^ c.
    """
    low = "0x000F000F" if bits == 4 else "0x007F007F"
    # Of 8 bits, the highest chooses whether -256 or -128 is added. Of 4 bits, it is always -136.
    rest = "mov.b32 rest, 0xC308C308;" if bits == 4 else "lop3.b32 rest, codes, 0x00800080, 0xC380C380, 0x6A;"
    return f"""{{
        .reg .b32 codes, low, rest, one;
        shr.u32 codes, $1, {run * bits};
        lop3.b32 low, codes, {low}, 0x43004300, 0xEA;
        {rest}
        mov.b32 one, 0x3F803F80;
        fma.rn.bf16x2 $0, low, one, rest;
    }}"""


@triton.jit
def _line(lines, group, columns, outputs):
    """The scales and the offsets of one group, of the shape of `group` and `columns` together."""
    places = group * outputs + columns
    if lines.dtype.element_ty == tl.float32:
        scale = tl.load(lines + 2 * places)
        offset = tl.load(lines + 2 * places + 1)
    else:
        # Only loads of 4 bytes or more are fetched ahead.
        both = tl.load(lines.to(tl.pointer_type(tl.int32)) + places)
        scale = both.to(tl.int16).to(lines.dtype.element_ty, bitcast=True)
        offset = (both >> 16).to(tl.int16).to(lines.dtype.element_ty, bitcast=True)
    return scale, offset


@triton.jit
def _centred(words, RUN: tl.constexpr, BITS: tl.constexpr, TYPE: tl.constexpr):
    """One run's codes less the middle one. Written into a float's mantissa, they need no slow conversion."""
    if tl.bfloat16 == TYPE:
        text: tl.constexpr = _two_at_once(RUN, BITS)
        centred = tl.inline_asm_elementwise(text, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2)
    else:
        codes = (words.to(tl.uint16, bitcast=True) >> RUN * BITS) & ((1 << BITS) - 1)
        centred = ((codes | 0x6400).to(tl.float16, bitcast=True) - (1024 + (1 << BITS - 1))).to(TYPE)
    return centred


@triton.jit
def _values(words, lines, start, columns, outputs, RUN: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr):
    """[columns, WORDS]: one run of a step's words, whose first input is `start`."""
    scale, offset = _line(lines, start // GROUP, columns, outputs)
    scale = scale[:, None]
    offset = offset[:, None]
    for later in tl.static_range(1, _WORDS // GROUP):
        its_scale, its_offset = _line(lines, start // GROUP + later, columns, outputs)
        reached = tl.arange(0, _WORDS)[None, :] >= later * GROUP
        scale = tl.where(reached, its_scale[:, None], scale)
        offset = tl.where(reached, its_offset[:, None], offset)
    return _centred(words, RUN, BITS, lines.dtype.element_ty) * scale + offset


@triton.jit
def coded_tile_product(
    x, rows, row_inside, words, lines, columns, outputs, inputs, first, last,
    BITS: tl.constexpr, GROUP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """These `rows` (int64) of x times these `columns` of the output, over steps `first` to `last`, in float32."""
    RUNS: tl.constexpr = 16 // BITS
    places = tl.arange(0, _WORDS)
    columns = tl.where(columns < outputs, columns, 0)
    own_words = words + columns.to(tl.int64)[:, None] * (tl.cdiv(inputs, RUNS * _WORDS) * _WORDS) + places[None, :]
    own_x = x + rows[None, :] * inputs + places[:, None]
    # The weights are the left operand, since Hopper's tensor cores take only that one from registers.
    total = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        loaded = tl.load(own_words + step * _WORDS)
        for run in tl.static_range(RUNS):
            start = (step * RUNS + run) * _WORDS
            given = tl.load(own_x + start, (start + places < inputs)[:, None] & row_inside[None, :], other=0.0)
            values = _values(loaded, lines, start, columns, outputs, run, BITS, GROUP)
            total = tl.dot(values, given, total, input_precision="ieee")
    return tl.trans(total)


@triton.jit(do_not_specialize=["row_count", "steps"])
def _product(
    x, words, lines, bias, out, stride, row_count, outputs: tl.constexpr, inputs: tl.constexpr, steps,
    BITS: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The grid's third axis splits the inputs into runs of `steps`. Their sums lie side by side in a row of `out`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tile = tl.program_id(1)
    first = tl.program_id(2) * steps
    last = tl.minimum(first + steps, tl.cdiv(inputs, 16 // BITS * _WORDS))
    columns = tile_columns(tile, outputs, GATED, OUTPUTS)
    inside = rows < row_count
    sums = coded_tile_product(x, rows, inside, words, lines, columns, outputs, inputs, first, last, BITS, GROUP, STAGES)
    targets = out + rows * stride + tl.program_id(2) * outputs
    store_tile(sums, bias, targets, inside, tile, outputs, ACTIVATION, GATED, ADD)


@triton.jit
def _row_product(
    x, words, lines, bias, out, outputs: tl.constexpr, inputs: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """One row needs no tensor core. A thread sums a piece of 8 words, which is all in one group, and then scales it."""
    RUNS: tl.constexpr = 16 // BITS
    STEPS: tl.constexpr = (inputs + RUNS * _WORDS - 1) // (RUNS * _WORDS)
    tile = tl.program_id(0)
    columns = tl.minimum(tile_columns(tile, outputs, GATED, OUTPUTS), outputs - 1)[None, :]
    pieces = 8 * tl.arange(0, INPUTS // RUNS // 8)
    within = tl.arange(0, 8)[None, None, :]
    sources = words + columns.to(tl.int64)[:, :, None] * (STEPS * _WORDS) + pieces[:, None, None] + within
    loaded = tl.load(sources, (pieces < STEPS * _WORDS)[:, None, None], other=0, eviction_policy="evict_first")
    total = tl.zeros((INPUTS // RUNS // 8, OUTPUTS), tl.float32)
    for first in range(0, STEPS * _WORDS, INPUTS // RUNS):
        later = first + INPUTS // RUNS
        more = (later + pieces < STEPS * _WORDS)[:, None, None]
        coming = tl.load(sources + later, more, other=0, eviction_policy="evict_first")
        for run in tl.static_range(RUNS):
            starts = tl.multiple_of(first * RUNS + (pieces // _WORDS * RUNS + run) * _WORDS + pieces % _WORDS, 8)
            places = starts[:, None, None] + within
            given = tl.load(x + places, places < inputs, other=0.0).to(tl.float32)
            scale, offset = _line(lines, (tl.minimum(starts, inputs - 1) // GROUP)[:, None], columns, outputs)
            sums = tl.sum(_centred(loaded, run, BITS, lines.dtype.element_ty).to(tl.float32) * given, 2)
            total += sums * scale.to(tl.float32)
            total += tl.sum(given, 2) * offset.to(tl.float32)
        loaded = coming
    row = tl.arange(0, 1)
    store_tile(tl.sum(total, 0)[None, :], bias, out + row, row == 0, tile, outputs, ACTIVATION, GATED, ADD)


def product(
    x: Tensor, codes: Codes, bias: Tensor | None, activation: Activation | None, gated: bool, add_to: Tensor | None,
    plan: ProductPlan,
) -> Tensor:  # fmt: skip
    """As `Ops.linear`, for x [rows, inputs] in the order of the columns. Only one row's tile chooses its `inputs`."""
    outputs, inputs = codes.shape
    tile = plan.tile
    out = x.new_empty((len(x), outputs // 2 if gated else outputs)) if add_to is None else add_to
    if not len(x):
        return out
    if tile.rows == 1:
        _row_product[(triton.cdiv(outputs, tile.outputs),)](
            x.contiguous(), codes.words, codes.lines, bias, out, outputs, inputs, codes.bits, codes.group, activation,
            gated, add_to is not None, tile.outputs, tile.inputs, num_warps=tile.warps,
        )  # fmt: skip
        return out
    whole = plan.runs == 1
    sums = out if whole else x.new_empty((len(x), plan.runs, outputs), dtype=torch.float32)
    steps = triton.cdiv(codes.words.shape[1] // WORDS, plan.runs)
    _product[triton.cdiv(len(x), tile.rows), triton.cdiv(outputs, tile.outputs), plan.runs](
        x.contiguous(), codes.words, codes.lines, bias if whole else None, sums, sums.stride(0), len(x),
        outputs, inputs, steps, codes.bits, codes.group, activation, gated, whole and add_to is not None,
        tile.rows, tile.outputs, tile.stages, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if not whole:
        sum_parts(sums, None, bias, out, add_to is not None)
    return out


@triton.jit(do_not_specialize=["count"])
def _widen(
    words, lines, ids, out, count, outputs: tl.constexpr, inputs: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    RUNS: tl.constexpr = 16 // BITS
    step = tl.program_id(0)
    rows = tl.minimum(tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), count - 1)
    columns = rows if ids is None else tl.load(ids + rows)
    places = tl.arange(0, _WORDS)[None, :]
    loaded = tl.load(words + (columns.to(tl.int64)[:, None] * tl.num_programs(0) + step) * _WORDS + places)
    for run in tl.static_range(RUNS):
        start = (step * RUNS + run) * _WORDS
        values = _values(loaded, lines, start, columns, outputs, run, BITS, GROUP)
        tl.store(out + rows.to(tl.int64)[:, None] * inputs + start + places, values, start + places < inputs)


def widen(codes: Codes, ids: Tensor | None = None) -> Tensor:
    """The weights of those outputs or of all, [outputs, inputs], in the order of the columns."""
    outputs, inputs = codes.shape
    count = outputs if ids is None else len(ids)
    out = codes.lines.new_empty((count, inputs))
    _widen[codes.words.shape[1] // WORDS, triton.cdiv(count, _WIDENED_OUTPUTS)](
        codes.words, codes.lines, None if ids is None else ids.contiguous(), out, count, outputs, inputs,
        codes.bits, codes.group, _WIDENED_OUTPUTS,
    )  # fmt: skip
    return out
