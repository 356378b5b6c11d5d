"""Runs a draft head beside the decoder. Its keys and values are in the same blocks, so they are cached and freed alike.

The head's row i joins the decoder's states at token i with token i + 1, and guesses token i + 2. So the last row of a
cached prefix may have seen another continuation, which can cost a draft but never changes an answer.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mirada.core.media import Encoded
from mirada.core.step import Chunk, ChunkResult, Step
from mirada.layers.eagle import DraftHead
from mirada.ops.interface import Batch, Cache, Ops
from mirada.runner.buffers import Inputs, StepBuffers
from mirada.runner.forward import Forward, with_media

PASS_COST = 0.09  # of a token's. It is spent by the time that the head's guess is judged, so the guess need not earn it
NEXT_CHANCE = 0.5  # about what a further guess is worth before it is made


class Drafter:
    def __init__(
        self, ops: Ops, head: DraftHead, forward: Forward, buffers: StepBuffers, rows: int, sequences: int, slots: int
    ) -> None:
        self._ops, self._head, self._forward, self._buffers = ops, head, forward, buffers
        self._cache = ops.new_cache(head.cache_kind, slots)
        self._tapped = head.target.tap(head.config.taps, rows)
        self._given = ops.constant(torch.zeros(sequences, head.config.layer.width))
        self._states = ops.constant(torch.zeros(rows, head.config.layer.width))
        self._next_ids = torch.zeros(rows, dtype=torch.int32, device=ops.device)
        self._last: dict[int, tuple[int, int]] = {}  # by sequence: its latest row in `_states`, and that row's token
        self._passes: dict[int, Callable[[], Tensor]] = {}
        self._stores: dict[int, Callable[[], Tensor]] = {}

    def follow(
        self, chunks: list[Chunk], outcomes: list[ChunkResult], batch: Batch, encoded: Mapping[bytes, Encoded]
    ) -> None:
        """After the decoder's step: stores the head's keys and values for the same rows."""
        ids: list[int] = []
        self._last = {}
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            known = chunk.token_ids[1 : len(chunk.token_ids) - len(chunk.later)]
            known += outcome.token_ids if chunk.following is None else [chunk.following]
            self._last[chunk.sequence] = len(ids) + len(known) - 1, chunk.start + len(known) - 1
            ids += known + [0] * (len(chunk.token_ids) - len(known))
        rows = len(batch.slots)
        head, next_ids = self._head, self._next_ids[:rows]
        self._ops.upload(torch.tensor(ids + [0] * (rows - len(ids)), dtype=torch.int32), into=next_ids)
        store = functools.partial(_store, self._ops, head, self._tapped[:rows], self._states[:rows], self._cache, batch)
        if head.shares_embedding and any(chunk.placements for chunk in chunks):
            shifted = [dataclasses.replace(chunk, start=chunk.start + 1) for chunk in chunks]
            store(with_media(self._ops, head.embed(next_ids), shifted, encoded)[0])
        elif not self._forward.replays(rows):
            store(head.embed(next_ids))
        else:
            if rows not in self._stores:
                self._stores[rows] = self._ops.capture(lambda: store(head.embed(next_ids)))
            self._stores[rows]()

    def draft(self, step: Step) -> None:
        """Before the decoder's step: fills the places for drafts, as far as the head is sure enough."""
        slotted = [chunk for chunk in step.chunks if chunk.later]
        drafts: dict[int, list[int]] = {chunk.sequence: [] for chunk in slotted}
        active = [
            (chunk, last[0], 1.0)
            for chunk in slotted
            if (last := self._last.get(chunk.sequence)) and last[1] == chunk.start - 1
        ]
        states = self._states
        while active:
            rows = [_next_row(chunk, drafts[chunk.sequence]) for chunk, _, _ in active]
            logits = self._pass(rows, states[self._ops.upload(torch.tensor([row for _, row, _ in active]))])
            states = self._given
            chances, choices = logits[: len(rows)].float().softmax(dim=1).max(dim=1)
            guesses, active = zip(active, chances.tolist(), choices.tolist(), strict=True), []
            for row, ((chunk, _, before), chance, choice) in enumerate(guesses):
                if before * chance >= step.least_chance - PASS_COST:
                    drafts[chunk.sequence].append(self._head.token_ids[choice])
                    promising = before * chance * NEXT_CHANCE >= step.least_chance
                    if promising and len(drafts[chunk.sequence]) < len(chunk.later):
                        active.append((chunk, row, before * chance))
        for chunk in slotted:
            chunk.keep_drafts(drafts[chunk.sequence])

    def _pass(self, chunks: list[Chunk], states: Tensor) -> Tensor:
        """Logits. The next states are left in `_given`."""
        rows = self._forward.padded(len(chunks))
        inputs = self._buffers.fill(chunks, rows, {})
        if rows not in self._passes:
            self._passes[rows] = self._capture(inputs)
        self._given[: len(chunks)] = states  # after the capture, which may have run the head on it
        return self._passes[rows]()

    def _capture(self, inputs: Inputs) -> Callable[[], Tensor]:
        head, cache, given = self._head, self._cache, self._given[: len(inputs.token_ids)]

        def one_pass() -> Tensor:
            return head(head.embed(inputs.token_ids), given, cache, inputs.batch)

        return self._ops.capture(one_pass) if self._forward.replays(len(given)) else one_pass


def _store(ops: Ops, head: DraftHead, tapped: Tensor, states: Tensor, cache: Cache, batch: Batch, x: Tensor) -> Tensor:
    head.store(x, ops.copy(head.state_of(tapped), to=states), cache, batch)
    return x


def _next_row(chunk: Chunk, drafts: list[int]) -> Chunk:
    """The head's row that takes the latest token, which stands one place after it."""
    count, token = len(drafts), drafts[-1] if drafts else chunk.token_ids[0]
    positions = chunk.positions[:, count : count + 1] - 1
    return Chunk(chunk.sequence, chunk.start - 1 + count, [token], positions, chunk.blocks, (), None, range(0), [], 0)
