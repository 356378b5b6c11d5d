"""A worker's part of a step: its stage of the pipeline, in two halves that take turns if the step is overlapped."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.layers.adapters.slots import RowSlots
from mirada.layers.decoder import Decoder
from mirada.ops.interface import Batch, Cache, Ops
from mirada.ops.place import Pausable
from mirada.parallel.group import Group
from mirada.runner.executor import Launch
from mirada.runner.forward import Forward
from mirada.runner.runner import Runner
from mirada.runner.setup import LoadedModel
from mirada.runner.speculation import head_taps
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.recurrent import NO_STATE


class StageForward(Forward):
    def __init__(self, ops: Ops, decoder: Decoder, caches: Sequence[Cache], budgets: Budgets, stages: Group) -> None:
        super().__init__(ops, decoder, caches, budgets)
        self._stages = stages
        self.halved = False
        """All devices that share experts agree on it, for each step."""

    @property
    def gives_logits(self) -> bool:
        return self._stages.count == 1 and not self.halved and super().gives_logits

    def serve_others(self) -> None:
        passes = 2 if self.halved else 1
        take_turns([self._decoder.serve_others() for _ in range(passes)])

    def _through_model(self, parts: list[Tensor], batch: Batch, tail: bool) -> Tensor:
        """Each stage makes the additions itself, from the encoder's output. A draft head's states are handed on."""
        x = parts[0]
        rows = len(x)
        stage = self._stages.index
        tapped = [] if self._decoder.tapped is None else [self._decoder.tapped[:rows]]
        if stage > 0:
            for tensor in (x, *tapped):
                self._stages.receive(tensor, stage - 1)
        if self.halved:
            middle = rows // 2
            if middle and batch.ahead is not None:
                middle += int(batch.ahead[middle - 1])  # The first half cannot wait for the rest of a span.
            take_turns([self._half(parts, batch, half) for half in (slice(0, middle), slice(middle, rows))])
        else:
            x = self.through_layers(parts, batch, tail)
        if stage + 1 < self._stages.count:
            for tensor in (x, *tapped):
                self._stages.send(tensor, stage + 1)
        return x

    def _half(self, parts: list[Tensor], batch: Batch, rows: slice) -> Pausable[None]:
        if rows.start == rows.stop:
            return self._decoder.serve_others()
        x, *additions = (part[rows] for part in parts)
        work = self._decoder.run(x, self._caches, rows_of(batch, rows), additions, rows.start)
        adapters = self._decoder.adapters
        own = adapters.rows and RowSlots(adapters.rows.on_host[rows], adapters.rows.on_device[rows])
        return adapters.serving_in_turns(own, work)


class StageRunner(Runner):
    _forward: StageForward

    def __init__(self, loaded: LoadedModel, budgets: Budgets, stages: Group) -> None:
        self._stages = stages
        super().__init__(loaded.ops, loaded.model, budgets, loaded.head)
        if not loaded.head and (taps := head_taps(loaded.settings, self._decoder.config)):
            self._decoder.tap(taps, self._forward.padded(budgets.most_rows))

    @torch.inference_mode()
    def compute(self, launch: Launch) -> None:
        self._forward.halved = launch.step.halved
        super().compute(launch)
        if not launch.step.chunks:
            self._forward.serve_others()

    def _new_forward(self, budgets: Budgets) -> Forward:
        return StageForward(self.ops, self._decoder, self._caches, budgets, self._stages)


def take_turns(passes: list[Pausable[None]]) -> None:
    """The first stays ahead in every layer, so the second finds the keys and values of a prompt that they share."""
    while passes:
        passes = [one for one in passes if next(one, one) is not one]


def rows_of(batch: Batch, rows: slice) -> Batch:
    """A sequence that goes on past them ends there."""
    if batch.recurrent:
        handed_in, _ = _cut_before(batch, rows.start)
        _, handed_on = _cut_before(batch, rows.stop)
        batch = dataclasses.replace(batch, blocks=handed_in, slots=handed_on)
    starts = batch.starts.clamp(rows.start, rows.stop)
    lengths = batch.lengths - batch.starts[1:] + starts[1:] if batch.causal else batch.lengths
    return dataclasses.replace(
        batch,
        positions=batch.positions[:, rows].contiguous(),
        slots=batch.slots[rows],
        starts=starts - rows.start,
        lengths=torch.where(starts[1:] > starts[:-1], lengths, 0),
        token_ids=None if batch.token_ids is None else batch.token_ids[rows],
        indices=None if batch.indices is None else batch.indices[rows],
        ahead=None if batch.ahead is None else batch.ahead[rows],
        groups={name: rows_of(group, rows) for name, group in batch.groups.items()},
    )


def _cut_before(batch: Batch, row: int) -> tuple[Tensor, Tensor]:
    """The `blocks` of the rows from `row` on, and the `slots` of those before, if a recurrence is interrupted there.

    Unless the state is kept there anyway, it waits in the slot that the sequence's last row will overwrite.
    """
    if row == 0:
        return batch.blocks, batch.slots
    ends = batch.starts[1:]
    is_cut = (batch.starts[:-1] < row) & (row < ends)
    kept = batch.slots[row - 1]
    waiting = torch.where(kept == NO_STATE, batch.slots[(ends - 1).clamp(min=0)], kept)
    slots = batch.slots.clone()
    slots[row - 1] = torch.where(is_cut, waiting, kept).max()
    return torch.where(is_cut[:, None], waiting[:, None], batch.blocks), slots
