"""The buffers that describe a step. They are refilled, never replaced, so a recorded step can read them.

All that changes is packed into one run of 32-bit words, which reaches the device in one copy. Block tables stay there,
and the run ends with the changes to them.
"""

import math
import struct
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.core.step import AWAITED, Chunk
from mirada.ops.interface import Batch, Ops
from mirada.runner.sampler import SETTINGS, settings_of
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.base import CacheKind
from mirada.scheduler.caches.recurrent import NO_STATE, RecurrentCache, states_left
from mirada.scheduler.drafting import most_samples

T = TypeVar("T")
Array = npt.NDArray[Any]

ALIGNMENT = 4  # It is in words. A kernel is compiled anew for a pointer that is aligned differently.


class Inputs(NamedTuple):
    """A step on the device. The same number of rows always gives the same tensors."""

    token_ids: Tensor
    """[rows] int32. The token of the last step's sample number n stands as ~n."""
    batch: Batch
    sampled_rows: Tensor
    """[most samples] int32: the row of each sample."""
    settings: Tensor
    """[most samples, SETTINGS] float64: what `Ops.sample` takes for each sample."""


class _Fields(NamedTuple, Generic[T]):
    """The parts of the run, in order. `Inputs` and `Batch` explain them. `slots` has a row for each cache group."""

    token_ids: T
    positions: T
    indices: T
    ahead: T
    slots: T
    starts: T
    lengths: T
    sampled_rows: T
    settings: T


class _Views(NamedTuple):
    """The run as it is laid out for one number of rows."""

    host: _Fields[Array]
    inputs: Inputs
    words: int


class _BlockTables:
    """The tables of one cache group on the device, with a row for each chunk of a step."""

    def __init__(self, ops: Ops, kind: CacheKind, sequences: int, length: int) -> None:
        self.kind = kind
        self._length = length
        # NumPy's zeros take no main memory until they are written.
        self.entries = torch.from_numpy(np.zeros(sequences * length, np.int32)).to(ops.device)
        """[sequences * length] int32"""
        self._sent: list[list[int]] = [[] for _ in range(sequences)]
        """How each row begins."""

    def first_rows(self, count: int) -> Tensor:
        """[at most count, length] int32"""
        return self.entries.view(-1, self._length)[:count]

    def changes(self, tables: list[list[int]]) -> list[int]:
        """What makes the rows begin with these tables: some places in `entries`, and then a block for each place."""
        places: list[int] = []
        blocks: list[int] = []
        for row, table in enumerate(tables):
            if len(table) > self._length:
                table = table[: self._length]
            sent = self._sent[row]
            if table == sent:
                continue
            kept = len(sent) if table[: len(sent)] == sent else 0
            added = table[kept:]
            sent[kept:] = added
            places += range(row * self._length + kept, row * self._length + len(table))
            blocks += added
        return places + blocks

    def forget(self) -> None:
        """From now on, every row counts as changed."""
        for sent in self._sent:
            sent.clear()


