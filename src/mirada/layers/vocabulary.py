"""Reads a decoder's embedding and head, or under tensor parallelism this device's share of the tokens."""

import torch

from mirada.layers.basic import Linear
from mirada.layers.config import DecoderConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Projection


def load_vocabulary(
    inner: Loader, outer: Loader, config: DecoderConfig, head_name: str = "lm_head"
) -> tuple[Linear, Linear]:
    """The embedding and the head."""
    table, *head = (_read_table(*source, config) for source in _tables(inner, outer, config, head_name))
    embedding = Linear(inner.ops, [table])
    shared = not head or (config.tied and torch.equal(head[0].weight, table.weight))
    return embedding, embedding if shared else Linear(inner.ops, head)


def load_ends(inner: Loader, outer: Loader, config: DecoderConfig) -> tuple[Linear | None, Linear | None]:
    """Of those, what this stage needs."""
    place = inner.place
    if place.is_last and (place.is_first or place.drafts):
        return load_vocabulary(inner, outer, config)
    sources = _tables(inner, outer, config, "lm_head")
    for loader, name in sources:
        loader.skip(name)
    embedding = Linear(inner.ops, [_read_table(*sources[0], config)]) if place.is_first else None
    return embedding, Linear(inner.ops, [_read_table(*sources[-1], config)]) if place.is_last else None


def _tables(inner: Loader, outer: Loader, config: DecoderConfig, head_name: str) -> list[tuple[Loader, str]]:
    """As in the reference, tied ones may be stored as either, or as both and differ."""
    sources = [(inner, "embed_tokens"), (outer, head_name)]
    stored = [(loader, name) for loader, name in sources if loader.has(f"{name}.weight")]
    return (stored or sources[:1]) if config.tied else sources


def _read_table(loader: Loader, name: str, config: DecoderConfig) -> Projection:
    own = loader.place.shards.share(config.vocabulary)
    return loader.with_role("vocabulary").projection(name, config.vocabulary, config.width, bias=False, rows=own)
