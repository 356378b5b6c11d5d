"""Runs a draft head beside the decoder. Its keys and values are in the same blocks, so they are cached and freed alike.

The head's row i joins the decoder's states at token i with token i + 1, and guesses token i + 2. So the last row of a
cached prefix may have seen another continuation, which can cost a draft but never changes an answer.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mirada.core.media import Encoded
from mirada.core.step import Chunk, ChunkResult, Step
from mirada.layers.drafts.base import DraftHead
from mirada.ops.interface import Batch, Cache, Ops
from mirada.runner.buffers import StepBuffers
from mirada.runner.forward import Forward, with_media

PASS_COST = 0.09
"""A pass of the head, as a share of a token's cost. It is spent by then, so a guess need not earn it."""
NEXT_CHANCE = 0.5
"""About what a further guess is worth before it is made."""


class _Guessing(NamedTuple):
    """A sequence for which the head is to guess another token."""

    chunk: Chunk
    row: int
    """That of its latest state."""
    chance: float
    """That all its drafts so far are right."""


class Drafter:
    def __init__(
        self, ops: Ops, head: DraftHead, forward: Forward, buffers: StepBuffers, rows: int, sequences: int, slots: int
    ) -> None:
        self._ops = ops
        self._head = head
        self._forward = forward
        self._buffers = buffers
        self._cache = ops.new_cache(head.cache_kind, slots)
        self._tapped = head.target.tap(head.taps, rows)
        self._pass_states = ops.constant(torch.zeros(sequences, head.width))
        self._step_states = ops.constant(torch.zeros(rows, head.width))
        self._next_ids = torch.zeros(rows, dtype=torch.int32, device=ops.device)
        self._latest: dict[int, tuple[int, int]] = {}
        """By sequence: its latest row in `_step_states`, and the index of that row's token."""

    def warm_up(self, batch: Batch) -> None:
        """After a made-up step of the decoder."""
        rows = len(batch.slots)
        self._store_text(batch)
        if rows <= len(self._pass_states):
            self._pass([Chunk(0, 0, [0], [[0]], [])], self._step_states[:1], rows)

    def follow(
        self, chunks: list[Chunk], outcomes: list[ChunkResult], batch: Batch, encoded: Mapping[bytes, Encoded]
    ) -> None:
        """After the decoder's step: stores the head's keys and values for the same rows."""
        ids: list[int] = []
        self._latest = {}
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            known = chunk.token_ids[1 : len(chunk.token_ids) - chunk.num_drafts]
            known += outcome.token_ids if chunk.following is None else [chunk.following]
            self._latest[chunk.sequence] = len(ids) + len(known) - 1, chunk.start + len(known) - 1
            ids += known + [0] * (len(chunk.token_ids) - len(known))
        rows = len(batch.slots)
        next_ids = self._next_ids[:rows]
        self._ops.upload(torch.tensor(ids + [0] * (rows - len(ids)), dtype=torch.int32), into=next_ids)
        if self._head.shares_embedding and any(chunk.placements for chunk in chunks):
            shifted = [dataclasses.replace(chunk, start=chunk.start + 1) for chunk in chunks]
            embedded, *_ = with_media(self._ops, self._head.embed(next_ids), shifted, encoded)
            self._storing(batch)(embedded)
        else:
            self._store_text(batch)

    def draft(self, step: Step) -> None:
        """Before the decoder's step: fills the places for drafts, as far as the head is sure enough."""
        slotted = [chunk for chunk in step.chunks if chunk.num_drafts and not chunk.is_predicted]
        drafts: dict[int, list[int]] = {chunk.sequence: [] for chunk in slotted}
        guessing = []
        for chunk in slotted:
            latest = self._latest.get(chunk.sequence)
            if latest and latest[1] == chunk.start - 1:
                guessing.append(_Guessing(chunk, latest[0], 1.0))
        states = self._step_states
        while guessing:
            guessing = self._guess(guessing, states, drafts, step.least_chance)
            states = self._pass_states
        for chunk in slotted:
            chunk.keep_drafts(drafts[chunk.sequence])

    def _guess(
        self, guessing: list[_Guessing], states: Tensor, drafts: dict[int, list[int]], least_chance: float
    ) -> list[_Guessing]:
        """Adds a draft for each where it is likely enough. Returns those for which another is worth a pass."""
        chunks = [_next_row(one.chunk, drafts[one.chunk.sequence]) for one in guessing]
        own_states = states[self._ops.upload(torch.tensor([one.row for one in guessing]))]
        logits = self._pass(chunks, own_states, self._forward.padded(len(chunks)))
        chances, choices = logits[: len(chunks)].float().softmax(dim=1).max(dim=1)
        going_on = []
        for row, (one, own_chance, choice) in enumerate(zip(guessing, chances.tolist(), choices.tolist(), strict=True)):
            chance = one.chance * own_chance
            own_drafts = drafts[one.chunk.sequence]
            if chance >= least_chance - PASS_COST:
                own_drafts.append(self._head.token_ids[choice])
                if chance * NEXT_CHANCE >= least_chance and len(own_drafts) < one.chunk.num_drafts:
                    going_on.append(_Guessing(one.chunk, row, chance))
        return going_on

    def _pass(self, chunks: list[Chunk], states: Tensor, rows: int) -> Tensor:
        """[chunks, width] -> [rows, the head's vocabulary]. The next states are left in `_pass_states`."""
        inputs = self._buffers.fill(chunks, rows, {})
        self._pass_states[: len(chunks)] = states
        given = self._pass_states[:rows]
        head = self._head
        cache = self._cache

        def one_pass() -> Tensor:
            return head(head.embed(inputs.token_ids), given, cache, inputs.batch)

        return self._forward.run("draft", rows, one_pass, overwrites=[given])

    def _store_text(self, batch: Batch) -> None:
        rows = len(batch.slots)
        store = self._storing(batch)
        embed = functools.partial(self._head.embed, self._next_ids[:rows])
        self._forward.run("store for drafts", rows, lambda: store(embed()))

    def _storing(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        rows = len(batch.slots)
        states = self._step_states[:rows]
        return functools.partial(_store, self._ops, self._head, self._tapped[:rows], states, self._cache, batch)


def _store(ops: Ops, head: DraftHead, tapped: Tensor, states: Tensor, cache: Cache, batch: Batch, x: Tensor) -> Tensor:
    head.store(x, ops.copy(head.state_of(tapped), to=states), cache, batch)
    return states


def _next_row(chunk: Chunk, drafts: list[int]) -> Chunk:
    """The head's row that takes the latest token, which stands one place after it."""
    token = drafts[-1] if drafts else chunk.token_ids[0]
    return Chunk(chunk.sequence, chunk.start - 1 + len(drafts), [token], chunk.tables, [], chunk.position_offset)
