"""Rounds weights to codes on the card as they load, for `quantization="int8"` and `"int4"`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.checkpoint.formats.codes import Coded, Fp8
from mirada.ops.interface import Projection

# By role. A tower always has many rows, so it would only be widened again for each product.
_FOUR_BITS = ("decoder", "decoder_down", "embedding")
_EIGHT_BITS = ("decoder_value", "vocabulary")
_GROUPS = {4: 32, 8: 128}
_AT_ONCE = 1 << 24  # The search takes several times the room of the weights that it works on.
# How many steps more than its codes have a group's range is first cut into. With more, its ends are clipped.
_TRIALS = {4: (0.0, -0.6, -0.3, 0.3, 0.6, 0.9, 1.2, 1.6), 8: (0.0,)}


def rounded_together(parts: Sequence[Projection], quantization: str | None, device: torch.device) -> list[Projection]:
    """For one matrix. It takes the room of its widest part, so the others may as well keep that many bits."""
    if quantization == "int4" and any(part.role in _EIGHT_BITS for part in parts):
        quantization = "int8"
    return [rounded(part, quantization, device) for part in parts]


def rounded(projection: Projection, quantization: str | None, device: torch.device) -> Projection:
    """As that setting asks. Weights that are no larger already stay as they are."""
    if quantization not in ("int8", "int4") or projection.role not in (*_FOUR_BITS, *_EIGHT_BITS):
        return projection
    bits = 4 if quantization == "int4" and projection.role in _FOUR_BITS else 8
    stored = projection.stored
    if isinstance(stored, Coded | Fp8) and (bits == 8 or (isinstance(stored, Coded) and stored.bits == 4)):
        return projection
    weight = projection.weight
    pieces = [_fitted(piece.to(device).float(), bits) for piece in weight.split(max(1, _AT_ONCE // weight.shape[1]))]
    codes, scales, offsets = map(torch.cat, zip(*pieces, strict=True))
    return replace(projection, stored=Coded(codes, scales, offsets, bits, _GROUPS[bits]))


def _fitted(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and offsets of [rows, inputs].

    Each trial rounds a group in another way, and fits a line to those codes by least squares. The closest fit wins.
    """
    inputs = weight.shape[1]
    top = (1 << bits) - 1
    groups = F.pad(weight, (0, -inputs % _GROUPS[bits]), mode="replicate").unflatten(1, (-1, _GROUPS[bits]))
    low, high = groups.aminmax(dim=2, keepdim=True)
    mean = groups.mean(dim=2, keepdim=True)
    from_middle = ((groups - (low + high) / 2) / (high - low)).nan_to_num_(0.0)
    scales = torch.zeros_like(mean)
    offsets = mean
    best_fit = torch.zeros_like(mean)
    for more in _TRIALS[bits]:
        codes = (from_middle * (top + more) + top / 2).round_().clamp_(0, top)
        mean_code = codes.mean(dim=2, keepdim=True)
        codes -= mean_code
        product = (codes * groups).sum(dim=2, keepdim=True)
        slope = product / codes.square().sum(dim=2, keepdim=True).clamp_(min=0.5)
        better = product * slope > best_fit
        best_fit = torch.where(better, product * slope, best_fit)
        scales = torch.where(better, slope, scales)
        offsets = torch.where(better, mean - slope * mean_code, offsets)
    codes = ((groups - offsets) / scales).nan_to_num_(0.0).round_().clamp_(0, top)
    return codes.byte().flatten(1)[:, :inputs], scales[..., 0], offsets[..., 0]
