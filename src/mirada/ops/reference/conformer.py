"""A Conformer's two ways of looking at the rows just before, in plain PyTorch. Neither waits for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_convolution(x: Tensor, taps: Tensor) -> Tensor:
    """As `Ops.causal_convolution`."""
    return (_windows(_widened(x), len(taps)) * taps.T).sum(dim=-1).to(x.dtype)


def local_attention(queries: Tensor, keys: Tensor, values: Tensor, relative: Tensor, cap: float) -> Tensor:
    """As `Ops.local_attention`."""
    window = len(relative)
    seen_keys = _windows(_widened(keys), window) + relative.flip(0).permute(1, 2, 0)
    scores = torch.einsum("rhd,rhdw->rhw", _widened(queries), seen_keys)
    scores = cap * torch.tanh(scores / cap)
    exists = _windows(torch.ones(len(queries), 1, dtype=torch.bool, device=queries.device), window)
    weights = scores.masked_fill(~exists, -torch.inf).softmax(dim=-1)
    return torch.einsum("rhw,rhdw->rhd", weights, _windows(_widened(values), window)).to(queries.dtype).contiguous()


def _windows(x: Tensor, size: int) -> Tensor:
    """[rows, ...] -> [rows, ..., size]: the rows that end with each, oldest first, with zeros before the first."""
    return F.pad(x, (0, 0) * (x.ndim - 1) + (size - 1, 0)).unfold(0, size, 1)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
