"""The text decoder that families share. Its forward pass is recorded, so it uses ops and views and nothing else.

On several devices it holds the layers of its stage, and its share of each.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.layers.attention import Attention
from mirada.layers.basic import Mlp, Norm, Rotary
from mirada.layers.config import DecoderConfig
from mirada.layers.experts import MixtureOfExperts, pool_table
from mirada.layers.loader import Loader
from mirada.layers.model import AnyDecoder
from mirada.layers.vocabulary import load_ends
from mirada.ops.interface import Batch, Cache
from mirada.ops.place import Travel


class DecoderLayer:
    def __init__(self, loader: Loader, config: DecoderConfig, index: int, mixture: type[MixtureOfExperts]) -> None:
        self._ops, self._shards = loader.ops, loader.place.shards
        self._attention_norm = Norm(loader.at("input_layernorm"), config.width, config.eps)
        self.attention = Attention(loader.at("self_attn"), config, config.window * (index in config.windowed_layers))
        self._mlp_norm = Norm(loader.at("post_attention_layernorm"), config.width, config.eps)
        self._output_norms = [Norm(loader.at(name), config.width, config.eps) for name in config.output_norms or ()]
        self.mlp: Mlp | MixtureOfExperts
        if config.experts and index in config.experts.layers:
            self.mlp = mixture(loader.at("mlp"), config.experts, config.width, index)
        else:
            self.mlp = Mlp(loader.at("mlp"), config.mlp, config.width)

    def __call__(self, x: Tensor, rotary: Tensor, pools: Tensor | None, cache: Cache, batch: Batch) -> Travel:
        """In place."""
        attended = self.attention(self._attention_norm(x), rotary, cache, batch)
        direct = self._shards.count == 1 and not self._output_norms  # so that products can add to x themselves
        if direct:
            normed = self._ops.add_and_norm(attended, self.attention.out.matrix, x, self._mlp_norm.weights)
        else:
            normed = self._mlp_norm(self._add(self.attention.out(attended), x, 0))
        if isinstance(self.mlp, Mlp):
            part = self.mlp(normed, x if direct else None)
        else:
            part = x if direct else torch.zeros_like(x)
            yield from self.mlp(normed, part, pools)
        if not direct:
            self._add(part, x, 1)

    def _add(self, part: Tensor, to: Tensor, norm: int) -> Tensor:
        whole = self._shards.sum(part)
        return self._ops.add(self._output_norms[norm](whole) if self._output_norms else whole, to=to)


class Decoder(AnyDecoder):
    def __init__(
        self, loader: Loader, config: DecoderConfig, *body: str, mixture: type[MixtureOfExperts] = MixtureOfExperts
    ) -> None:
        """`body` is the name, in each of its spellings, that the layers are under. The head is beside it."""
        loader = loader.for_decoder()
        self.config, self._ops, self._place = config, loader.ops, loader.place
        inner, place = loader.with_role("decoder").at(*body), loader.place
        self._embedding, self._head = load_ends(inner, loader, config)
        self._tokens = place.shards.share(config.vocabulary)
        self._rotary = Rotary(loader.ops, config.rotary)
        own = range(config.layers)[place.stages.share(config.layers)]
        self._layers = {n: DecoderLayer(inner.at(f"layers.{n}"), config, n, mixture) for n in own}
        if others := [f"layers.{n}" for n in range(config.layers) if n not in own]:
            inner.skip(*others)
        experts = config.experts
        self._pools = pool_table(loader.ops, experts, config.vocabulary) if experts and experts.second_pool else None
        self._norm = Norm(inner.at("norm"), config.width, config.eps)
        self.tapped: Tensor | None = None
        self._taps: list[tuple[int, Tensor]] = []
        self.cache_kinds = [layer.attention.cache_kind for layer in self._layers.values()]
        mixtures = [layer.mlp for layer in self._layers.values() if isinstance(layer.mlp, MixtureOfExperts)]
        self.pools = {name: pool for mlp in mixtures for name, pool in mlp.pools.items()}
        self.recordable = place.shards.count == 1 and not place.spread and not (config.output_norms and experts)

    def tap(self, layers: Sequence[int], rows: int) -> Tensor:
        """[rows, layers * width], where each later pass leaves the inputs of those layers. Before any is recorded."""
        self.tapped = states = self._ops.constant(torch.zeros(rows, len(layers) * self.config.width))
        self._taps = list(zip(layers, states.split(self.config.width, dim=1), strict=True))
        return states

    def embed(self, token_ids: Tensor) -> Tensor:
        """Zeros on a stage that takes its input from the one before."""
        if not self._embedding:
            return torch.zeros(len(token_ids), self.config.width, dtype=self._ops.dtype, device=self._ops.device)
        if self._place.shards.count == 1:
            return self._ops.embed(self._embedding.matrix, token_ids)
        nearest = token_ids.clamp(self._tokens.start, self._tokens.stop - 1)
        x = self._ops.embed(self._embedding.matrix, nearest - self._tokens.start)
        return self._place.shards.sum(x.masked_fill_((nearest != token_ids)[:, None], 0))

    def __call__(self, x: Tensor, caches: Sequence[Cache], batch: Batch, additions: Sequence[Tensor] = ()) -> Tensor:
        for _ in self.run(x, caches, batch, additions):
            pass
        return x

    def run(
        self, x: Tensor, caches: Sequence[Cache], batch: Batch, additions: Sequence[Tensor] = (), first_row: int = 0
    ) -> Travel:
        """In place, on the step's rows from `first_row` on."""
        rotary = self._rotary.table(batch.positions)
        pools = (
            None if self._pools is None or batch.token_ids is None else self._ops.embed(self._pools, batch.token_ids)
        )
        for (index, layer), cache in zip(self._layers.items(), caches, strict=True):
            self._hand_out(x, index, first_row)
            yield from layer(x, rotary, pools, cache, batch)
            if index < len(additions):
                self._ops.add(additions[index], to=x)
        self._hand_out(x, self.config.layers, first_row)  # a later stage overwrites it

    def serve_others(self) -> Travel:
        """A pass without rows, in which this device's experts work for the other replicas."""
        for pool in self.pools.values():
            yield from pool.serve_others(self.config.width)

    def logits(self, x: Tensor) -> Tensor:
        """On a stage before the last there are none."""
        return self.head(self._norm(x)) if self._head else x[:, :0]

    def head(self, normed: Tensor) -> Tensor:
        assert self._head
        return self._place.shards.join(self._head(normed), self.config.vocabulary)

    def _hand_out(self, x: Tensor, layer: int, first_row: int) -> None:
        for tapped, states in self._taps:
            if tapped == layer:
                self._ops.copy(x, to=states[first_row : first_row + x.shape[0]])
