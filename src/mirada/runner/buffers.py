"""The buffers that describe a step. They are refilled, never replaced, so a recorded step can read them.

All that changes is packed into one run of 32-bit words, which reaches the device in one copy. Block tables stay there,
and the run ends with the changes to them.
"""

import math
from dataclasses import replace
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
    indices: T
    slots: T
    window_slots: T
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
    """[most draws] int32: the row of each draw."""
    settings: Tensor
    """[most draws, SETTINGS] float64: what `Ops.sample` takes for each draw."""


class _Layout(NamedTuple):
    host: _Fields[npt.NDArray[Any]]
    inputs: Inputs
    words: int


class StepBuffers:
    def __init__(
        self,
        ops: Ops,
        rows: int,
        sequences: int,
        blocks: int,
        block_size: int,
        axes: int,
        sliding: bool = False,
        context: int = 0,
        drafts: int = 0,
    ) -> None:
        """`blocks` is the length of a table. With `sliding` layers, or a `context` of so many rows, there are two."""
        self._ops, self._block_size, self._axes, self._sliding, self._context = ops, block_size, axes, sliding, context
        self._sequences, self._most_blocks = min(rows, sequences), blocks
        self._most_draws = sequences * (1 + drafts)
        tables = self._sequences * (2 if sliding or context else 1)
        words = sum(_words(*field) for field in self._shapes(rows)) + 2 * tables * blocks
        self._words = np.zeros(words, np.int32)
        self._host = torch.from_numpy(self._words)
        self._device = self._host.to(ops.device, copy=ops.steps_ahead > 0)  # on a CPU, the same tensor
        self._tables = torch.from_numpy(np.zeros(tables * blocks, np.int32)).to(ops.device)
        self._tabled: list[list[int]] = [[] for _ in range(tables)]  # how each table begins
        self._layouts: dict[int, _Layout] = {}

    def fill(self, chunks: list[Chunk], rows: int, last_draws: dict[int, int]) -> Inputs:
        """Pads the chunks to `rows`. `last_draws` has the number of each sequence's draw in the last step."""
        host, inputs, words = self._layouts.get(rows) or self._lay_out(rows)
        token_ids: list[int] = []
        slots: list[int] = []
        settings: list[float] = []
        starts, lengths, drawn_rows = [], [], []
        row = 0
        for chunk in chunks:
            first, start, count = row, chunk.start, len(chunk.token_ids)
            row += count
            token_ids += chunk.token_ids
            if token_ids[-1] == AWAITED:
                token_ids[-1] = ~last_draws[chunk.sequence]
            slots += slots_of(chunk.blocks, start, count, self._block_size)
            starts.append(first)
            lengths.append(start + count)
            for drawn_row, draw in enumerate(chunk.draws, row - 1 - len(chunk.later)):
                drawn_rows.append(drawn_row)
                settings += settings_of(draw)
        unused = len(host.lengths) - len(chunks)
        host.token_ids[:row], host.slots[:row] = token_ids, slots
        if self._sliding:
            runs = (slots_of(c.side_blocks, c.start, len(c.token_ids), self._block_size) for c in chunks)
            host.window_slots[:] = [slot for run in runs for slot in run] + [-1] * (rows - row)
        elif self._context:
            host.indices[:] = [index for c in chunks for index in range(c.start, c.end)] + [0] * (rows - row)
        host.positions[:, :row] = np.concatenate([chunk.positions for chunk in chunks], axis=1)
        host.starts[:], host.lengths[:] = starts + [row] * (unused + 1), lengths + [0] * unused
        if row < rows:
            host.token_ids[row:], host.slots[row:], host.positions[:, row:] = 0, -1, 0
        if settings:
            host.drawn_rows[: len(drawn_rows)], host.settings.ravel()[: len(settings)] = drawn_rows, settings
        try:
            self._send(words, *self._table_changes(chunks))
        except Exception:  # the engine outlives a shortage of memory, and the changes may not have arrived
            for tabled in self._tabled:
                tabled.clear()
            raise
        return inputs

    def _table_changes(self, chunks: list[Chunk]) -> tuple[list[int], list[int]]:
        places: list[int] = []
        blocks: list[int] = []
        tables = [(index, chunk.blocks) for index, chunk in enumerate(chunks)]
        if self._sliding or self._context:
            tables += [(index, chunk.side_blocks) for index, chunk in enumerate(chunks, self._sequences)]
        for index, table in tables:
            if table != (tabled := self._tabled[index]):
                kept = len(tabled) if table[: len(tabled)] == tabled else 0
                tabled[kept:] = new = table[kept:]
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
        sequences, draws = min(rows, self._sequences), min(rows, self._most_draws)
        return _Fields(
            token_ids=((rows,), torch.int32),
            positions=((self._axes, rows), torch.float32),
            indices=((rows if self._context else 1,), torch.int32),
            slots=((rows,), torch.int32),
            window_slots=((rows if self._sliding else 1,), torch.int32),
            starts=((sequences + 1,), torch.int32),
            lengths=((sequences,), torch.int32),
            drawn_rows=((draws,), torch.int32),
            settings=((draws, SETTINGS), torch.float64),
        )

    def _lay_out(self, rows: int) -> _Layout:
        host, device, start = [], [], 0
        for shape, dtype in self._shapes(rows):
            span = slice(start, start + math.prod(shape) * dtype.itemsize // 4)
            host.append(self._host[span].view(dtype).view(shape).numpy())
            device.append(self._device[span].view(dtype).view(shape))
            start += _words(shape, dtype)
        fields = _Fields(*device)
        own, *side = self._tables.view(-1, self._sequences, self._most_blocks)[:, :rows]
        batch = Batch(
            fields.positions, fields.slots, fields.starts, fields.lengths, own, self._block_size, fields.token_ids
        )
        if self._sliding:
            batch = replace(batch, sliding=replace(batch, slots=fields.window_slots, blocks=side[0]))
        elif self._context:
            lengths = torch.full_like(fields.lengths, self._context)
            cross = replace(batch, lengths=lengths, blocks=side[0], causal=False)
            batch = replace(batch, indices=fields.indices, cross=cross)
        inputs = Inputs(fields.token_ids, batch, fields.drawn_rows, fields.settings)
        self._layouts[rows] = _Layout(_Fields(*host), inputs, start)
        return self._layouts[rows]


def slots_of(blocks: list[int], start: int, count: int, size: int) -> list[int]:
    """Where tokens `start` to `start + count` of a sequence are stored."""
    if count == 1:
        return [blocks[start // size] * size + start % size]
    tokens = np.arange(count) + start % size
    used = np.array(blocks[start // size : math.ceil((start + count) / size)])
    return list((used[tokens // size] * size + tokens % size).tolist())


def _words(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    """Rounded up to 16 bytes, since a kernel is compiled anew for a pointer that is aligned differently."""
    return math.ceil(math.prod(shape) * dtype.itemsize / 16) * 4
