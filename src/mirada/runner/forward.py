"""The decoder's pass over a step: replayed where the back end can, else operation by operation."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded
from mirada.core.step import Chunk, Context
from mirada.layers.model import AnyDecoder
from mirada.ops.interface import Batch, Cache, Ops
from mirada.runner.buffers import Inputs, slots_of
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.drafting import most_draws


def bucket(rows: int) -> int:
    """1, 2, 4 ... 64, and then also half-way between powers of two, since padding begins to cost."""
    power = 1 << (rows - 1).bit_length()
    return power if power <= 64 else math.ceil(rows / (power // 4)) * (power // 4)


class Forward:
    """Its results are valid until its next pass."""

    def __init__(self, ops: Ops, decoder: AnyDecoder, caches: Sequence[Cache], budgets: Budgets, eager: bool) -> None:
        self._ops, self._decoder, self._caches = ops, decoder, caches
        self._can_replay = (decoder.recordable or ops.captures_any_work) and not eager
        self._full_rows = budgets.step_tokens
        self.paused = False
        """While it is, nothing is replayed."""
        self._last_tokens = torch.zeros(most_draws(budgets), dtype=torch.int32, device=ops.device)
        self._whole: dict[int, Callable[[], Tensor]] = {}  # by rows
        self._layers: dict[tuple[int, int], tuple[list[Tensor], Callable[[], Tensor]]] = {}  # by rows and parts

    def padded(self, rows: int) -> int:
        return bucket(rows) if self._is_graph(rows) else rows

    def replays(self, rows: int) -> bool:
        # A long prompt is a run of full steps, so that one size is worth capturing too.
        most = self._ops.most_captured_full_rows if rows == self._full_rows else 0
        return self._can_replay and not self.paused and rows <= max(most, self._ops.most_captured_rows)

    def keep(self, tokens: Tensor) -> None:
        """The tokens just drawn, for a pass that is launched before the host has them."""
        if self._ops.steps_ahead:
            self._last_tokens[: len(tokens)].copy_(tokens)

    def replays_whole(self, chunks: list[Chunk]) -> bool:
        """Whether `logits` serves: each row is text, and needed for a draw alone."""
        recordable = self._ops.captures_any_work or not self._ops.steps_ahead  # finding awaited tokens takes torch
        return (
            recordable
            and self.replays(sum([len(chunk.token_ids) for chunk in chunks]))
            and all(
                chunk.draw and len(chunk.token_ids) == 1 + len(chunk.later) and not (chunk.placements or chunk.scored)
                for chunk in chunks
            )
        )

    def logits(self, inputs: Inputs) -> Tensor:
        """[rows, vocabulary] float32, in one replay from the token ids on."""
        rows = len(inputs.token_ids)
        if rows not in self._whole:
            # Not a method, which would make a cycle and keep the device's memory until a collection.
            decoder, caches, last, ahead = self._decoder, self._caches, self._last_tokens, self._ops.steps_ahead

            def step() -> Tensor:
                x = decoder.embed(_resolved(inputs.token_ids, last) if ahead else inputs.token_ids)
                logits = decoder.logits(decoder(x, caches, inputs.batch))
                return logits if logits.dtype == torch.float32 else logits.float()

            self._whole[rows] = self._ops.capture(step)
        return self._whole[rows]()

    def hidden(self, inputs: Inputs, chunks: list[Chunk], encoded: Mapping[bytes, Encoded]) -> Tensor:
        """[rows, width]"""
        token_ids = _resolved(inputs.token_ids, self._last_tokens) if self._ops.steps_ahead else inputs.token_ids
        parts = with_media(self._ops, self._decoder.embed(token_ids), chunks, encoded)
        return self._through_layers(parts, inputs.batch)

    def store_context(self, context: Context, encoded: Mapping[bytes, Encoded], batch: Batch) -> None:
        x = self._ops.constant(torch.as_tensor((context.unit.encoded or encoded[context.unit.key]).embeddings))
        slots = self._ops.upload(torch.tensor(slots_of(context.blocks, 0, len(x), batch.block_size), dtype=torch.int32))
        self._decoder.store_context(x, self._caches, dataclasses.replace(batch, slots=slots))

    def _through_layers(self, parts: list[Tensor], batch: Batch) -> Tensor:
        if self.replays(len(parts[0])) and (len(parts) == 1 or self._ops.captures_any_work):
            return self._replay(parts, batch)
        return self._decoder(parts[0], self._caches, batch, parts[1:])

    def _is_graph(self, rows: int) -> bool:
        return self._ops.captures_any_work and self.replays(rows)

    def _replay(self, parts: list[Tensor], batch: Batch) -> Tensor:
        key = parts[0].shape[0], len(parts)
        if key not in self._layers:
            decoder, caches, (x, *additions) = self._decoder, self._caches, [part.clone() for part in parts]
            self._layers[key] = [x, *additions], self._ops.capture(lambda: decoder(x, caches, batch, additions))
        buffers, replay = self._layers[key]
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.copy_(part)  # after the capture, which may have run the layers on them
        return replay()


def with_media(ops: Ops, x: Tensor, chunks: list[Chunk], outputs: Mapping[bytes, Encoded]) -> list[Tensor]:
    """The decoder's input, and what media adds after its first layers: zeros in the rows of text."""
    parts, row = [x], 0
    for chunk in chunks:
        for placement in chunk.placements:
            first, last = max(placement.start, chunk.start), min(placement.end, chunk.end)
            to_unit, to_row = placement.offset - placement.start, row - chunk.start
            encoded = placement.unit.encoded or outputs[placement.unit.key]
            parts += [torch.zeros_like(x) for _ in encoded.parts[len(parts) :]]
            for target, part in zip(parts, encoded.parts, strict=False):
                values = torch.as_tensor(part[first + to_unit : last + to_unit])
                ops.upload(values, into=target[first + to_row : last + to_row, : values.shape[1]])
        row += len(chunk.token_ids)
    return parts


def _resolved(token_ids: Tensor, last_tokens: Tensor) -> Tensor:
    """In place, since the layers may read them too."""
    drawn = last_tokens.index_select(0, (~token_ids).clamp(min=0))
    return torch.where(token_ids < 0, drawn, token_ids, out=token_ids)
