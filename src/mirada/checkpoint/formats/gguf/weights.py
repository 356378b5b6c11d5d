"""Reads GGUF's tensors under the original model's names, one at a time, and leaves quantised matrices as codes."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping

import gguf
import numpy as np
import torch
from torch import Tensor

from mirada.checkpoint.formats.base import TensorFile
from mirada.checkpoint.formats.codes import UNIT_SPAN, AnyMatrix, Coded, cut
from mirada.checkpoint.formats.gguf.blocks import COMPACT_TYPES, unpack
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.checkpoint.formats.gguf.header import Bytes, GgufTensor
from mirada.checkpoint.formats.gguf.sources import Indices, TensorSource
from mirada.checkpoint.tensors import not_finite
from mirada.checkpoint.weights import StoredWeights
from mirada.core.errors import CheckpointError

logger = logging.getLogger(__name__)

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# A large tensor is read in pieces, so that neither its stored bytes nor any temporary is in memory whole.
_PIECE_BYTES = 1 << 20


class GgufWeights(StoredWeights):
    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self._sources = checkpoint.sources()
        super().__init__(dict.fromkeys(self._sources, WidenedTensors(self._sources)))
        kinds = {tensor.kind for source in self._sources.values() for tensor in source.tensors}
        self.group = max((COMPACT_TYPES[kind].group for kind in kinds & COMPACT_TYPES.keys()), default=1)
        widened = sorted(kinds - COMPACT_TYPES.keys() - _FLOAT_TYPES.keys())
        if widened:
            message = "The %s tensors of %s are widened, so they take more memory than in the file; %s are not."
            logger.warning(message, " and ".join(widened), checkpoint.model.name, ", ".join(COMPACT_TYPES))

    def read_matrix(self, name: str, shape: tuple[int, ...]) -> AnyMatrix:
        if not self._is_coded(name, shape):
            return self.read(name, shape)
        return self._read_coded(name, slice(0, shape[0]))

    def read_part(self, name: str, shape: tuple[int, ...], rows: slice, columns: slice, *index: int) -> AnyMatrix:
        if not self._is_coded(name, shape):
            return super().read_part(name, shape, rows, columns, *index)
        return cut(self._read_coded(name, rows), slice(0, rows.stop - rows.start), columns)

    def _is_coded(self, name: str, shape: tuple[int, ...]) -> bool:
        source = self._sources.get(name)
        if source is None or source.shape != shape or len(shape) != 2 or source.restore:
            return False
        kinds = {tensor.kind for tensor in source.tensors}
        return len(kinds) == 1 and kinds <= COMPACT_TYPES.keys()

    def _read_coded(self, name: str, rows: slice) -> Coded:
        source = self._sources[name]

        def decode(data: Bytes, tensor: GgufTensor) -> list[Tensor | None]:
            piece = unpack(data, tensor.kind)
            if not all(np.isfinite(part.numpy()).all() for part in (piece.scales, piece.offsets) if part is not None):
                raise not_finite(name)
            return [piece.codes, piece.scales, piece.offsets, piece.units]

        codes, scales, offsets, units = _read_rows(source, rows, decode)
        assert codes is not None and scales is not None
        block_type = COMPACT_TYPES[source.tensors[0].kind]
        matrix = Coded(codes, scales, offsets, block_type.bits, block_type.group, units)
        self.skip(name)
        return matrix if source.columns is None else _with_columns(matrix, source.columns)


class WidenedTensors(TensorFile):
    """The original's tensors as plain numbers. Quantised ones are widened by the `gguf` package."""

    def __init__(self, sources: Mapping[str, TensorSource]) -> None:
        self._sources = sources

    def names(self) -> list[str]:
        return list(self._sources)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._sources[name].shape

    def read(self, name: str, *part: int | slice) -> Tensor:
        source = self._sources[name]
        rows = slice(0, source.height)
        if part and isinstance(part[0], slice) and not source.restore:
            rows = part[0]
            part = (slice(None), *part[1:])
        is_mixed = len({tensor.kind for tensor in source.tensors}) > 1

        def decode(data: Bytes, tensor: GgufTensor) -> list[Tensor | None]:
            values = _widen(data, tensor).view(-1, *tensor.shape[1:])
            return [values.float() if is_mixed else values]

        [values] = _read_rows(source, rows, decode)
        assert values is not None
        if source.columns is not None:
            values = values[:, source.columns]
        if source.restore:
            with np.errstate(all="ignore"):  # Values that are not finite are reported by the caller.
                restored = source.restore(values.float().numpy())
            values = torch.from_numpy(np.ascontiguousarray(restored, np.float32)).view(source.shape)
        return values[part].contiguous()


