"""The decoder's pass over a step: replayed where the back end can, else operation by operation."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from mirada.core.adapters import NO_SLOT
from mirada.core.media import Encoded
from mirada.core.step import Chunk, Context
from mirada.layers.adapters.slots import RowSlots
from mirada.layers.decoder import Decoder
from mirada.ops.interface import Batch, Cache, Ops
from mirada.ops.replay import Computation
from mirada.runner.buffers import Inputs, slots_of
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.recurrent import RecurrentCache
from mirada.scheduler.drafting import most_samples


class Forward:
    """Its results are valid until its next pass.

    What it has recorded never refers to it, since such a cycle would keep the device's memory until a collection.
    """

    def __init__(self, ops: Ops, decoder: Decoder, caches: Sequence[Cache], budgets: Budgets) -> None:
        self._ops = ops
        self._decoder = decoder
        self._caches = caches
        self.replays = ops.decoder_replays(budgets.step_tokens)
        self._states: list[Tensor] = []
        """A recording may try its step out, and must then put back the states that the step updates in place. After a
        warm-up all recordings are made, from steps that read no state."""
        if not ops.warms_up:
            kinds = zip(decoder.cache_kinds, caches, strict=True)
            self._states = [cast(Tensor, cache) for kind, cache in kinds if isinstance(kind, RecurrentCache)]
        self.paused = False
        """While it is, nothing is replayed."""
        self.most_sampled_rows = self.padded(most_samples(budgets))
        self._last_tokens = None
        if ops.steps_ahead:
            self._last_tokens = torch.zeros(most_samples(budgets), dtype=torch.int32, device=ops.device)
        self._parts: list[Tensor] = []
        """Where replays of all sizes find their inputs."""
        self._wide_logits = None
        """Where replays of all sizes leave their logits, if those must be widened."""
        if ops.dtype != torch.float32 and self.replays.flexible:
            shape = self.most_sampled_rows, decoder.config.vocabulary
            self._wide_logits = torch.empty(shape, dtype=torch.float32, device=ops.device)
        self._adapter_slots = torch.zeros(self.padded(budgets.most_rows), dtype=torch.int32, device=ops.device)
        """Where replays of all sizes find their rows' adapters."""
        self._row_slots: RowSlots | None = None

    def adapting(self, chunks: list[Chunk], rows: int, always: bool = False) -> contextlib.AbstractContextManager[None]:
        """Around a pass over these chunks, padded to `rows`. With `always`, it runs as one with adapters does."""
        if not always and all(chunk.adapter_slot == NO_SLOT for chunk in chunks):
            return contextlib.nullcontext()
        slots = [chunk.adapter_slot for chunk in chunks for _ in chunk.token_ids]
        slots += [NO_SLOT] * (rows - len(slots))
        if self._row_slots is None or self._row_slots.on_host != slots:  # Decoding repeats them step after step.
            on_device = self._ops.upload(torch.tensor(slots, dtype=torch.int32), into=self._adapter_slots[:rows])
            self._row_slots = RowSlots(slots, on_device)
        return self._decoder.adapters.serving(self._row_slots)

    def padded(self, rows: int) -> int:
        return rows if self.paused else self.replays.size_for(rows) or rows

    def is_replayed(self, rows: int) -> bool:
        return not self.paused and self.replays.size_for(rows) is not None

    def run(self, key: Hashable, rows: int, computation: Computation, overwrites: Sequence[Tensor] = ()) -> Tensor:
        """Replays it, if steps of so many rows are replayed."""
        if self._decoder.adapters.rows:
            key = key, "with adapters"
        if self.is_replayed(rows):
            return cast(Tensor, self.replays.run((key, rows), computation, [*overwrites, *self._states]))
        return cast(Tensor, computation())

    def keep(self, tokens: Tensor) -> None:
        """The tokens just sampled, for a pass that is launched before the host has them."""
        if self._last_tokens is not None:
            self._last_tokens[: len(tokens)].copy_(tokens)

    @property
    def gives_logits(self) -> bool:
        """Whether `logits` can be used. Finding awaited tokens takes torch, which not every replay may hold."""
        return self.replays.flexible or self._last_tokens is None

    def logits(self, inputs: Inputs) -> Tensor:
        """[rows, vocabulary] float32, in one replay from the token ids on."""
        whole = functools.partial(_logits, self._decoder, self._caches, inputs, self._last_tokens, self._wide_logits)
        return self.run("logits", len(inputs.token_ids), whole)

    def hidden(
        self, inputs: Inputs, chunks: list[Chunk], encoded: Mapping[bytes, Encoded], tail: bool = True
    ) -> Tensor:
        """[rows, width]"""
        x = self._decoder.embed(_resolved(inputs.token_ids, self._last_tokens))
        return self._through_model(with_media(self._ops, x, chunks, encoded), inputs.batch, tail)

    def skips_tail(self, rows: int) -> bool:
        """Whether a prefill of so many rows takes only its sampled rows through the decoder's tail.

        Those go operation by operation, so a back end that has warmed a replay up for the whole step keeps that.
        """
        return self._decoder.can_skip_tail and not (self._ops.warms_up and self.is_replayed(rows))

    def through_tail(self, sampled: Tensor, inputs: Inputs, chunks: list[Chunk]) -> Tensor:
        """`sampled`, [samples, width], are the sampled rows of a pass that left the tail out."""
        batch = inputs.batch
        counts = [len(chunk.samples) for chunk in chunks] + [0] * (len(batch.lengths) - len(chunks))
        starts = self._ops.upload(torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32))
        positions = batch.positions.index_select(1, inputs.sampled_rows[: len(sampled)])
        return self._decoder.through_tail(sampled, self._caches, _last_rows(batch, starts, positions))

    def store_context(self, context: Context, encoded: Mapping[bytes, Encoded], batch: Batch) -> None:
        x = self._ops.constant(torch.as_tensor((context.unit.encoded or encoded[context.unit.key]).embeddings))
        slots = self._ops.upload(torch.from_numpy(slots_of(context.blocks, 0, len(x), batch.block_size)))
        self._decoder.store_context(x, self._caches, dataclasses.replace(batch, slots=slots))

    def through_layers(self, parts: list[Tensor], batch: Batch, tail: bool = True) -> Tensor:
        """Those on this device. `parts` are their input and its additions, [rows, width] each."""
        rows = len(parts[0])
        if self.is_replayed(rows):
            while len(self._parts) < len(parts):
                self._parts.append(parts[0].new_empty(self.replays.most_rows, parts[0].shape[1]))
            parts = [buffer[:rows].copy_(part) for buffer, part in zip(self._parts, parts, strict=False)]
        x, *additions = parts
        layers = functools.partial(self._decoder, x, self._caches, batch, additions, tail)
        key = "layers" if tail else "layers before the tail"
        return self.run((key, len(additions)), rows, layers, overwrites=[x])

    def _through_model(self, parts: list[Tensor], batch: Batch, tail: bool) -> Tensor:
        return self.through_layers(parts, batch, tail)


