"""An EAGLE3 draft head: one decoder layer that reads a token's embedding beside a state."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from mirada.core.errors import CheckpointError
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.decoder import Decoder
from mirada.layers.drafts.base import DraftHead
from mirada.layers.drafts.eagle_config import HeadConfig
from mirada.layers.loader import Loader
from mirada.layers.mixers.attention import SelfAttention
from mirada.ops.interface import Batch, Cache


class EagleHead(DraftHead):
    def __init__(self, loader: Loader, config: HeadConfig, target: Decoder) -> None:
        super().__init__(loader.ops, config.layer, target, config.taps)
        self.config = config
        width = config.layer.width
        eps = config.layer.eps
        body = loader.at("model") if loader.has("model.fc.weight") else loader

        self._tap_norm = Norm(body.at("input_norm"), config.tapped_width, eps) if config.norm_before_fc else None
        self._part_norms = []
        if config.norm_each_tap:
            self._part_norms = [
                Norm(body.at(f"fc_norm.{n}"), config.target_width, eps) for n in range(len(config.taps))
            ]
        self._fc = Linear.load(body, "fc", width, config.tapped_width, bias=False)

        layer = body.with_role("decoder").at("midlayer", "layers.0")
        self._embedding_norm = Norm(layer.at("input_layernorm"), width, eps)
        self._state_norm = Norm(layer.at("hidden_norm"), width, eps)
        attention = dataclasses.replace(config.layer.attention, qk_norm=layer.has("self_attn.q_norm.weight"))
        self._attention = SelfAttention(layer.at("self_attn"), attention, width, eps, input_width=2 * width)
        self.cache_kind = self._attention.cache_kind
        self._mlp_norm = Norm(layer.at("post_attention_layernorm"), width, eps)
        self._mlp = Mlp(layer.at("mlp"), config.layer.mlp, width)
        self._norm = Norm(body.at("norm"), width, eps)

        self.shares_embedding = width == config.target_width
        self._embedding = None
        if self.shares_embedding:
            body.skip("embed_tokens")
        else:
            tables = body.with_role("vocabulary")
            self._embedding = Linear.load(tables, "embed_tokens", config.layer.vocabulary, width, bias=False)
        self._output: Callable[[Tensor], Tensor]
        if self.shares_embedding and config.vocabulary == config.layer.vocabulary and not loader.has("lm_head.weight"):
            self._output = target.head
        else:
            self._output = Linear.load(loader.with_role("vocabulary"), "lm_head", config.vocabulary, width, bias=False)
        self.token_ids = _read_token_ids(body if body.has("d2t") else loader, config)

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._embedding is None:
            return super().embed(token_ids)
        return self._ops.embed(self._embedding.matrix, token_ids)

    def state_of(self, tapped: Tensor) -> Tensor:
        x = self._tap_norm(tapped) if self._tap_norm else tapped
        if self._part_norms:
            parts = zip(self._part_norms, x.split(self.config.target_width, dim=1), strict=True)
            x = functools.reduce(self._ops.join, [norm(part) for norm, part in parts])
        return self._fc(x)

    def store(self, embedded: Tensor, state: Tensor, cache: Cache, batch: Batch) -> None:
        joined = self._ops.join(self._embedding_norm(embedded), self._state_norm(state))
        self._attention.prepare(joined, self._attention_inputs(cache, batch))

    def __call__(self, embedded: Tensor, state: Tensor, cache: Cache, batch: Batch) -> Tensor:
        normed_state = self._state_norm(state)
        joined = self._ops.join(self._embedding_norm(embedded), normed_state)
        attended = self._attention(joined, self._attention_inputs(cache, batch))
        if self.config.norm_before_residual:
            self._ops.copy(normed_state, to=state)
        normed = self._ops.add_and_norm(attended, self._attention.output.matrix, state, self._mlp_norm.weights)
        self._mlp(normed, add_to=state)
        normed = self._norm(state)
        if self.config.norm_output:
            self._ops.copy(normed, to=state)
        return self._output(normed)


def _read_token_ids(loader: Loader, config: HeadConfig) -> list[int]:
    """`d2t` holds what to add to each of the head's ids to get the decoder's."""
    vocabulary = config.layer.vocabulary
    ids = torch.arange(config.vocabulary)
    if loader.has("d2t") or config.vocabulary != vocabulary:
        ids += loader.weights.read_integers(f"{loader.prefix}d2t", (config.vocabulary,))
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise CheckpointError(f"the head's d2t names a token outside the vocabulary of {vocabulary}")
    loader.skip("t2d")  # It is the same map, the other way round.
    return ids.tolist()
