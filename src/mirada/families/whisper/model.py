from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.core.cache import CrossCache
from mirada.core.media import Encoded, Unit
from mirada.families.whisper.layout import WhisperLayout
from mirada.layers.audio import Conv1d
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import DecoderConfig
from mirada.layers.loader import Loader
from mirada.layers.model import AnyDecoder, Encoding, Model
from mirada.layers.patches import Patches
from mirada.layers.tower import Tower
from mirada.layers.vocabulary import load_vocabulary
from mirada.ops.interface import Batch, Cache


class Whisper(Model):
    def __init__(self, loader: Loader, layout: WhisperLayout) -> None:
        self.decoder = _Decoder(loader.for_decoder(), layout.decoder, layout.rows)
        encoder, width = loader.at("model.encoder"), layout.tower.width
        self._ops = loader.ops
        self._first = Conv1d(encoder, "conv1", width, layout.bands)
        self._second = Conv1d(encoder, "conv2", width, width, stride=2)
        self._positions = encoder.constant("embed_positions.weight", layout.rows, width)
        self._tower = Tower(encoder.at("layers"), layout.tower)
        self._norm = Norm(encoder.at("layer_norm"), width, layout.tower.eps, centred=True)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        features = (self._ops.constant(torch.tensor(unit.data)) for unit in units)
        x = torch.cat([self._second(self._first(one), add_to=self._positions.clone()) for one in features])
        starts = self._ops.upload(torch.arange(len(units) + 1, dtype=torch.int32) * len(self._positions))
        [states] = yield from self._tower.run(x, Patches(starts, starts, None), self._norm)
        return Encoded(states)


class _Layer:
    def __init__(self, loader: Loader, config: DecoderConfig) -> None:
        self._ops, self._heads, self._scale, width = loader.ops, config.heads, config.head_dim**-0.5, config.width

        def linear(attention: str, *names: str) -> Linear:
            parts = [loader.projection(f"{attention}.{name}_proj", width, width, bias=name != "k") for name in names]
            return Linear(loader.ops, parts)

        names = ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm")
        self._norm, self._cross_norm, self._mlp_norm = (Norm(loader.at(n), width, config.eps, True) for n in names)
        self._qkv, self._out = linear("self_attn", "q", "k", "v"), linear("self_attn", "out")
        self._cross_q, self._cross_kv = linear("encoder_attn", "q"), linear("encoder_attn", "k", "v")
        self._cross_out = linear("encoder_attn", "out")
        self._mlp = Mlp(loader, config.mlp, width)

    def store_context(self, encoded: Tensor, cache: Cache, batch: Batch) -> None:
        keys, values = self._split(self._cross_kv(encoded), 2)
        self._ops.store_kv(keys, values, cache, batch)

    def __call__(self, x: Tensor, cache: Cache, batch: Batch, cross: Batch) -> Tensor:
        ops = self._ops
        queries, keys, values = self._split(self._qkv(self._norm(x)), 3)
        ops.store_kv(keys, values, cache, batch)
        attended = ops.paged_attention(queries, cache, batch, self._scale).flatten(1)
        normed = ops.add_and_norm(attended, self._out.matrix, x, self._cross_norm.weights)
        [queries] = self._split(self._cross_q(normed), 1)
        attended = ops.paged_attention(queries, cache, cross, self._scale).flatten(1)
        return self._mlp(ops.add_and_norm(attended, self._cross_out.matrix, x, self._mlp_norm.weights), add_to=x)

    def _split(self, x: Tensor, parts: int) -> Sequence[Tensor]:
        return x.view(x.shape[0], parts * self._heads, -1).chunk(parts, dim=1)


class _Decoder(AnyDecoder):
    def __init__(self, loader: Loader, config: DecoderConfig, rows: int) -> None:
        self.config, self._ops = config, loader.ops
        self.cache_kinds = [CrossCache(config.heads, config.head_dim, rows)] * config.layers
        inner = loader.at("model.decoder")
        self._embedding, self._head = load_vocabulary(inner, loader, config, "proj_out")
        self._positions = Linear.load(inner, "embed_positions", config.context, config.width, bias=False)
        self._layers = [_Layer(inner.with_role("decoder").at(f"layers.{n}"), config) for n in range(config.layers)]
        self._norm = Norm(inner.at("layer_norm"), config.width, config.eps, centred=True)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._ops.embed(self._embedding.matrix, token_ids)

    def store_context(self, encoded: Tensor, caches: Sequence[Cache], batch: Batch) -> None:
        for layer, cache in zip(self._layers, caches, strict=True):
            layer.store_context(encoded, cache, batch)

    def __call__(self, x: Tensor, caches: Sequence[Cache], batch: Batch, additions: Sequence[Tensor] = ()) -> Tensor:
        assert batch.indices is not None
        assert batch.cross is not None
        self._ops.add(self._ops.embed(self._positions.matrix, batch.indices), to=x)
        for layer, cache in zip(self._layers, caches, strict=True):
            x = layer(x, cache, batch, batch.cross)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._head(self._norm(x))
