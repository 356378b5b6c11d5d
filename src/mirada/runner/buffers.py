"""The buffers that describe a step. They are refilled, never replaced, so a recorded step can read them.

All that changes is packed into one run of 32-bit words, which reaches the device in one copy. Block tables stay there,
and the run ends with the changes to them.
"""

import math
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.core.step import AWAITED, Chunk
from mirada.ops.interface import Batch, Ops
from mirada.runner.sampler import SETTINGS, settings_of

T = TypeVar("T")


class _Fields(NamedTuple, Generic[T]):
    token_ids: T
    positions: T
    slots: T
    starts: T
    lengths: T
    drawn_rows: T
    settings: T


class Inputs(NamedTuple):
    """A step on the device. The same number of rows always gives the same tensors."""

    token_ids: Tensor
    """[rows] int32. The token of the last step's draw number d stands as ~d."""
    batch: Batch
    drawn_rows: Tensor
    """[sequences] int32: the row of each draw."""
    settings: Tensor
    """[sequences, SETTINGS] float64: what `Ops.sample` takes for each draw."""


class _Layout(NamedTuple):
    host: _Fields[npt.NDArray[Any]]
    inputs: Inputs
    words: int


class StepBuffers:
    def __init__(self, ops: Ops, rows: int, sequences: int, blocks: int, block_size: int, axes: int) -> None:
        self._ops, self._block_size, self._axes = ops, block_size, axes
        self._sequences, self._most_blocks = min(rows, sequences), blocks
        words = sum(_words(*field) for field in self._shapes(rows)) + 2 * self._sequences * blocks
        self._words = np.zeros(words, np.int32)
        self._host = torch.from_numpy(self._words)
        self._device = self._host.to(ops.device, copy=ops.steps_ahead > 0)  # on a CPU, the same tensor
        self._tables = torch.from_numpy(np.zeros(self._sequences * blocks, np.int32)).to(ops.device)
        self._tabled: list[list[int]] = [[] for _ in range(self._sequences)]  # how each table begins
        self._layouts: dict[int, _Layout] = {}

    def fill(self, chunks: list[Chunk], rows: int, last_draws: dict[int, int]) -> Inputs:
        """Pads the chunks to `rows`. `last_draws` has the number of each sequence's draw in the last step."""
        host, inputs, words = self._layouts.get(rows) or self._lay_out(rows)
        token_ids: list[int] = []
        slots: list[int] = []
        settings: list[float] = []
        starts, lengths, drawn_rows = [], [], []
        row, size = 0, self._block_size
        for chunk in chunks:
            first, start, count = row, chunk.start, len(chunk.token_ids)
            row += count
            token_ids += chunk.token_ids
            if token_ids[-1] == AWAITED:
                token_ids[-1] = ~last_draws[chunk.sequence]
            if count == 1:
                slots.append(chunk.blocks[start // size] * size + start % size)
            else:
                tokens = np.arange(count) + start % size
                blocks = np.array(chunk.blocks[start // size : math.ceil(chunk.end / size)])
                slots += (blocks[tokens // size] * size + tokens % size).tolist()
            starts.append(first)
            lengths.append(start + count)
            if chunk.draw:
                drawn_rows.append(row - 1)
                settings += settings_of(chunk.draw)
        unused = len(host.lengths) - len(chunks)
        host.token_ids[:row], host.slots[:row] = token_ids, slots
        host.positions[:, :row] = np.concatenate([chunk.positions for chunk in chunks], axis=1)
        host.starts[:], host.lengths[:] = starts + [row] * (unused + 1), lengths + [0] * unused
        if row < rows:
            host.token_ids[row:], host.slots[row:], host.positions[:, row:] = 0, -1, 0
        if settings:
            host.drawn_rows[: len(drawn_rows)], host.settings.ravel()[: len(settings)] = drawn_rows, settings
        self._send(words, *self._table_changes(chunks))
        return inputs

    def _table_changes(self, chunks: list[Chunk]) -> tuple[list[int], list[int]]:
        places: list[int] = []
        blocks: list[int] = []
        for index, (chunk, tabled) in enumerate(zip(chunks, self._tabled, strict=False)):
            if chunk.blocks != tabled:
                kept = len(tabled) if chunk.blocks[: len(tabled)] == tabled else 0
                tabled[kept:] = new = chunk.blocks[kept:]
                places += range(index * self._most_blocks + kept, index * self._most_blocks + len(tabled))
                blocks += new
        return places, blocks

    def _send(self, words: int, places: list[int], blocks: list[int]) -> None:
        middle, end = words + len(places), words + 2 * len(places)
        if places:
            self._words[words:end] = places + blocks
        if self._device is not self._host:
            self._ops.upload(self._host[:end], into=self._device[:end])
        if places:
            self._tables.index_put_((self._device[words:middle],), self._device[middle:end])

    def _shapes(self, rows: int) -> _Fields[tuple[tuple[int, ...], torch.dtype]]:
        sequences = min(rows, self._sequences)
        return _Fields(
            token_ids=((rows,), torch.int32),
            positions=((self._axes, rows), torch.float32),
            slots=((rows,), torch.int32),
            starts=((sequences + 1,), torch.int32),
            lengths=((sequences,), torch.int32),
            drawn_rows=((sequences,), torch.int32),
            settings=((sequences, SETTINGS), torch.float64),
        )

    def _lay_out(self, rows: int) -> _Layout:
        host, device, start = [], [], 0
        for shape, dtype in self._shapes(rows):
            span = slice(start, start + math.prod(shape) * dtype.itemsize // 4)
            host.append(self._host[span].view(dtype).view(shape).numpy())
            device.append(self._device[span].view(dtype).view(shape))
            start += _words(shape, dtype)
        fields = _Fields(*device)
        tables = self._tables.view(self._sequences, -1)[:rows]
        batch = Batch(fields.positions, fields.slots, fields.starts, fields.lengths, tables, self._block_size)
        inputs = Inputs(fields.token_ids, batch, fields.drawn_rows, fields.settings)
        self._layouts[rows] = _Layout(_Fields(*host), inputs, start)
        return self._layouts[rows]


def _words(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    """Rounded up to 16 bytes, since a kernel is compiled anew for a pointer that is aligned differently."""
    return math.ceil(math.prod(shape) * dtype.itemsize / 16) * 4
