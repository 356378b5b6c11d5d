"""Gated DeltaNet in plain PyTorch, one token after the other."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.ops.interface import Batch, DeltaNetInputs, DeltaNetWeights

UNIT_LENGTH_EPS = 1e-6


def gated_delta_net(inputs: DeltaNetInputs, weights: DeltaNetWeights, states: Tensor, batch: Batch) -> Tensor:
    """`Ops.gated_delta_net`, with `states` as [slots, state size] float32. Rows of no sequence give zeros."""
    out = torch.zeros(inputs.gate.shape, dtype=inputs.gate.dtype, device=inputs.gate.device)
    spans = itertools.pairwise(batch.starts.tolist())
    for (first, last), source in zip(spans, batch.blocks[:, 0].tolist(), strict=True):
        if last <= first:
            continue
        state = states[source].clone() if source >= 0 else states.new_zeros(weights.state_size)
        rows = DeltaNetInputs(*(tensor[first:last].float() for tensor in inputs))
        out[first:last] = _one_sequence(rows, weights, state, states, batch.slots[first:last].tolist())
    return out


def _one_sequence(
    inputs: DeltaNetInputs, weights: DeltaNetWeights, state: Tensor, states: Tensor, targets: list[int]
) -> Tensor:
    """Goes on from `state`, [state size], and keeps the state after row i in `states[targets[i]]`."""
    heads, key_dim, value_dim = weights.matrices_shape
    taps, channels = weights.convolution.shape
    matrices, earlier = state.split([heads * key_dim * value_dim, (taps - 1) * channels])
    matrices = matrices.view(heads, key_dim, value_dim)

    history = torch.cat([earlier.view(taps - 1, channels), inputs.qkv])
    convolved = F.silu((history.unfold(0, taps, 1) * weights.convolution.T).sum(dim=2))
    key_width = weights.key_heads * key_dim
    queries, keys, values = convolved.split([key_width, key_width, heads * value_dim], dim=1)
    queries = _unit_heads(queries, weights) * key_dim**-0.5
    keys = _unit_heads(keys, weights)
    values = values.unflatten(1, (heads, value_dim))
    strengths = inputs.beta.sigmoid()
    decays = torch.exp(-weights.decay_rates * F.softplus(inputs.step + weights.step_bias))

    read = torch.empty_like(values)
    for row, target in enumerate(targets):
        matrices *= decays[row, :, None, None]
        recalled = (keys[row, :, None] @ matrices)[:, 0]
        correction = (values[row] - recalled) * strengths[row, :, None]
        matrices += keys[row, :, :, None] * correction[:, None]
        read[row] = (queries[row, :, None] @ matrices)[:, 0]
        if target >= 0:
            states[target] = torch.cat([matrices.flatten(), history[row + 1 : row + taps].flatten()])

    normed = read * torch.rsqrt(read.square().mean(-1, keepdim=True) + weights.eps) * weights.norm
    return normed.flatten(1) * F.silu(inputs.gate)


def _unit_heads(x: Tensor, weights: DeltaNetWeights) -> Tensor:
    """[rows, key heads * key dim] -> [rows, value heads, key dim], each of length 1."""
    x = x.unflatten(1, (weights.key_heads, weights.key_dim))
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS)
    return x.repeat_interleave(len(weights.decay_rates) // weights.key_heads, dim=1)
