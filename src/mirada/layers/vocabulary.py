"""A decoder's embedding and head. Under tensor parallelism, each device has those of a share of the tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mirada.core.adapters import AdapterTarget
from mirada.layers.adapters.vocabulary import AdaptedVocabulary
from mirada.layers.basic import Linear
from mirada.layers.config import DecoderConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Projection


class TokenShare:
    """This device's rows of a table that has a row for each token."""

    def __init__(self, loader: Loader, tokens: int) -> None:
        self._ops = loader.ops
        self._shards = loader.place.shards
        self._tokens = tokens
        self.rows = self._shards.share(tokens)

    def look_up(self, token_ids: Tensor, read_rows: Callable[[Tensor], Tensor]) -> Tensor:
        """[rows] -> [rows, width], from the whole table. `read_rows` takes indices into this device's share."""
        if self._shards.count == 1:
            return read_rows(token_ids)
        indices = self._ops.empty(len(token_ids), dtype=torch.int32)
        self._ops.in_place(self._find_nearest, indices, token_ids)
        return self._ops.in_place(self._sum_own, read_rows(indices), token_ids)

    def join(self, own: Tensor) -> Tensor:
        """[rows, this device's tokens] -> [rows, all tokens]"""
        if self._shards.count == 1:
            return own
        return self._ops.in_place(self._gather, self._ops.empty(len(own), self._tokens), own)

    def _find_nearest(self, indices: Tensor, token_ids: Tensor) -> None:
        torch.clamp(token_ids - self.rows.start, 0, self.rows.stop - self.rows.start - 1, out=indices)

    def _sum_own(self, x: Tensor, token_ids: Tensor) -> None:
        elsewhere = (token_ids < self.rows.start) | (token_ids >= self.rows.stop)
        self._shards.sum(x.masked_fill_(elsewhere[:, None], 0))

    def _gather(self, whole: Tensor, own: Tensor) -> None:
        whole.copy_(self._shards.join(own, self._tokens))


class _StoredTable(NamedTuple):
    loader: Loader
    name: str


class EmbeddingAndHead:
    """The first stage holds the embedding, and the last the head. A draft head needs the embedding there too."""

    def __init__(self, inner: Loader, outer: Loader, config: DecoderConfig) -> None:
        """`inner` reads under the decoder's body, and `outer` beside it."""
        self._ops = inner.ops
        self._config = config
        self._share = TokenShare(inner, config.vocabulary)
        place = inner.place
        self.has_embedding = place.is_first or (place.is_last and place.drafts)

        tables = _stored_tables(inner, outer, config)
        for table in tables:
            table.loader.skip(table.name)  # Any that this stage does not read are another's.
        if self.has_embedding and place.is_last:
            self._load_both(tables)
        elif self.has_embedding:
            self._embedding = Linear(self._ops, [self._read(tables[0])])
        elif place.is_last:
            self._head = Linear(self._ops, [self._read(tables[-1])])

        self._adapted = None
        if inner.adapters:
            self._adapted = AdaptedVocabulary(self._ops, inner.adapters, self._adapter_targets(inner, outer, tables))

    def embed(self, token_ids: Tensor) -> Tensor:
        """[rows] -> [rows, width]"""
        x = self._share.look_up(token_ids, self._embed_own)
        if self._adapted:
            self._adapted.update_embeddings(token_ids, x)
        scale = self._config.embedding_scale
        return x if scale == 1 else self._ops.scale(x, scale)

    def logits(self, normed: Tensor) -> Tensor:
        """[rows, width] -> [rows, vocabulary]"""
        logits = self._share.join(self._head(normed))
        if self._adapted:
            self._adapted.update_logits(normed, logits)
        cap = self._config.logit_cap
        return logits if cap is None else self._ops.soft_cap(logits, cap)

    def _adapter_targets(self, inner: Loader, outer: Loader, tables: list[_StoredTable]) -> dict[str, AdapterTarget]:
        """An adapter changes the two apart, even if they are stored as one."""
        config = self._config
        shape = (config.vocabulary, config.width)
        stored = [f"{table.loader.prefix}{table.name}.weight" if config.tied else None for table in tables]
        targets = {}
        if self.has_embedding:
            targets[f"{inner.prefix}embed_tokens.weight"] = AdapterTarget("embedding", False, shape, tied_to=stored[0])
        if inner.place.is_last:
            head = f"{outer.prefix}{config.head_name}.weight"
            targets[head] = AdapterTarget("head", False, shape, tied_to=stored[-1])
        return targets

    def _embed_own(self, indices: Tensor) -> Tensor:
        return self._ops.embed(self._embedding.matrix, indices)

    def _load_both(self, tables: list[_StoredTable]) -> None:
        embedding = self._read(tables[0])
        self._embedding = Linear(self._ops, [embedding])
        self._head = self._embedding
        if len(tables) > 1:
            head = self._read(tables[1])
            if not (self._config.tied and torch.equal(head.weight, embedding.weight)):
                self._head = Linear(self._ops, [head])

    def _read(self, table: _StoredTable) -> Projection:
        shape = (self._config.vocabulary, self._config.width)
        only_looked_up = not self._config.tied and table.name != self._config.head_name
        loader = table.loader.with_role("embedding" if only_looked_up else "vocabulary").without_adapters()
        return loader.projection(table.name, *shape, bias=False, rows=self._share.rows)


def _stored_tables(inner: Loader, outer: Loader, config: DecoderConfig) -> list[_StoredTable]:
    """The embedding's and the head's. As in the reference, tied ones may be stored as either, or as both and differ."""
    both = [_StoredTable(inner, "embed_tokens"), _StoredTable(outer, config.head_name)]
    if not config.tied:
        return both
    stored = [table for table in both if table.loader.has(f"{table.name}.weight")]
    return stored or both[:1]
