"""A head for multi-token prediction, as Qwen3.5 ships it: one more layer, on the decoder's own embedding and output."""

import dataclasses

from torch import Tensor

from mirada.layers.basic import Linear, Norm
from mirada.layers.config import AttentionConfig, DecoderConfig
from mirada.layers.decoder import Decoder
from mirada.layers.drafts.base import DraftHead
from mirada.layers.layer import DecoderLayer, LayerInputs
from mirada.layers.loader import Loader
from mirada.layers.mixers.attention import SelfAttention
from mirada.ops.interface import Batch, Cache


def mtp_taps(target: DecoderConfig) -> tuple[int]:
    return (len(target.layers),)


class MtpHead(DraftHead):
    def __init__(self, loader: Loader, target: Decoder) -> None:
        attending = next(layer for layer in target.config.layers if isinstance(layer.mixers[0], AttentionConfig))
        config = dataclasses.replace(target.config, layers=(attending,))
        super().__init__(loader.ops, config, target, mtp_taps(target.config))
        loader = loader.with_norm_offset(config.norm_offset)

        def norm(name: str) -> Norm:
            return Norm(loader.at(name), config.width, config.eps)

        self._embedding_norm = norm("pre_fc_norm_embedding")
        self._state_norm = norm("pre_fc_norm_hidden")
        self._fc = Linear.load(loader.with_role("decoder"), "fc", config.width, 2 * config.width, bias=False)
        self._layer = DecoderLayer(loader.with_role("decoder").at("layers.0"), config, 0)
        self._attention_norm = norm("layers.0.input_layernorm")
        self._norm = norm("norm")

        [attention] = self._layer.mixers
        assert isinstance(attention, SelfAttention)
        self._attention = attention
        self.cache_kind = attention.cache_kind
        self.token_ids = range(config.vocabulary)

    def state_of(self, tapped: Tensor) -> Tensor:
        return self.target.final_state(tapped)

    def store(self, embedded: Tensor, state: Tensor, cache: Cache, batch: Batch) -> None:
        normed = self._attention_norm(self._combine(embedded, state))
        self._attention.prepare(normed, self._attention_inputs(cache, batch))

    def __call__(self, embedded: Tensor, state: Tensor, cache: Cache, batch: Batch) -> Tensor:
        x = self._combine(embedded, state)
        for _ in self._layer(x, LayerInputs({self._attention: self._attention_inputs(cache, batch)}, None)):
            pass
        return self.target.head(self._ops.copy(self._norm(x), to=state))

    def _combine(self, embedded: Tensor, state: Tensor) -> Tensor:
        return self._fc(self._ops.join(self._embedding_norm(embedded), self._state_norm(state)))
