"""Random steps of Gated DeltaNet, for the tests of its kernels."""

import itertools

import torch

from mirada.ops.interface import Batch, DeltaNetInputs, DeltaNetWeights


def random_weights(key_heads, key_dim, value_heads, value_dim, taps=4, device="cpu"):
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    rates = torch.rand(value_heads) / 2
    tensors = torch.randn(taps, channels) / 2, rates, torch.randn(value_heads), torch.randn(value_dim)
    return DeltaNetWeights(*(tensor.to(device) for tensor in tensors), 1e-6, key_heads, key_dim)


def random_inputs(weights, rows, dtype=torch.float32):
    """Columns of one tensor, as a model passes them."""
    heads, _, value_dim = weights.matrices_shape
    widths = [weights.convolution.shape[1], heads * value_dim, heads, heads]
    return DeltaNetInputs(*torch.randn(rows, sum(widths)).to(weights.norm.device, dtype).split(widths, dim=1))


def batch_of(sequences, padding=0, device="cpu"):
    """A sequence is the slot that it starts from, and a list with each row's slot."""

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    slots = [slot for _, targets in sequences for slot in targets] + [-1] * padding
    counts = [len(targets) for _, targets in sequences]
    starts = ints([0, *itertools.accumulate(counts)])
    blocks = ints([[source, 99] for source, _ in sequences])
    return Batch(torch.zeros(1, len(slots), device=device), ints(slots), starts, ints(counts), blocks, 16)


def mixed_step(prompt_rows):
    """Every way to use the states, in 10 slots. Slot 9 is left alone, and slot 0 is only read."""
    return [
        (1, [1]),  # This one decodes in place.
        (-1, [-1] * (prompt_rows - 3) + [2, -1, 3]),  # A new prompt leaves a snapshot on its way.
        (99, []),  # A sequence without rows may name any slot.
        (4, [4, 5, 6]),  # Each draft keeps a state.
        (0, [-1, 7]),  # Two prompts go on from one snapshot.
        (0, [8]),
    ]
