"""Lays weights of 4 to 8 bits out for `kernels/coded.py`, and reads them back in plain PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.checkpoint.formats.codes import AnyMatrix, Coded
from mirada.ops.cuda.kernels.coded import WORDS, Codes

_SMALLEST_GROUP = 16


def empty_codes(parts: Sequence[AnyMatrix], dtype: torch.dtype, device: torch.device, *stack: int) -> Codes | None:
    """Room for the rows of all `parts`. None unless they are coded in a way that one layout holds."""
    coded = [part for part in parts if isinstance(part, Coded)]
    if len(coded) < len(parts) or not all(part.has_order_of(coded[0]) for part in coded):
        return None
    outputs = sum(part.shape[0] for part in coded)
    inputs = coded[0].shape[1]
    bits = 4 if all(part.bits == 4 for part in coded) else 8
    step = 16 // bits * WORDS
    padded = math.ceil(inputs / step) * step
    group = math.gcd(*(part.group for part in coded if part.group < inputs)) or padded
    if group % WORDS:
        group = math.gcd(group, WORDS)
    if group < _SMALLEST_GROUP:
        return None
    words = torch.empty(*stack, outputs, padded * bits // 16, dtype=torch.int16, device=device)
    lines = torch.zeros(*stack, math.ceil(padded / group), outputs, 2, dtype=dtype, device=device)
    codes = Codes(words, lines, None, bits, group, inputs)
    return codes if coded[0].order is None else with_order(codes)


def with_order(codes: Codes) -> Codes:
    """With room for an order of the columns. It starts as that of the inputs."""
    plain = torch.arange(codes.inputs, dtype=torch.int32, device=codes.words.device)
    return replace(codes, order=plain.repeat(*codes.shape[:-2], 1))


def holds(codes: Codes, part: AnyMatrix) -> bool:
    """Whether `fill` can take it."""
    if not isinstance(part, Coded) or part.bits > codes.bits:
        return False
    return part.group >= codes.inputs or part.group % codes.group == 0


def fill(codes: Codes, rows: slice, part: Coded) -> None:
    """Writes those rows of one matrix. The card does the work."""
    device = codes.words.device
    runs = 16 // codes.bits
    own_middle = 1 << part.bits - 1
    # The middle code stays the middle one, so that it is the offset alone.
    centred = part.codes.to(device).short() + ((1 << codes.bits - 1) - own_middle)
    padded = F.pad(centred, (0, codes.words.shape[1] * runs - codes.inputs))
    shifted = padded.unflatten(1, (-1, runs, WORDS)) << _shifts(codes)
    codes.words[rows] = shifted.sum(dim=2, dtype=torch.int16).flatten(1)
    scales = part.scales.to(device)
    offsets = torch.zeros_like(scales) if part.offsets is None else part.offsets.to(device) + own_middle * scales
    own_groups = torch.arange(0, codes.inputs, codes.group, device=device) // part.group
    codes.lines[: len(own_groups), rows] = torch.stack([scales.t(), offsets.t()], dim=2)[own_groups].to(codes.lines)
    if codes.order is not None and part.order is not None:
        codes.order.copy_(part.order)


def values_of(codes: Codes) -> Tensor:
    """[outputs, inputs] of one matrix, in the order of the inputs and the activations' type."""
    steps = codes.words.unflatten(1, (-1, 1, WORDS))
    centred = ((steps >> _shifts(codes)) & (1 << codes.bits) - 1).flatten(1) - (1 << codes.bits - 1)
    scales, offsets = codes.lines.permute(2, 1, 0)[..., None]
    grouped = F.pad(centred, (0, len(codes.lines) * codes.group - centred.shape[1])).unflatten(1, (-1, codes.group))
    values = torch.addcmul(offsets, grouped.to(scales.dtype), scales).flatten(1)[:, : codes.inputs]
    return in_order_of_inputs(codes, values)


def in_order_of_inputs(codes: Codes, values: Tensor) -> Tensor:
    """From [rows, inputs] in the order of the columns."""
    if codes.order is None:
        return values.contiguous()
    return values.new_empty(values.shape).index_copy_(1, codes.order.long(), values)


def _shifts(codes: Codes) -> Tensor:
    """[runs, 1]: where each run of a step lies in its words."""
    return torch.arange(0, 16, codes.bits, dtype=torch.int16, device=codes.words.device)[:, None]