class StepBuffers:
    def __init__(self, ops: Ops, budgets: Budgets, rows: int, sequences: int, axes: int) -> None:
        """`rows` and `sequences` are the most in a step, padding included. Positions have so many `axes`."""
        self._ops = ops
        self._block_size = budgets.block_size
        self._axes = axes
        self._has_spans = budgets.span_tokens > 0
        self._sequences = min(rows, sequences)
        self._most_samples = most_samples(budgets)
        longest = min(budgets.max_model_len, budgets.kv_cache_tokens)
        self._tables = [
            _BlockTables(ops, kind, self._sequences, kind.table_length(longest, budgets.block_size))
            for kind, _ in budgets.caches
        ]
        field_words = sum(_aligned(_words(shape, dtype)) for shape, dtype in self._shapes(rows))
        change_words = sum(2 * len(tables.entries) for tables in self._tables)
        self._words = np.zeros(field_words + change_words, np.int32)
        self._host = torch.from_numpy(self._words)
        # On a CPU this is the very same tensor, unless a step may still read it while the next one is written.
        self._device = self._host.to(ops.device, copy=ops.steps_ahead > 0)
        self._paged_groups = [group for group, (kind, _) in enumerate(budgets.caches) if kind.follows_tokens]
        self._recurrent_groups = [
            group for group, (kind, _) in enumerate(budgets.caches) if isinstance(kind, RecurrentCache)
        ]
        self._views: dict[int, _Views] = {}

    def fill(self, chunks: list[Chunk], rows: int, last_samples: dict[int, int]) -> Inputs:
        """Pads the chunks to `rows`. `last_samples` has the number of each sequence's sample in the last step."""
        host, inputs, words = self._views.get(rows) or self._lay_out(rows)
        starts = self._fill_tokens(host, chunks, last_samples)
        self._fill_samples(host, chunks, starts)
        # Lists are faster for the few rows of each stream, and arrays for the many rows of a prefill.
        streams = [chunk for chunk in chunks if chunk.positions is None]
        self._place_streams(host, streams)
        for number in range(len(streams), len(chunks)):
            self._place_prefill(host, chunks[number], slice(starts[number], starts[number + 1]))
        for group in self._recurrent_groups:
            self._place_states(host.slots[group], chunks, starts, group)
        if self._has_spans:
            _fill_ahead(host.ahead, chunks, starts)
        if starts[-1] < rows:
            self._place_padding(host, starts[-1])
        try:
            self._send(words, chunks)
        except Exception:
            # The engine outlives a shortage of memory, and the changes may not have reached the device.
            for tables in self._tables:
                tables.forget()
            raise
        return inputs

    def _fill_tokens(self, host: _Fields[Array], chunks: list[Chunk], last_samples: dict[int, int]) -> list[int]:
        """Returns the first row of each chunk, and then the number of rows."""
        token_ids: list[int] = []
        starts = [0]
        lengths = []
        for chunk in chunks:
            token_ids += chunk.token_ids
            if token_ids[-1] == AWAITED:
                token_ids[-1] = ~last_samples[chunk.sequence]
            starts.append(len(token_ids))
            lengths.append(chunk.start + len(chunk.token_ids))
        unused = len(host.lengths) - len(chunks)
        _write(host.token_ids, token_ids)
        _write(host.starts, starts + [len(token_ids)] * unused)
        _write(host.lengths, lengths + [0] * unused)
        return starts

    def _fill_samples(self, host: _Fields[Array], chunks: list[Chunk], starts: list[int]) -> None:
        rows: list[int] = []
        settings: list[float] = []
        for chunk, end in zip(chunks, starts[1:], strict=True):
            row = end - len(chunk.samples)
            for sample in chunk.samples:
                rows.append(row)
                settings += settings_of(sample)
                row += 1
        _write(host.sampled_rows, rows)
        _write(host.settings, settings)

    def _place_streams(self, host: _Fields[Array], chunks: list[Chunk]) -> None:
        """Writes each row's index in its sequence, its rotary position, and its slots. These are the first rows."""
        size = self._block_size
        rows = [(chunk, index) for chunk in chunks for index in range(chunk.start, chunk.start + len(chunk.token_ids))]
        _write(host.indices, [index for _, index in rows])
        positions = [index + chunk.position_offset for chunk, index in rows]
        for axis in range(self._axes):
            _write(host.positions[axis], positions)
        for group in self._paged_groups:
            slots = [chunk.tables[group][index // size] * size + index % size for chunk, index in rows]
            _write(host.slots[group], slots)

    def _place_prefill(self, host: _Fields[Array], chunk: Chunk, rows: slice) -> None:
        host.indices[rows] = np.arange(chunk.start, chunk.end, dtype=np.int32)
        host.positions[:, rows] = chunk.positions
        for group in self._paged_groups:
            host.slots[group, rows] = slots_of(chunk.tables[group], chunk.start, chunk.end, self._block_size)

    def _place_states(self, slots: Array, chunks: list[Chunk], starts: list[int], group: int) -> None:
        """Gives a slot to the rows that leave a state. A draft head may have filled fewer rows than have one."""
        slots[:] = NO_STATE
        for chunk, first_row in zip(chunks, starts, strict=False):
            for index, block in states_left(chunk.tables[group]):
                if index < chunk.end:
                    slots[first_row + index - chunk.start] = block

    def _place_padding(self, host: _Fields[Array], first: int) -> None:
        host.token_ids[first:] = 0
        host.indices[first:] = 0
        host.positions[:, first:] = 0
        host.slots[:, first:] = -1

    def _send(self, words: int, chunks: list[Chunk]) -> None:
        """Copies the first `words` of the run to the device, and brings the tables there up to date."""
        changed = []
        for group, tables in enumerate(self._tables):
            if changes := tables.changes([chunk.tables[group] for chunk in chunks]):
                _write(self._words[words:], changes)
                changed.append((tables, words, len(changes) // 2))
                words += len(changes)
        if self._device is not self._host:
            self._ops.upload(self._host[:words], into=self._device[:words])
        for tables, start, count in changed:
            middle = start + count
            tables.entries.index_put_((self._device[start:middle],), self._device[middle : middle + count])

    def _shapes(self, rows: int) -> _Fields[tuple[tuple[int, ...], torch.dtype]]:
        sequences = min(rows, self._sequences)
        samples = min(rows, self._most_samples)
        return _Fields(
            token_ids=((rows,), torch.int32),
            positions=((self._axes, rows), torch.float32),
            indices=((rows,), torch.int32),
            ahead=((rows if self._has_spans else 0,), torch.int32),
            slots=((len(self._tables), _aligned(rows)), torch.int32),
            starts=((sequences + 1,), torch.int32),
            lengths=((sequences,), torch.int32),
            sampled_rows=((samples,), torch.int32),
            settings=((samples, SETTINGS), torch.float64),
        )

    def _lay_out(self, rows: int) -> _Views:
        host = []
        device = []
        start = 0
        for shape, dtype in self._shapes(rows):
            span = slice(start, start + _words(shape, dtype))
            host.append(self._host[span].view(dtype).view(shape).numpy())
            device.append(self._device[span].view(dtype).view(shape))
            start = _aligned(span.stop)
        fields = _Fields(*device)
        inputs = Inputs(fields.token_ids, self._batch(fields, rows), fields.sampled_rows, fields.settings)
        self._views[rows] = _Views(_Fields(*host), inputs, start)
        return self._views[rows]

    def _batch(self, fields: _Fields[Tensor], rows: int) -> Batch:
        """The rows in the first cache group, with the same rows in each other group."""
        first = Batch(
            positions=fields.positions,
            slots=fields.slots[0, :rows],
            starts=fields.starts,
            lengths=fields.lengths,
            blocks=self._tables[0].first_rows(rows),
            block_size=self._block_size,
            token_ids=fields.token_ids,
            indices=fields.indices,
            ahead=fields.ahead if self._has_spans else None,
        )
        groups = {}
        for group, tables in enumerate(self._tables[1:], 1):
            batch = replace(first, blocks=tables.first_rows(rows))
            if tables.kind.follows_tokens:
                batch = replace(batch, slots=fields.slots[group, :rows])
            if group in self._recurrent_groups:
                batch = replace(batch, slots=fields.slots[group, :rows], recurrent=True)
            if tables.kind.encoder_rows:
                batch = replace(batch, lengths=torch.full_like(fields.lengths, tables.kind.encoder_rows), causal=False)
            groups[tables.kind.group_name] = batch
        return replace(first, groups=groups)


def slots_of(table: list[int], start: int, end: int, block_size: int) -> Array:
    """[end - start] int32: where a sequence with this table stores the tokens from `start` to `end`."""
    blocks = np.array(table[start // block_size : math.ceil(end / block_size)], np.int32)
    slots = blocks[:, None] * block_size + np.arange(block_size, dtype=np.int32)
    first = start % block_size
    return slots.ravel()[first : first + end - start]


def _fill_ahead(ahead: Array, chunks: list[Chunk], starts: list[int]) -> None:
    ahead[:] = 0
    for chunk, first_row in zip(chunks, starts, strict=False):
        for span in chunk.spans:
            count = span.stop - max(span.start, chunk.start)
            end = first_row + span.stop - chunk.start
            ahead[end - count : end] = np.arange(count)[::-1]


def _write(array: Array, values: list[int] | list[float]) -> None:
    """Overwrites the start of a contiguous array. NumPy takes several times as long to read a list."""
    struct.pack_into(f"{len(values)}{array.dtype.char}", array.data, 0, *values)


def _words(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize // 4


def _aligned(words: int) -> int:
    return math.ceil(words / ALIGNMENT) * ALIGNMENT