def _widen(data: Bytes, tensor: GgufTensor) -> Tensor:
    if tensor.kind in _FLOAT_TYPES:
        return torch.from_numpy(data).view(_FLOAT_TYPES[tensor.kind])
    try:
        with np.errstate(all="ignore"):
            return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.kind]))
    except NotImplementedError:
        raise CheckpointError(f"tensor {tensor.name} is {tensor.kind}, a type that is not supported") from None


def _read_rows(
    source: TensorSource, rows: slice, decode: Callable[[Bytes, GgufTensor], list[Tensor | None]]
) -> list[Tensor | None]:
    """Those rows of the original. `decode` turns [n, a row's bytes] into tensors that have n rows."""
    count = rows.stop - rows.start
    wholes: list[Tensor | None] = []
    for tensor, places, data in _pieces(source, rows):
        parts = decode(data, tensor)
        if not wholes:
            wholes = [None if part is None else _empty_rows(count, part) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            if whole is not None and part is not None:
                _as_bytes(whole)[places] = _as_bytes(part)
    return wholes


def _empty_rows(count: int, like: Tensor) -> Tensor:
    """From NumPy, whose blocks glibc uses again. PyTorch's aligned ones would add a fifth to the peak of a load."""
    rows = np.empty((count, like[0].nbytes), np.uint8)
    return torch.from_numpy(rows).view(like.dtype).view(count, *like.shape[1:])


def _as_bytes(tensor: Tensor) -> Bytes:
    """[rows, their bytes]. NumPy copies on one thread, and has no bfloat16."""
    return tensor.view(len(tensor), -1).view(torch.uint8).numpy()


def _pieces(source: TensorSource, rows: slice) -> Iterator[tuple[GgufTensor, Indices, Bytes]]:
    """The stored bytes of some of the `rows` at a time, with their places among those."""
    wanted = np.arange(rows.start, rows.stop) if source.rows is None else source.rows[rows]
    places = np.argsort(wanted, kind="stable")
    wanted = wanted[places]
    first_row = 0
    for tensor in source.tensors:
        height = tensor.shape[0]
        step = max(1, _PIECE_BYTES * height // tensor.size) if len(tensor.shape) > 1 else height
        for start in range(0, height, step):
            stop = min(start + step, height)
            low, high = np.searchsorted(wanted, [first_row + start, first_row + stop])
            if low < high:
                data = _bytes_of_rows(tensor.rows(start, stop))
                yield tensor, places[low:high], data[wanted[low:high] - first_row - start]
        first_row += height


def _bytes_of_rows(tensor: GgufTensor) -> Bytes:
    return tensor.read().reshape(tensor.shape[0], -1)


def _with_columns(matrix: Coded, columns: Indices) -> Coded:
    """`columns` gives the stored place of each input. Where whole groups move, their scales go with them."""
    groups = columns[:: matrix.group] // matrix.group
    whole_groups = (groups[:, None] * matrix.group + np.arange(matrix.group)).ravel()
    if not np.array_equal(columns, whole_groups):
        return dataclasses.replace(matrix, order=torch.from_numpy(np.argsort(columns)))
    offsets = None if matrix.offsets is None else matrix.offsets[:, groups]
    codes = matrix.codes.unflatten(1, (-1, matrix.group))[:, groups].flatten(1)
    keeps_spans = np.array_equal(columns // UNIT_SPAN, np.arange(len(columns)) // UNIT_SPAN)
    return Coded(
        codes, matrix.scales[:, groups], offsets, matrix.bits, matrix.group, matrix.units if keeps_spans else None
    )
