"""What adapters do to a decoder's embedding and head.

Few adapters change these, and those that do may bring a whole table. So this is kept out of replays, and each
adapter's rows go through the ordinary operations. Under tensor parallelism, every device does all of it.
"""

from collections.abc import Iterator, Mapping

import numpy.typing as npt
import torch
from torch import Tensor

from mirada.core.adapters import AdapterTarget, ModuleUpdate
from mirada.layers.adapters.slots import AdapterSlots, Updates
from mirada.ops.interface import Matrix, Ops, Projection, Role


class _TableUpdate:
    """A `ModuleUpdate` on the device."""

    def __init__(self, ops: Ops, update: ModuleUpdate, is_embedding: bool) -> None:
        def pack(array: npt.ArrayLike | None, role: Role | None = None) -> Matrix | None:
            return None if array is None else ops.pack([Projection(torch.tensor(array).contiguous(), role=role)])

        def upload(array: npt.ArrayLike | None) -> Tensor | None:
            return None if array is None else torch.tensor(array, device=ops.device)

        self._ops = ops
        self._table = pack(update.weight, "vocabulary")
        self._tokens = upload(update.tokens)
        self._token_rows = pack(update.token_rows)
        self._gains = upload(update.gains)
        self._offsets = upload(update.offsets)
        self._down = pack(update.down.T if is_embedding and update.down is not None else update.down)
        self._up = pack(update.up)

    def embed(self, token_ids: Tensor, x: Tensor) -> Tensor:
        """[rows], and [rows, width] from the model's own table -> [rows, width]"""
        ops = self._ops
        if self._table is not None:
            x = ops.embed(self._table, token_ids)
        if self._tokens is not None and self._token_rows is not None:
            is_trained, places = (token_ids[:, None] == self._tokens).max(dim=1)
            x = torch.where(is_trained[:, None], ops.embed(self._token_rows, places.int()), x)
        return self._finish(x, None if self._down is None else ops.embed(self._down, token_ids))

    def logits(self, normed: Tensor, logits: Tensor) -> Tensor:
        """[rows, width], and [rows, vocabulary] from the model's own head -> [rows, vocabulary]"""
        ops = self._ops
        if self._table is not None:
            logits = ops.linear(normed, self._table)
        if self._tokens is not None and self._token_rows is not None:
            logits[:, self._tokens] = ops.linear(normed, self._token_rows)
        return self._finish(logits, None if self._down is None else ops.linear(normed, self._down))

    def _finish(self, y: Tensor, narrow: Tensor | None) -> Tensor:
        """y is [rows, outputs], and `narrow` is [rows, rank]."""
        if self._gains is not None and self._offsets is not None:
            y.mul_(self._gains).add_(self._offsets)
        if narrow is not None and self._up is not None:
            self._ops.linear(narrow, self._up, add_to=y)
        return y


class AdaptedVocabulary:
    def __init__(self, ops: Ops, adapters: AdapterSlots, targets: Mapping[str, AdapterTarget]) -> None:
        """`targets` are the embedding and the head, or the one of them that this device has."""
        self._ops = ops
        self._adapters = adapters
        self._targets = targets
        self._updates: dict[tuple[str, int], _TableUpdate] = {}
        """By the kind of target and the slot."""
        adapters.register(targets, self._receive)

    def update_embeddings(self, token_ids: Tensor, x: Tensor) -> None:
        """Changes x, [rows, width], in place."""
        for update, rows in self._in_use("embedding", len(x)):
            x[rows] = update.embed(token_ids[rows], x[rows])

    def update_logits(self, normed: Tensor, logits: Tensor) -> None:
        """Changes `logits`, [rows, vocabulary], which are those of `normed`, [rows, width], in place."""
        for update, rows in self._in_use("head", len(logits)):
            logits[rows] = update.logits(normed[rows], logits[rows])

    def _in_use(self, kind: str, count: int) -> Iterator[tuple[_TableUpdate, Tensor]]:
        """Each update that some of the pass's `count` rows have, and the indices of those rows."""
        slots = self._adapters.rows.on_host if self._adapters.rows else []
        for slot in sorted(set(slots)):
            if update := self._updates.get((kind, slot)):
                rows = range(count) if len(slots) == 1 else [row for row, own in enumerate(slots) if own == slot]
                yield update, self._ops.upload(torch.tensor(rows))

    def _receive(self, slot: int, updates: Updates) -> None:
        for name, target in self._targets.items():
            self._updates.pop((target.kind, slot), None)
            if name in updates:
                self._updates[target.kind, slot] = _TableUpdate(self._ops, updates[name], target.kind == "embedding")
