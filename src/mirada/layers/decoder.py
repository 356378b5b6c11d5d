"""The text decoder that families share. Its forward pass is recorded, so it uses ops and views and nothing else."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.core.cache import FullCache, SlidingCache
from mirada.layers.basic import Linear, Mlp, Norm, Rotary
from mirada.layers.config import DecoderConfig
from mirada.layers.experts import MixtureOfExperts, pool_table
from mirada.layers.loader import Loader
from mirada.layers.model import AnyDecoder
from mirada.ops.interface import Batch, Cache, Projection


class Attention:
    def __init__(self, loader: Loader, config: DecoderConfig, window: int, inputs: int | None = None) -> None:
        self._ops, self._window = loader.ops, window
        self._heads = (config.heads, config.kv_heads, config.kv_heads)
        self._scale = config.head_dim**-0.5 * config.rotary.gain**2
        shape = config.kv_heads, config.head_dim
        self.cache_kind = SlidingCache(*shape, window) if window else FullCache(*shape)
        projections = [
            loader.projection(name, heads * config.head_dim, inputs or config.width, bias=config.qkv_bias)
            for name, heads in zip(("q_proj", "k_proj", "v_proj"), self._heads, strict=True)
        ]
        if config.adjacent_pairs:
            projections[:2] = [_in_halves(projections[n], self._heads[n], config) for n in (0, 1)]
        self._qkv = Linear(loader.ops, projections)
        self.out = Linear.load(loader, "o_proj", config.width, config.heads * config.head_dim, bias=config.output_bias)
        names = ("q_norm", "k_norm") if config.qk_norm else ()
        self._norms = [Norm(loader.at(name), config.head_dim, config.eps).weights for name in names]

    def __call__(self, x: Tensor, rotary: Tensor, cache: Cache, batch: Batch) -> Tensor:
        """What `out` takes."""
        queries, batch = self.store(x, rotary, cache, batch), batch.of(self.cache_kind)
        return self._ops.paged_attention(queries, cache, batch, self._scale, self._window).flatten(1)

    def store(self, x: Tensor, rotary: Tensor, cache: Cache, batch: Batch) -> Tensor:
        """Stores the keys and values, and gives the queries."""
        qkv = self._qkv(x).view(x.shape[0], sum(self._heads), -1).split(self._heads, dim=1)
        return self._ops.prepare_attention(qkv, self._norms, rotary, cache, batch.of(self.cache_kind))


def _in_halves(projection: Projection, heads: int, config: DecoderConfig) -> Projection:
    """Reorders each head's channels so that neighbours stand half the turned width apart. Queries and keys are
    reordered alike, so no score changes."""
    assert not config.qk_norm, "their weights would need reordering too"
    channels, turned = torch.arange(config.head_dim), 2 * len(config.rotary.frequencies)
    order = torch.cat([channels[:turned:2], channels[1:turned:2], channels[turned:]])
    return projection.rows((torch.arange(heads)[:, None] * config.head_dim + order).flatten())


class DecoderLayer:
    def __init__(self, loader: Loader, config: DecoderConfig, index: int, mixture: type[MixtureOfExperts]) -> None:
        self._ops = loader.ops
        self._attention_norm = Norm(loader.at("input_layernorm"), config.width, config.eps)
        self.attention = Attention(loader.at("self_attn"), config, config.window * (index in config.windowed_layers))
        self._mlp_norm = Norm(loader.at("post_attention_layernorm"), config.width, config.eps)
        self._output_norms = [Norm(loader.at(name), config.width, config.eps) for name in config.output_norms or ()]
        self._mlp: Mlp | MixtureOfExperts
        if config.experts and index in config.experts.layers:
            self._mlp = mixture(loader.at("mlp"), config.experts, config.width)
        else:
            self._mlp = Mlp(loader.at("mlp"), config.mlp, config.width)

    def __call__(self, x: Tensor, rotary: Tensor, pools: Tensor | None, cache: Cache, batch: Batch) -> Tensor:
        attended = self.attention(self._attention_norm(x), rotary, cache, batch)
        if self._output_norms and isinstance(self._mlp, Mlp):
            after_attention, after_mlp = self._output_norms
            self._ops.add(after_attention(self.attention.out(attended)), to=x)
            return self._ops.add(after_mlp(self._mlp(self._mlp_norm(x))), to=x)
        normed = self._ops.add_and_norm(attended, self.attention.out.matrix, x, self._mlp_norm.weights)
        return self._mlp(normed, x) if isinstance(self._mlp, Mlp) else self._mlp(normed, x, pools)


class Decoder(AnyDecoder):
    def __init__(
        self, loader: Loader, config: DecoderConfig, *body: str, mixture: type[MixtureOfExperts] = MixtureOfExperts
    ) -> None:
        """`body` is the name, in each of its spellings, that the layers are under. The head is beside it."""
        loader = loader.for_decoder()
        self.config, self._ops = config, loader.ops
        inner = loader.with_role("decoder").at(*body)
        self._embedding, self.head = load_vocabulary(inner, loader, config)
        self._rotary = Rotary(loader.ops, config.rotary)
        self._layers = [DecoderLayer(inner.at(f"layers.{n}"), config, n, mixture) for n in range(config.layers)]
        experts = config.experts
        self._pools = pool_table(loader.ops, experts, config.vocabulary) if experts and experts.second_pool else None
        self._norm = Norm(inner.at("norm"), config.width, config.eps)
        self._taps: list[tuple[int, Tensor]] = []
        self.cache_kinds = [layer.attention.cache_kind for layer in self._layers]

    def tap(self, layers: Sequence[int], rows: int) -> Tensor:
        """[rows, layers * width], where each later pass leaves the inputs of those layers. Before any is recorded."""
        states = self._ops.constant(torch.zeros(rows, len(layers) * self.config.width))
        self._taps = list(zip(layers, states.split(self.config.width, dim=1), strict=True))
        return states

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._ops.embed(self._embedding.matrix, token_ids)

    def __call__(self, x: Tensor, caches: Sequence[Cache], batch: Batch, additions: Sequence[Tensor] = ()) -> Tensor:
        rotary = self._rotary.table(batch.positions)
        pools = (
            None if self._pools is None or batch.token_ids is None else self._ops.embed(self._pools, batch.token_ids)
        )
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            self._hand_out(x, index)
            x = layer(x, rotary, pools, cache, batch)
            if index < len(additions):
                self._ops.add(additions[index], to=x)
        self._hand_out(x, len(self._layers))
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.head(self._norm(x))

    def _hand_out(self, x: Tensor, layer: int) -> None:
        for tapped, states in self._taps:
            if tapped == layer:
                self._ops.copy(x, to=states[: x.shape[0]])


def load_vocabulary(
    inner: Loader, outer: Loader, config: DecoderConfig, head_name: str = "lm_head"
) -> tuple[Linear, Linear]:
    """The embedding and the head. As in the reference, tied ones may be stored as either, or as both and differ."""
    places = [(inner, "embed_tokens"), (outer, head_name)]
    if config.tied:
        places = [(loader, name) for loader, name in places if loader.has(f"{name}.weight")] or places[:1]
    table, *head = (
        loader.with_role("vocabulary").projection(name, config.vocabulary, config.width, bias=False)
        for loader, name in places
    )
    embedding = Linear(inner.ops, [table])
    shared = not head or (config.tied and torch.equal(head[0].weight, table.weight))
    return embedding, embedding if shared else Linear(inner.ops, head)
