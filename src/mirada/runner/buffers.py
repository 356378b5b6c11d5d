"""The buffers that describe a step. They are refilled, never replaced, so a recorded step can read them."""

import numpy as np
import torch
from torch import Tensor

from mirada.core.step import Chunk
from mirada.ops.interface import Batch


class StepBuffers:
    def __init__(
        self, device: torch.device, rows: int, sequences: int, blocks: int, block_size: int, axes: int
    ) -> None:
        self._block_size = block_size
        self._token_ids, self._slots = np.zeros((2, rows), np.int32)
        self._positions = np.zeros((axes, rows), np.float32)
        self._starts = np.zeros(sequences + 1, np.int32)
        self._lengths = np.zeros(sequences, np.int32)
        self._blocks = np.zeros((sequences, blocks), np.int32)
        arrays = (self._token_ids, self._positions, self._slots, self._starts, self._lengths, self._blocks)
        self._host = [torch.from_numpy(array) for array in arrays]
        self._device = [tensor.to(device) for tensor in self._host]  # on a CPU, the same tensors
        self._views: dict[int, tuple[Tensor, Batch]] = {}

    def fill(self, chunks: list[Chunk]) -> tuple[Tensor, Batch]:
        """The token ids and the batch. Their shapes depend on the number of rows alone."""
        row, size = 0, self._block_size
        for index, chunk in enumerate(chunks):
            start, end, rows = chunk.start, chunk.end, slice(row, row + len(chunk.token_ids))
            self._token_ids[rows] = chunk.token_ids
            self._positions[:, rows] = chunk.positions
            self._slots[rows] = [chunk.blocks[token // size] * size + token % size for token in range(start, end)]
            self._blocks[index, : len(chunk.blocks)] = chunk.blocks
            self._starts[index], self._lengths[index], row = row, end, rows.stop
        self._starts[len(chunks) :] = row
        for host, device in zip(self._host, self._device, strict=True):
            if device is not host:
                device.copy_(host)
        if row not in self._views:
            ids, positions, slots, starts, lengths, blocks = self._device
            batch = Batch(positions[:, :row], slots[:row], starts[: row + 1], lengths[:row], blocks[:row], size)
            self._views[row] = ids[:row], batch
        return self._views[row]
