"""A model's own head for multi-token prediction: one more layer, on the decoder's embedding and output."""

import dataclasses

from torch import Tensor

from mirada.layers.basic import Linear, Norm
from mirada.layers.config import AttentionConfig, DecoderConfig
from mirada.layers.decoder import Decoder
from mirada.layers.drafts.base import DraftHead
from mirada.layers.drafts.mtp_config import MtpConfig
from mirada.layers.layer import DecoderLayer, LayerInputs
from mirada.layers.loader import Loader
from mirada.layers.mixers.attention import SelfAttention
from mirada.ops.interface import Batch, Cache


def mtp_taps(target: DecoderConfig) -> tuple[int]:
    return (len(target.layers),)


class MtpHead(DraftHead):
    def __init__(self, loader: Loader, target: Decoder, head: MtpConfig) -> None:
        """`loader` reads under the head's prefix."""
        attending = next(layer for layer in target.config.layers if isinstance(layer.mixers[0], AttentionConfig))
        config = dataclasses.replace(target.config, layers=(attending,))
        super().__init__(loader.ops, config, target, mtp_taps(target.config))
        self._head = head
        loader = loader.with_norm_offset(config.norm_offset).with_role("decoder")
        loader.skip(*head.copies)

        def norm(name: str) -> Norm:
            return Norm(loader.at(name), config.width, config.eps)

        self._embedding_norm = norm(head.embedding_norm)
        self._state_norm = norm(head.state_norm)
        self._fc = Linear.load(loader, head.projection, config.width, 2 * config.width, bias=False)
        layer = loader.within(head.layer)
        self._layer = DecoderLayer(layer, config, 0)
        self._attention_norm = Norm(layer.at("input_layernorm"), config.width, config.eps)
        self._norm = norm(head.final_norm)

        [attention] = self._layer.mixers
        assert isinstance(attention, SelfAttention)
        self._attention = attention
        self.cache_kind = attention.cache_kind
        self.token_ids = range(config.vocabulary)

    def state_of(self, tapped: Tensor) -> Tensor:
        return self.target.final_state(tapped)

    def store(self, embedded: Tensor, state: Tensor, cache: Cache, batch: Batch) -> None:
        normed = self._attention_norm(self._combine(embedded, state, batch))
        self._attention.prepare(normed, self._attention_inputs(cache, batch))

    def __call__(self, embedded: Tensor, state: Tensor, cache: Cache, batch: Batch) -> Tensor:
        x = self._combine(embedded, state, batch)
        for _ in self._layer(x, LayerInputs({self._attention: self._attention_inputs(cache, batch)}, None)):
            pass
        normed = self._norm(x)
        self._ops.copy(normed if self._head.hands_on_normed_state else x, to=state)
        return self.target.head(normed)

    def _combine(self, embedded: Tensor, state: Tensor, batch: Batch) -> Tensor:
        normed = self._embedding_norm(embedded)
        if self._head.blanks_first_embedding:
            self._ops.in_place(_blank_first, normed, batch.positions)
        return self._fc(self._ops.join(normed, self._state_norm(state)))


def _blank_first(x: Tensor, positions: Tensor) -> None:
    """[rows, width], [axes, rows]"""
    x.masked_fill_((positions[0] == 0)[:, None], 0)
