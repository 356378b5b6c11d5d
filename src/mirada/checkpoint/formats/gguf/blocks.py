"""Unpacks ggml's blocks of quantised weights into codes and scales. The types that are not here are widened.

The work is done in NumPy, since PyTorch's threads would go on spinning on the cores that pack the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np
import numpy.typing as npt
import torch

from mirada.checkpoint.formats.codes import Coded
from mirada.checkpoint.formats.gguf.header import Bytes

Float32s = npt.NDArray[np.float32]


class _BlockScales(NamedTuple):
    """Each is [blocks, n], and has the meaning of the field of `Coded`."""

    scales: Float32s
    offsets: Float32s | None = None
    units: Float32s | None = None


@dataclass(frozen=True)
class BlockType:
    bits: int
    group: int
    unpack: Callable[[Bytes, Bytes], _BlockScales]
    """From [blocks, their bytes], it fills in the codes, [blocks, their values]."""


def unpack(data: Bytes, kind: str) -> Coded:
    """From [rows, their bytes], of one of the `COMPACT_TYPES`."""
    block_type = COMPACT_TYPES[kind]
    block_values, block_size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = data.reshape(-1, block_size)
    codes = np.empty((len(blocks), block_values), np.uint8)
    with np.errstate(invalid="ignore"):  # Scales that are not finite are reported by the caller.
        scales, offsets, units = block_type.unpack(blocks, codes)
    rows = len(data)
    return Coded(
        codes=torch.from_numpy(codes).view(rows, -1),
        scales=torch.from_numpy(scales).view(rows, -1),
        offsets=None if offsets is None else torch.from_numpy(offsets).view(rows, -1),
        bits=block_type.bits,
        group=block_type.group,
        units=None if units is None else torch.from_numpy(units).view(rows, -1, units.shape[1]),
    )


def _halves(blocks: Bytes, start: int, count: int = 1) -> Float32s:
    """[blocks, count], from the float16 numbers at that byte."""
    return blocks[:, start : start + 2 * count].view(np.float16).astype(np.float32)


def _spread(packed: Bytes, run: int, bits: int, codes: Bytes, shift: int | None = None) -> None:
    """Each `run` of bytes holds several runs of codes, the first of them in the lowest `bits`.

    With a `shift`, these are the upper bits of codes whose lower ones are already there. Eight bytes are handled as one
    word, which NumPy does several times faster.
    """
    words = np.ascontiguousarray(packed).view(np.uint64).reshape(len(packed), -1, run // 8)
    target = codes.view(np.uint64).reshape(len(packed), -1, 8 // bits, run // 8)
    mask = np.uint64(0x0101010101010101 * ((1 << bits) - 1))
    for index in range(8 // bits):
        field = words >> np.uint64(index * bits)
        field &= mask
        if shift is None:
            target[:, :, index] = field
        else:
            field <<= np.uint64(shift)
            target[:, :, index] |= field


def _add_fifth_bits(packed: Bytes, codes: Bytes) -> None:
    codes |= np.unpackbits(packed, axis=1, bitorder="little") << 4


def _q4_0(blocks: Bytes, codes: Bytes) -> _BlockScales:
    _spread(blocks[:, 2:], 16, 4, codes)
    return _BlockScales(_halves(blocks, 0))


def _q4_1(blocks: Bytes, codes: Bytes) -> _BlockScales:
    _spread(blocks[:, 4:], 16, 4, codes)
    return _BlockScales(_halves(blocks, 0), _halves(blocks, 2))


def _q5_0(blocks: Bytes, codes: Bytes) -> _BlockScales:
    _spread(blocks[:, 6:], 16, 4, codes)
    _add_fifth_bits(blocks[:, 2:6], codes)
    return _BlockScales(_halves(blocks, 0))


def _q5_1(blocks: Bytes, codes: Bytes) -> _BlockScales:
    _spread(blocks[:, 8:], 16, 4, codes)
    _add_fifth_bits(blocks[:, 4:8], codes)
    return _BlockScales(_halves(blocks, 0), _halves(blocks, 2))


def _q8_0(blocks: Bytes, codes: Bytes) -> _BlockScales:
    np.bitwise_xor(blocks[:, 2:], 0x80, out=codes)  # This adds 128 to a signed byte.
    return _BlockScales(_halves(blocks, 0))


def _six_bit_scales(blocks: Bytes) -> _BlockScales:
    """Q4_K and Q5_K begin alike: two units, and for each of eight groups a multiple of each."""
    units = _halves(blocks, 0, 2) * np.array([1, -1], np.float32)
    scales, minimums = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return _BlockScales(units[:, :1] * scales, units[:, 1:] * minimums, units)


def _q4_k(blocks: Bytes, codes: Bytes) -> _BlockScales:
    _spread(blocks[:, 16:], 32, 4, codes)
    return _six_bit_scales(blocks)


def _q5_k(blocks: Bytes, codes: Bytes) -> _BlockScales:
    _spread(blocks[:, 48:], 32, 4, codes)
    _spread(blocks[:, 16:48], 32, 1, codes, shift=4)
    return _six_bit_scales(blocks)


def _q6_k(blocks: Bytes, codes: Bytes) -> _BlockScales:
    _spread(blocks[:, :128], 64, 4, codes)
    _spread(blocks[:, 128:192], 32, 2, codes, shift=4)
    units = _halves(blocks, 208)
    return _BlockScales(units * blocks[:, 192:208].view(np.int8), units=units)


COMPACT_TYPES = {
    "Q4_0": BlockType(4, 32, _q4_0),
    "Q4_1": BlockType(4, 32, _q4_1),
    "Q5_0": BlockType(5, 32, _q5_0),
    "Q5_1": BlockType(5, 32, _q5_1),
    "Q8_0": BlockType(8, 32, _q8_0),
    "Q4_K": BlockType(4, 32, _q4_k),
    "Q5_K": BlockType(5, 32, _q5_k),
    "Q6_K": BlockType(6, 16, _q6_k),
}
