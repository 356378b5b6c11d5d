"""One step on one device: encode, run the decoder, sample."""

import math
import time
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.core.step import Chunk, ChunkResult, Step, StepResult
from mirada.layers.model import Model
from mirada.ops.interface import Batch, Ops
from mirada.runner import sampler
from mirada.runner.buffers import StepBuffers
from mirada.runner.encoder import EncoderRunner
from mirada.scheduler.scheduler import Budgets

SCORED_ROWS = 32  # prompt tokens scored at once; each takes a row of logits


class Runner:
    def __init__(self, ops: Ops, model: Model, budgets: Budgets, context: int, eager: bool) -> None:
        self.ops, self._decoder = ops, model.decoder
        self.encoder = EncoderRunner(ops, model)
        self._caches = [ops.new_cache(kind, budgets.blocks * budgets.block_size) for kind in self._decoder.cache_kinds]
        config, size = self._decoder.config, budgets.block_size
        blocks, axes = min(budgets.blocks, math.ceil(context / size)), 1 + max(config.rotary.axes)
        self._buffers = StepBuffers(ops.device, budgets.step_tokens, budgets.sequences, blocks, size, axes)
        self._replayed_rows = 0 if eager else ops.most_captured_rows
        self._replay_input = ops.constant(torch.zeros(self._replayed_rows, config.width))
        self._replays: dict[int, Callable[[], Tensor]] = {}

    @torch.inference_mode()
    def run(self, step: Step) -> StepResult:
        result = StepResult([ChunkResult() for _ in step.chunks])
        started = time.perf_counter()
        self.encoder.run(step, result)
        result.encoder_seconds = time.perf_counter() - started
        if step.chunks:
            token_ids, batch = self._buffers.fill(step.chunks)
            hidden = self._forward(*self._embed(token_ids, step.chunks), batch)
            self._read_out(hidden, step.chunks, result.chunks)
        result.decoder_seconds = time.perf_counter() - started - result.encoder_seconds
        return result

    def export(self, key: bytes) -> npt.NDArray[np.float32]:
        """A unit's output as [parts, tokens, width], in main memory."""
        return torch.stack(self.encoder.outputs[key].parts).float().cpu().numpy()

    def _embed(self, token_ids: Tensor, chunks: list[Chunk]) -> tuple[Tensor, list[Tensor]]:
        """The decoder's input, and what media adds after its first layers: zeros in the rows of text."""
        x, row = self._decoder.embed(token_ids), 0
        additions: list[Tensor] = []
        for chunk in chunks:
            for placement in chunk.placements:
                first, last = max(placement.start, chunk.start), min(placement.end, chunk.end)
                to_unit, to_row = placement.offset - placement.start, row - chunk.start
                encoded = placement.unit.encoded or self.encoder.outputs[placement.unit.key]
                additions += [torch.zeros_like(x) for _ in encoded.additions[len(additions) :]]
                for target, part in zip((x, *additions), encoded.parts, strict=False):
                    target[first + to_row : last + to_row] = torch.as_tensor(part[first + to_unit : last + to_unit])
            row += len(chunk.token_ids)
        return x, additions

    def _forward(self, x: Tensor, additions: list[Tensor], batch: Batch) -> Tensor:
        rows = x.shape[0]
        if rows > self._replayed_rows or additions:
            return self._decoder(x, self._caches, batch, additions)
        x = self._replay_input[:rows].copy_(x)
        if rows not in self._replays:
            self._replays[rows] = self.ops.capture(lambda: self._decoder(x, self._caches, batch))
        return self._replays[rows]()

    def _read_out(self, hidden: Tensor, chunks: list[Chunk], results: list[ChunkResult]) -> None:
        rows, draws, drawn, row = [], [], [], 0
        for chunk, result in zip(chunks, results, strict=True):
            for first in range(0, len(chunk.scored), SCORED_ROWS):
                ids, start = chunk.scored_ids[first : first + SCORED_ROWS], row + chunk.scored[first] - 1 - chunk.start
                logits = self._decoder.logits(hidden[start : start + len(ids)]).float()
                result.prompt_logprobs += sampler.score(logits, ids, [chunk.alternatives] * len(ids))
            row += len(chunk.token_ids)
            if chunk.draw:
                rows.append(row - 1)
                draws.append(chunk.draw)
                drawn.append(result)
        if draws:
            logits = self._decoder.logits(hidden if len(rows) == row else hidden[rows]).float()
            for result, token, logprobs in zip(drawn, *sampler.sample(self.ops, logits, draws), strict=True):
                result.token_ids.append(token)
                result.logprobs += [logprobs] if logprobs else []
