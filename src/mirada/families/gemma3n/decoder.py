"""The decoder. Each layer has its own embedding of a token, and the last layers read the caches of earlier ones."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.families.gemma3n.config import TextConfig
from mirada.families.gemma3n.layer import Layer, magnitude
from mirada.layers.basic import Linear, Norm, Rotary
from mirada.layers.loader import Loader
from mirada.layers.model import AnyDecoder
from mirada.layers.vocabulary import load_vocabulary
from mirada.ops.interface import Batch, Cache

LEAST_MAGNITUDE = math.sqrt(1e-5)


class GemmaDecoder(AnyDecoder):
    recordable = False

    def __init__(self, loader: Loader, text: TextConfig, last_tokens: Tensor | None = None) -> None:
        """`last_tokens` are embeddings that take the place of the last ones in the table."""
        loader, config = loader.for_decoder(), text.decoder
        self.config, self._text, self._ops, self._last_tokens = config, text, loader.ops, last_tokens
        inner, width, extras = (
            loader.at("model.language_model", "model"),
            config.width,
            config.layers * text.extra_width,
        )
        # It is as large as all the layers together, and only ever looked up. Packing would hold it twice, so it is
        # kept as stored, and read first, while little else takes memory.
        table = inner.tensor("embed_tokens_per_layer.weight", text.extra_vocabulary, extras)
        self._extra_table = table.to(loader.ops.device, min(table.dtype, loader.ops.dtype, key=lambda t: t.itemsize))
        self._extra_projection = Linear.load(inner, "per_layer_model_projection", extras, width, bias=False)
        self._extra_norm = Norm(inner.at("per_layer_projection_norm"), text.extra_width, config.eps)
        self._embedding, self._head = load_vocabulary(inner, loader, config)
        self._spread, self._gather = (
            [Linear.load(inner, f"{name}.{index}", width, width, bias=False) for index in range(text.streams - 1)]
            for name in ("altup_projections", "altup_unembed_projections")
        )
        self._rotaries = Rotary(loader.ops, config.rotary), Rotary(loader.ops, text.sliding_rotary)
        self._layers = [Layer(inner.at(f"layers.{index}"), text, index) for index in range(config.layers)]
        self._norm = Norm(inner.at("norm"), width, config.eps)
        owners = self._layers[: max(layer.cache for layer in text.layers) + 1]
        self.cache_kinds = [layer.attention.cache_kind for layer in owners]

    def embed(self, token_ids: Tensor) -> Tensor:
        """[rows, width], and beside it each layer's own embedding, which media leaves as it is."""
        x = self._ops.embed(self._embedding.matrix, token_ids) * math.sqrt(self.config.width)
        if self._last_tokens is not None:
            places = token_ids - (self.config.vocabulary - len(self._last_tokens))
            x = torch.where(places[:, None] >= 0, F.embedding(places.clamp(min=0), self._last_tokens), x)
        extras = F.embedding(token_ids * (token_ids < len(self._extra_table)), self._extra_table)
        return torch.cat([x, extras.to(x.dtype) * math.sqrt(self._text.extra_width)], dim=1)

    def __call__(self, x: Tensor, caches: Sequence[Cache], batch: Batch, additions: Sequence[Tensor] = ()) -> Tensor:
        """What `embed` gives -> [rows, streams * width]"""
        width, by_layer = self.config.width, (len(x), self.config.layers, -1)
        x, looked_up = x[:, :width].contiguous(), x[:, width:].view(by_layer)
        extras = self._extra_norm(self._extra_projection(x).div_(math.sqrt(width)).view(by_layer))
        extras = extras.add_(looked_up).div_(math.sqrt(2))
        streams = _beside(x, [project(x) for project in self._spread])
        full, sliding = (rotary.table(batch.positions) for rotary in self._rotaries)
        for layer, own, extra in zip(self._layers, self._text.layers, extras.unbind(1), strict=True):
            streams = layer(streams, extra, sliding if own.window else full, caches[own.cache], batch)
        return streams.flatten(1)

    def logits(self, x: Tensor) -> Tensor:
        first, *others = x.chunk(self._text.streams, dim=1)
        streams = _beside(first, [project(y.contiguous()) for project, y in zip(self._gather, others, strict=True)])
        logits, cap = self._head(self._norm(streams.mean(1))).float(), self._text.logit_cap
        return logits.div_(cap).tanh_().mul_(cap)


def _beside(first: Tensor, others: Sequence[Tensor]) -> Tensor:
    """[rows, streams, width], with the others brought to the magnitude of the first."""
    target = magnitude(first)
    scaled = [(x * (target / magnitude(x).clamp(min=LEAST_MAGNITUDE))).to(x.dtype) for x in others]
    return torch.stack([first, *scaled], dim=1)
