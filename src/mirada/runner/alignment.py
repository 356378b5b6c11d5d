"""Brings the alignment heads' keys and queries from the device into the results of the chunks that ask for them."""

import torch
from torch import Tensor

from mirada.core.step import Context, Halves
from mirada.layers.mixers.alignment import AlignmentTaps
from mirada.ops.interface import Ops
from mirada.runner.executor import Launch


class AlignmentReader:
    def __init__(self, ops: Ops, taps: AlignmentTaps) -> None:
        self._ops = ops
        self._taps = taps

    def read_keys(self, context: Context, launch: Launch) -> None:
        """Right after the context is stored."""
        pairs = zip(launch.step.chunks, launch.result.chunks, strict=True)
        outcome = next((outcome for chunk, outcome in pairs if chunk.aligns and context.blocks in chunk.tables), None)
        if outcome is None:
            return
        downloaded = self._ops.download([self._taps.keys().to(torch.float16)])

        def deliver() -> None:
            outcome.alignment_keys = _unpinned(*downloaded())

        launch.deliveries.append(deliver)

    def read_queries(self, launch: Launch) -> None:
        """Right after the step's pass."""
        chunks = launch.step.chunks
        if not any(chunk.aligns for chunk in chunks):
            return
        rows = sum(len(chunk.token_ids) for chunk in chunks)
        downloaded = self._ops.download([self._taps.queries(rows).to(torch.float16)])

        def deliver() -> None:
            queries = _unpinned(*downloaded())
            end = 0
            for chunk, outcome in zip(chunks, launch.result.chunks, strict=True):
                end += len(chunk.token_ids)
                if chunk.aligns:
                    outcome.alignment_queries = queries[end - len(chunk.samples) : end]

        launch.deliveries.append(deliver)


def _unpinned(downloaded: Tensor) -> Halves:
    """A GPU copies into page-locked memory, which is too scarce to keep until an answer ends."""
    return downloaded.numpy().copy()
