"""Gemma 3n's residual stream. A token has several streams of state, and an embedding of its own for each layer.

A row holds them all side by side: the streams, the active one first, and then the per-layer embeddings.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.families.gemma3n.config import TextConfig
from mirada.families.parts.gemma.per_layer import PER_LAYER_TENSORS, PerLayerEmbeddings
from mirada.layers.basic import Linear
from mirada.layers.loader import Loader
from mirada.layers.stream import ResidualStream
from mirada.ops.interface import Batch

LEAST_MAGNITUDE = math.sqrt(1e-5)


def split_state(x: Tensor, text: TextConfig) -> tuple[Tensor, Tensor]:
    """Views of x: the streams, [rows, streams, width], and the per-layer embeddings, [rows, layers, their width]."""
    end = text.streams * text.decoder.width
    return x[:, :end].unflatten(1, (text.streams, -1)), x[:, end:].unflatten(1, (-1, text.per_layer.width))


class Gemma3nStream(ResidualStream):
    def __init__(self, body: Loader, text: TextConfig, last_tokens: Tensor | None = None) -> None:
        """`last_tokens`, [tokens, width], take the place of the last embeddings in the decoder's table."""
        config = text.decoder
        super().__init__(text.streams * config.width + len(config.layers) * text.per_layer.width)
        self._ops = body.ops
        self._text = text
        self._last_tokens = last_tokens

        def projections(name: str) -> list[Linear]:
            shape = (config.width, config.width)
            return [Linear.load(body, f"{name}.{index}", *shape, bias=False) for index in range(text.streams - 1)]

        if body.place.is_first:
            self._per_layer = PerLayerEmbeddings(body, config, text.per_layer)
            self._into_streams = projections("altup_projections")
        else:
            body.skip(*PER_LAYER_TENSORS, "altup_projections")
        if body.place.is_last:
            self._out_of_streams = projections("altup_unembed_projections")
        else:
            body.skip("altup_unembed_projections")

    def from_embeddings(self, embedded: Tensor, token_ids: Tensor) -> Tensor:
        if self._last_tokens is not None:
            self._ops.in_place(self._replace_last_tokens, embedded, token_ids)
        x = self._ops.empty(len(token_ids), self.width)
        streams, per_layer = split_state(x, self._text)
        self._ops.copy(embedded, to=streams[:, 0])
        self._ops.copy(self._per_layer.look_up(token_ids), to=per_layer.flatten(1))
        return x

    def before_layers(self, x: Tensor, batch: Batch) -> None:
        streams, per_layer = split_state(x, self._text)
        active, *others = streams.unbind(1)
        self._per_layer.add_projection(active, per_layer)
        for project, stream in zip(self._into_streams, others, strict=True):
            self._ops.in_place(_match_magnitude, stream, project(active), active)

    def after_layers(self, x: Tensor) -> Tensor:
        streams, _ = split_state(x, self._text)
        active, *others = streams.unbind(1)
        matched = self._ops.empty(*streams.shape)
        self._ops.copy(active, to=matched[:, 0])
        for index, (project, stream) in enumerate(zip(self._out_of_streams, others, strict=True), 1):
            self._ops.in_place(_match_magnitude, matched[:, index], project(stream), active)
        return self._ops.in_place(_average, self._ops.empty(*active.shape), matched)

    def _replace_last_tokens(self, embedded: Tensor, token_ids: Tensor) -> None:
        assert self._last_tokens is not None
        indices = token_ids - (self._text.decoder.vocabulary - len(self._last_tokens))
        replacements = F.embedding(indices.clamp(min=0), self._last_tokens)
        torch.where(indices[:, None] >= 0, replacements, embedded, out=embedded)


def _match_magnitude(out: Tensor, x: Tensor, like: Tensor) -> None:
    """[rows, width] each: `out` becomes x, with each row brought to the magnitude of that row of `like`."""
    out.copy_(x * (_magnitude(like) / _magnitude(x).clamp(min=LEAST_MAGNITUDE)))


def _average(out: Tensor, streams: Tensor) -> None:
    torch.mean(streams, 1, out=out)


def _magnitude(x: Tensor) -> Tensor:
    """[rows, width] -> [rows, 1]: the root of the mean square. It is float32, where squares do not overflow."""
    return x.float().square().mean(-1, keepdim=True).sqrt()
