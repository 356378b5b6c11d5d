"""A worker's part of a step: its stage of the pipeline, in two halves that take turns if the step is overlapped."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.core.errors import SettingError
from mirada.core.step import Chunk
from mirada.layers.decoder import Decoder
from mirada.ops.interface import Batch, Cache, Ops
from mirada.ops.place import Travel
from mirada.parallel.group import Group
from mirada.runner.executor import Launch
from mirada.runner.forward import Forward
from mirada.runner.runner import Runner
from mirada.runner.setup import Loaded
from mirada.runner.speculation import head_taps
from mirada.scheduler.budgets import Budgets


class StageForward(Forward):
    def __init__(
        self, ops: Ops, decoder: Decoder, caches: Sequence[Cache], budgets: Budgets, eager: bool, stages: Group
    ) -> None:
        super().__init__(ops, decoder, caches, budgets, eager)
        self._own, self._stages = decoder, stages
        self.halved = False
        """All devices that share experts agree on it, for each step."""

    def replays_whole(self, chunks: list[Chunk]) -> bool:
        return self._stages.count == 1 and super().replays_whole(chunks)

    def serve_others(self) -> None:
        take_turns([self._own.serve_others() for _ in range(1 + self.halved)])

    def _through_layers(self, parts: list[Tensor], batch: Batch) -> Tensor:
        """Each stage makes the additions itself, from the encoder's output. A draft head's states are handed on."""
        stage, rows = self._stages.index, len(parts[0])
        tapped = [] if self._own.tapped is None else [self._own.tapped[:rows]]
        for tensor in [parts[0], *tapped] if stage else ():
            self._stages.receive(tensor, stage - 1)
        if self.halved:
            take_turns([self._half(parts, batch, half) for half in (slice(0, rows // 2), slice(rows // 2, rows))])
        x = parts[0] if self.halved else super()._through_layers(parts, batch)
        for tensor in [x, *tapped] if stage + 1 < self._stages.count else ():
            self._stages.send(tensor, stage + 1)
        return x

    def _half(self, parts: list[Tensor], batch: Batch, rows: slice) -> Travel:
        if rows.start == rows.stop:
            return self._own.serve_others()
        x, *additions = (part[rows] for part in parts)
        return self._own.run(x, self._caches, rows_of(batch, rows), additions, rows.start)


class StageRunner(Runner):
    _forward: StageForward

    def __init__(self, loaded: Loaded, budgets: Budgets, stages: Group) -> None:
        settings, decoder = loaded.settings, loaded.model.decoder
        if not isinstance(decoder, Decoder):
            raise SettingError("this model's decoder cannot be divided; data_parallel_size works with it")
        self._own, self._stages = decoder, stages
        # How many tokens go to each rank is known only on the host, so no graph can hold their journey.
        eager = settings.enforce_eager or settings.expert_ranks > 1
        super().__init__(loaded.ops, loaded.model, budgets, loaded.context, eager, loaded.head)
        if not loaded.head and (taps := head_taps(settings, decoder.config)):
            decoder.tap(taps, self._forward.padded(budgets.step_tokens))

    @torch.inference_mode()
    def compute(self, launch: Launch) -> None:
        self._forward.halved = launch.step.halved
        super().compute(launch)
        if not launch.step.chunks:
            self._forward.serve_others()

    def _new_forward(self, budgets: Budgets, eager: bool) -> Forward:
        return StageForward(self.ops, self._own, self._caches, budgets, eager, self._stages)


def take_turns(passes: list[Travel]) -> None:
    """The first stays ahead in every layer, so the second finds the keys and values of a prompt that they share."""
    while passes:
        passes = [one for one in passes if next(one, one) is not one]


def rows_of(batch: Batch, rows: slice) -> Batch:
    """A sequence that goes on past them ends there."""
    starts = batch.starts.clamp(rows.start, rows.stop)
    return dataclasses.replace(
        batch,
        positions=batch.positions[:, rows].contiguous(),
        slots=batch.slots[rows],
        starts=starts - rows.start,
        lengths=(batch.lengths - batch.starts[1:] + starts[1:]) * (starts[1:] > starts[:-1]),
        token_ids=None if batch.token_ids is None else batch.token_ids[rows],
        sliding=batch.sliding and rows_of(batch.sliding, rows),
    )
