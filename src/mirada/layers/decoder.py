"""The decoder of every family: an embedding, the layers that the family supplies, and a head.

What all models need is here, once: the layers of a pipeline stage, the wiring of caches and rotary tables, and taps.
A pass is recorded for replay, so it computes with `Ops` and views alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mirada.layers.adapters.slots import AdapterSlots
from mirada.layers.basic import Norm, Rotary
from mirada.layers.config import CrossAttentionConfig, DecoderConfig, RotaryConfig
from mirada.layers.experts import pool_table
from mirada.layers.layer import DecoderLayer, Layer, LayerInputs
from mirada.layers.loader import Loader
from mirada.layers.mixers.alignment import AlignmentTaps, aligning_mixers
from mirada.layers.mixers.base import Mixer, MixerInputs
from mirada.layers.stages import layers_by_stage
from mirada.layers.stream import ResidualStream
from mirada.layers.vocabulary import EmbeddingAndHead
from mirada.ops.interface import Batch, Cache
from mirada.ops.place import Pausable
from mirada.scheduler.caches.base import CacheKind


class _Wiring(NamedTuple):
    mixer: Mixer
    cache_index: int
    rotary: Rotary | None


class Decoder:
    def __init__(
        self,
        loader: Loader,
        config: DecoderConfig,
        *body: str,
        layer: Callable[[Loader, DecoderConfig, int], Layer] = DecoderLayer,
        stream: ResidualStream | None = None,
    ) -> None:
        """`body` is the name, in each of its spellings, that the layers are under. The head is beside it."""
        outer = loader.for_decoder().with_norm_offset(config.norm_offset)
        inner = outer.with_role("decoder").at(*body)
        self.config = config
        self.adapters = outer.adapters or AdapterSlots(outer.ops)
        self._ops = outer.ops
        self._place = outer.place
        self._stream = stream or ResidualStream(config.width)
        self._vocabulary = EmbeddingAndHead(inner, outer, config)

        stages = self._place.stages
        own = layers_by_stage(config, stages.count)[stages.index]
        self._layers = {index: layer(inner.at(f"layers.{index}"), config, index) for index in own}
        inner.skip(*(f"layers.{index}" for index in range(len(config.layers)) if index not in own))
        self._norm = Norm(inner.at(config.final_norm_name), config.width, config.eps, config.centred)

        self.cache_kinds: list[CacheKind] = []
        """One for each of the `caches` that a pass takes. A mixer that reads another's cache adds none."""
        self._rotaries: dict[RotaryConfig, Rotary] = {}
        self._wirings: list[_Wiring] = []
        self._wire_mixers()

        self.pools = {name: pool for one in self._layers.values() for name, pool in one.pools.items()}
        self._pool_table = None
        if config.experts and config.experts.second_pool:
            self._pool_table = pool_table(self._ops, config.experts, config.vocabulary)

        self._tail = config.tail
        self._has_tail = bool(self._tail) and self._place.is_last and config.experts is None

        self.tapped: Tensor | None = None
        self._taps: list[tuple[int, Tensor]] = []

    def _wire_mixers(self) -> None:
        """Finds each mixer's cache and rotary. Mixers with the same rotary share its table."""
        first_cache_of: dict[int, int] = {}
        for index, layer in self._layers.items():
            for mixer in layer.mixers:
                if mixer.config.shares_cache_of is None:
                    cache_index = len(self.cache_kinds)
                    self.cache_kinds.append(mixer.cache_kind)
                else:
                    cache_index = first_cache_of[mixer.config.shares_cache_of]
                first_cache_of.setdefault(index, cache_index)
                rotary = mixer.config.rotary
                if rotary and rotary not in self._rotaries:
                    self._rotaries[rotary] = Rotary(self._ops, rotary)
                self._wirings.append(_Wiring(mixer, cache_index, self._rotaries[rotary] if rotary else None))

    @property
    def takes_draft_head(self) -> bool:
        """A head reads plain states, and keeps its keys and values in the blocks of a text-only sequence."""
        has_context = any(isinstance(mixer, CrossAttentionConfig) for mixer in self.config.mixers)
        return self._stream.width == self.config.width and not has_context

    @property
    def can_skip_tail(self) -> bool:
        """The tail stores nothing, so a row that gives no logits can leave it out. But taps want every row, and experts
        may have to work for other replicas."""
        return self._has_tail and not self._taps

    def tap(self, layers: Sequence[int], rows: int) -> Tensor:
        """[rows, layers * width], where every later pass leaves the inputs of those layers.

        It must be called before any pass is recorded.
        """
        self.tapped = self._ops.constant(torch.zeros(rows, len(layers) * self.config.width))
        self._taps = list(zip(layers, self.tapped.split(self.config.width, dim=1), strict=True))
        return self.tapped

    def tap_alignment(self, rows: int) -> AlignmentTaps | None:
        """Like `tap`, for the alignment heads, if the model has any."""
        if not aligning_mixers(self.config):
            return None
        mixers = {index: list(layer.mixers) for index, layer in self._layers.items()}
        return AlignmentTaps(self._ops, self._place, self.config, mixers, rows)

    def store_context(self, encoded: Tensor, caches: Sequence[Cache], batch: Batch) -> None:
        """Writes the keys and values of the encoder's output, [context rows, width], to the batch's slots."""
        for mixer, cache_index, _ in self._wirings:
            mixer.store_context(encoded, caches[cache_index], batch)

    def embed(self, token_ids: Tensor) -> Tensor:
        """[rows] -> [rows, the stream's width]. It is all zeros on a stage that needs no embeddings."""
        if not self._vocabulary.has_embedding:
            return self._ops.zeros(len(token_ids), self._stream.width)
        return self._stream.from_embeddings(self._vocabulary.embed(token_ids), token_ids)

    def __call__(
        self, x: Tensor, caches: Sequence[Cache], batch: Batch, additions: Sequence[Tensor] = (), tail: bool = True
    ) -> Tensor:
        """`run`, without pauses. It returns x."""
        for _ in self.run(x, caches, batch, additions, tail=tail):
            pass
        return x

    def through_tail(self, x: Tensor, caches: Sequence[Cache], batch: Batch) -> Tensor:
        """Completes, in place, some rows of a pass that left the tail out. `batch` describes just those rows."""
        inputs = self._layer_inputs(caches, batch)
        for index in self._tail:
            for _ in self._layers[index](x, inputs):
                pass
        return x

    def run(
        self,
        x: Tensor,
        caches: Sequence[Cache],
        batch: Batch,
        additions: Sequence[Tensor] = (),
        first_row: int = 0,
        tail: bool = True,
    ) -> Pausable[None]:
        """Takes x, [rows, the stream's width], through this stage's layers in place.

        Its rows are those of the step from `first_row` on. `additions` have its shape, and are added after the model's
        first layers, one each. Without `tail`, the pass ends before `DecoderConfig.tail`.
        """
        if self._place.is_first:
            self._stream.before_layers(x, batch)
        inputs = self._layer_inputs(caches, batch)
        for index, layer in self._layers.items():
            if not tail and index in self._tail:
                break
            self._fill_taps(x, index, first_row)
            yield from layer(x, inputs)
            if index < len(additions):
                self._ops.add(additions[index], to=x)
        self._fill_taps(x, len(self.config.layers), first_row)  # A later stage overwrites this one.

    def serve_others(self) -> Pausable[None]:
        """A pass without rows, in which this device's experts work for the other replicas."""
        for pool in self.pools.values():
            yield from pool.serve_others(self.config.width)

    def logits(self, x: Tensor) -> Tensor:
        """Some rows of a pass's result -> [rows, vocabulary]. A stage before the last gives no columns."""
        if not self._place.is_last:
            return x[:, :0]
        return self.head(self.final_state(x))

    def final_state(self, x: Tensor) -> Tensor:
        """Some rows of a pass's result -> [rows, width], as the head takes them."""
        return self._norm(self._stream.after_layers(x))

    def head(self, normed: Tensor) -> Tensor:
        """[rows, width] -> [rows, vocabulary]"""
        return self._vocabulary.logits(normed)

    def _layer_inputs(self, caches: Sequence[Cache], batch: Batch) -> LayerInputs:
        tables = {rotary: rotary.table(batch.positions) for rotary in self._rotaries.values()}
        mixers = {
            mixer: MixerInputs(caches[cache_index], batch.of(mixer.cache_kind), tables[rotary] if rotary else None)
            for mixer, cache_index, rotary in self._wirings
        }
        if self._pool_table is None or batch.token_ids is None:
            return LayerInputs(mixers, None)
        return LayerInputs(mixers, self._ops.embed(self._pool_table, batch.token_ids))

    def _fill_taps(self, x: Tensor, layer: int, first_row: int) -> None:
        for tapped_layer, states in self._taps:
            if tapped_layer == layer:
                self._ops.copy(x, to=states[first_row : first_row + x.shape[0]])
