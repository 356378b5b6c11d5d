"""An EAGLE3 draft head: one decoder layer that reads a token's embedding beside a state."""

import dataclasses

import torch
from torch import Tensor

from mirada.core.errors import CheckpointError
from mirada.layers.basic import Linear, Mlp, Norm, Rotary
from mirada.layers.config import HeadConfig
from mirada.layers.decoder import Attention, Decoder
from mirada.layers.loader import Loader
from mirada.ops.interface import Batch, Cache


class DraftHead:
    def __init__(self, loader: Loader, config: HeadConfig, target: Decoder) -> None:
        self.config, self.target, self._ops = config, target, loader.ops
        width, eps, tapped = config.layer.width, config.layer.eps, len(config.taps) * config.layer.width
        self._tap_norm = Norm(loader.at("input_norm"), tapped, eps) if config.norm_before_fc else None
        self._fc = Linear.load(loader, "fc", width, tapped, bias=False)
        layer = loader.with_role("decoder").at("midlayer", "layers.0")
        names = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        self._embedding_norm, self._state_norm, self._mlp_norm = (Norm(layer.at(name), width, eps) for name in names)
        shape = dataclasses.replace(config.layer, qk_norm=layer.has("self_attn.q_norm.weight"))
        self._attention = Attention(layer.at("self_attn"), shape, 0, inputs=2 * width)
        self._rotary, self._mlp = Rotary(loader.ops, shape.rotary), Mlp(layer.at("mlp"), shape.mlp, width)
        self._norm = Norm(loader.at("norm"), width, eps)
        self._output = Linear.load(loader.with_role("vocabulary"), "lm_head", config.vocabulary, width, bias=False)
        self.cache_kind = self._attention.cache_kind

        ids = torch.arange(config.vocabulary)
        if loader.has("d2t") or config.vocabulary != shape.vocabulary:
            ids += loader.weights.read_integers("d2t", (config.vocabulary,))
        if ids.min() < 0 or ids.max() >= shape.vocabulary:
            raise CheckpointError(f"the head's d2t names a token outside the vocabulary of {shape.vocabulary}")
        self.token_ids: list[int] = ids.tolist()
        """The decoder's id for each of its outputs."""
        for name in ("t2d", "embed_tokens.weight"):  # d2t says the same, and the embedding is the decoder's
            loader.weights.skip(name)

    def state_of(self, tapped: Tensor) -> Tensor:
        """[rows, taps * width] -> [rows, width]"""
        return self._fc(self._tap_norm(tapped) if self._tap_norm else tapped)

    def store(self, embedded: Tensor, state: Tensor, cache: Cache, batch: Batch) -> None:
        """Only as much as later rows need of these."""
        joined = self._ops.join(self._embedding_norm(embedded), self._state_norm(state))
        self._attention.store(joined, self._rotary.table(batch.positions), cache, batch)

    def __call__(self, embedded: Tensor, state: Tensor, cache: Cache, batch: Batch) -> Tensor:
        """Logits. `state` becomes the one for the next draft."""
        normed = self._state_norm(state)
        joined = self._ops.join(self._embedding_norm(embedded), normed)
        attended = self._attention(joined, self._rotary.table(batch.positions), cache, batch)
        x = self._ops.copy(normed, to=state) if self.config.norm_before_residual else state
        x = self._mlp(self._ops.add_and_norm(attended, self._attention.out.matrix, x, self._mlp_norm.weights), x)
        return self._output(self._norm(x))
