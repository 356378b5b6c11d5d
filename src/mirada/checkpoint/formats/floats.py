"""FP8 and NVFP4 matrices, which compressed-tensors and ModelOpt store alike under different names."""

import logging
import math

import torch
from torch import Tensor

from mirada.checkpoint.formats.codes import BlockShape, Coded, Fp8
from mirada.checkpoint.formats.integers import read_as, unpacked
from mirada.checkpoint.tensors import StoredTensors, not_finite
from mirada.core.errors import CheckpointError

logger = logging.getLogger(__name__)

FP8_COLUMNS = 128
"""A GPU keeps FP8 in blocks of this width, so a scale for a whole row is repeated for each."""
NVFP4_GROUP = 16
_HALVES = (0, 1, 2, 3, 4, 6, 8, 12)  # A 4-bit float's magnitude, by its low three bits. The fourth is its sign.
_MIDDLE = 16


def read_fp8(tensors: StoredTensors, name: str, shape: tuple[int, int], scales: Tensor, block: BlockShape) -> Fp8:
    """`scales` are [blocks down, blocks across]."""
    codes = read_as(tensors, name, shape, torch.float8_e4m3fn)
    if block[1] >= shape[1]:
        scales = scales.repeat(1, math.ceil(shape[1] / FP8_COLUMNS))
        block = block[0], FP8_COLUMNS
    matrix = Fp8(codes, scales, block)
    if not codes.is_meta and not matrix.is_finite():
        raise not_finite(name)
    return matrix


def read_nvfp4(
    tensors: StoredTensors, names: tuple[str, str, str], shape: tuple[int, int], divides: bool = False
) -> Coded:
    """`names` are of the 4-bit floats, of their groups' FP8 scales, and of a factor for all, or its inverse."""
    codes_name, scales_name, factor_name = names
    outputs, inputs = shape
    pairs = read_as(tensors, codes_name, (outputs, math.ceil(inputs / 2)), torch.uint8)
    scales = read_as(tensors, scales_name, (outputs, math.ceil(inputs / NVFP4_GROUP)), torch.float8_e4m3fn).float()
    factor = read_scales(tensors, factor_name, 1, 1).float()
    scales = scales / factor if divides else scales * factor
    if not scales.is_meta and not scales.isfinite().all():
        raise CheckpointError(f"tensors {scales_name} and {factor_name} are damaged: some scales are not finite")
    halves = torch.tensor(_HALVES, device=pairs.device)
    code_of = (_MIDDLE + torch.cat([halves, -halves])).byte()
    # Looking whole bytes up takes half as many indices, and gives two codes at once.
    every_pair = unpacked(torch.arange(256, device=pairs.device).byte()[:, None], 4, 2)
    both_of = code_of[every_pair.long()].view(torch.int16).flatten()
    codes = both_of.index_select(0, pairs.flatten().int()).view(torch.uint8).view(outputs, -1)
    return Coded(codes[:, :inputs], scales / 2, None, 5, NVFP4_GROUP)


def scales_shape(tensors: StoredTensors, name: str) -> tuple[int, ...] | None:
    """In two axes. Scales for a whole matrix or for each row may be stored with fewer."""
    stored = tensors.shape(name)
    return stored if stored is None or len(stored) > 1 else (*stored, 1, 1)[:2]


def read_scales(tensors: StoredTensors, name: str, rows: int, columns: int) -> Tensor:
    """[rows, columns], however few axes they are stored with."""
    fits = scales_shape(tensors, name) == (rows, columns)
    return tensors.read_floats(name, (tensors.shape(name) or ()) if fits else (rows, columns)).view(rows, columns)


def note_what_is_not_rounded(activations: bool, cache: bool) -> None:
    """A checkpoint may have been calibrated for rounding more than its weights. Without that it is only more exact."""
    if activations:
        logger.warning("The checkpoint's scheme for activations is not applied: only its weights are quantised so.")
    if cache:
        logger.warning("The checkpoint's scheme for the KV cache is not applied: kv_cache_dtype decides its type.")
