"""What the formats of packed integers share: their words, zero points and activation order."""

import torch
from torch import Tensor

from mirada.checkpoint.formats.codes import Coded
from mirada.checkpoint.tensors import StoredTensors
from mirada.core.errors import CheckpointError

WORD_BITS = 32
PACKED_BITS = (2, 4, 8)
"""The widths that never straddle two bytes."""


def read_as(tensors: StoredTensors, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
    tensor = tensors.read(name, shape)
    if tensor.dtype not in dtypes:
        raise CheckpointError(f"tensor {name} is {tensor.dtype}, but the config makes it {dtypes[0]}")
    return tensor


def skip_if_zero(tensors: StoredTensors, name: str) -> None:
    """For a tensor that some writers store needlessly. With any other values, it is still refused if left unread."""
    if name in tensors.unread:
        tensor = tensors.read(name, tensors.shape(name) or ())
        if not tensor.is_meta and tensor.float().any():
            tensors.unread.add(name)


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """[rows, words] -> [rows, count] uint8. A word holds neighbouring codes, from its lowest bits up."""
    pieces = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits < 8:
        pieces = torch.stack([(pieces >> shift) & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)
    return pieces[:, :count]


def with_zero_points(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, group: int) -> Coded:
    """The matrix scale * (code - zero), from [rows, columns] and [rows, groups]. No `zeros` means the middle code."""
    scales = scales.float().contiguous()
    offsets = None if zeros is None else -(zeros * scales).contiguous()
    return Coded(codes, scales, offsets, bits, group).recoded(4 if bits <= 4 else 8, group)


def activation_order(tensors: StoredTensors, name: str, inputs: int, group: int, expected: bool) -> Tensor | None:
    """`Coded.order`, from the tensor that gives each input's group. `expected` is what the config says.

    An order that is expected is kept even if it moves nothing, so that all experts of a layer have one layout.
    """
    if not expected and name not in tensors.names:
        return None
    groups = read_as(tensors, name, (inputs,), torch.int32, torch.int64).long()
    if groups.is_meta or (not expected and (groups == -1).all()):  # compressed-tensors fills an unused one so.
        return None
    in_turn = torch.arange(inputs) // group
    ranked, order = groups.sort(stable=True)
    if not ranked.equal(in_turn):
        raise CheckpointError(f"tensor {name} is damaged: it does not divide the inputs into groups of {group}")
    return order if group < inputs and (expected or not groups.equal(in_turn)) else None


def in_order(matrix: Coded, order: Tensor | None) -> Coded:
    """From codes that stand in the order of the inputs, beside the scales of their groups."""
    if order is None:
        return matrix
    return Coded(matrix.codes[:, order], matrix.scales, matrix.offsets, matrix.bits, matrix.group, order=order)