def _last_rows(batch: Batch, starts: Tensor, positions: Tensor) -> Batch:
    """Only the last rows of each sequence, for layers that store nothing. None of them sees ahead."""
    groups = {name: _last_rows(group, starts, positions) for name, group in batch.groups.items()}
    return Batch(positions, batch.slots[:0], starts, batch.lengths, batch.blocks, batch.block_size, groups=groups)


def _logits(
    decoder: Decoder, caches: Sequence[Cache], inputs: Inputs, last_tokens: Tensor | None, wide: Tensor | None
) -> Tensor:
    x = decoder.embed(_resolved(inputs.token_ids, last_tokens))
    logits = decoder.logits(decoder(x, caches, inputs.batch))
    if logits.dtype == torch.float32:
        return logits
    return logits.float() if wide is None else wide[: len(logits)].copy_(logits)


def with_media(ops: Ops, x: Tensor, chunks: list[Chunk], outputs: Mapping[bytes, Encoded]) -> list[Tensor]:
    """The decoder's input, and what media adds after its first layers: zeros in the rows of text."""
    parts = [x]
    row = 0
    for chunk in chunks:
        for placement in chunk.placements:
            first = max(placement.start, chunk.start)
            count = min(placement.end, chunk.end) - first
            in_unit = placement.offset + first - placement.start
            in_step = row + first - chunk.start
            encoded = placement.unit.encoded or outputs[placement.unit.key]
            parts += [torch.zeros_like(x) for _ in encoded.parts[len(parts) :]]
            for target, part in zip(parts, encoded.parts, strict=False):
                values = torch.as_tensor(part[in_unit : in_unit + count])
                ops.upload(values, into=target[in_step : in_step + count, : values.shape[1]])
        row += len(chunk.token_ids)
    return parts


def _resolved(token_ids: Tensor, last_tokens: Tensor | None) -> Tensor:
    """Puts in the awaited tokens. That is done in place, since the layers may read the ids too."""
    if last_tokens is None:
        return token_ids
    sampled = last_tokens.index_select(0, (~token_ids).clamp(min=0))
    return torch.where(token_ids < 0, sampled, token_ids, out=token_ids)
