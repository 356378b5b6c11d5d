"""An EAGLE3 draft head: one decoder layer that reads a token's embedding beside a state."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from mirada.core.errors import CheckpointError
from mirada.layers.attention import Attention
from mirada.layers.basic import Linear, Mlp, Norm, Rotary
from mirada.layers.decoder import Decoder
from mirada.layers.eagle_config import HeadConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Batch, Cache


class DraftHead:
    def __init__(self, loader: Loader, config: HeadConfig, target: Decoder) -> None:
        self.config, self.target, self._ops = config, target, loader.ops
        width, eps, tapped = config.layer.width, config.layer.eps, config.tapped_width
        body = loader.at("model") if loader.has("model.fc.weight") else loader
        self._tap_norm = Norm(body.at("input_norm"), tapped, eps) if config.norm_before_fc else None
        normed_taps = range(len(config.taps) if config.norm_each_tap else 0)
        self._part_norms = [Norm(body.at(f"fc_norm.{n}"), config.target_width, eps) for n in normed_taps]
        self._fc = Linear.load(body, "fc", width, tapped, bias=False)
        layer = body.with_role("decoder").at("midlayer", "layers.0")
        names = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        self._embedding_norm, self._state_norm, self._mlp_norm = (Norm(layer.at(name), width, eps) for name in names)
        shape = dataclasses.replace(config.layer, qk_norm=layer.has("self_attn.q_norm.weight"))
        self._attention = Attention(layer.at("self_attn"), shape, 0, inputs=2 * width)
        self._rotary, self._mlp = Rotary(loader.ops, shape.rotary), Mlp(layer.at("mlp"), shape.mlp, width)
        self._norm = Norm(body.at("norm"), width, eps)
        self.cache_kind = self._attention.cache_kind

        self.shares_embedding, self._embedding = width == config.target_width, None
        if not self.shares_embedding:
            self._embedding = Linear.load(
                body.with_role("vocabulary"), "embed_tokens", shape.vocabulary, width, bias=False
            )
        self._output: Callable[[Tensor], Tensor]
        if self.shares_embedding and config.vocabulary == shape.vocabulary and not loader.has("lm_head.weight"):
            self._output = target.head
        else:
            self._output = Linear.load(loader.with_role("vocabulary"), "lm_head", config.vocabulary, width, bias=False)
        ids = torch.arange(config.vocabulary)
        maps = body if body.has("d2t") else loader
        if maps.has("d2t") or config.vocabulary != shape.vocabulary:
            ids += loader.weights.read_integers(f"{maps.prefix}d2t", (config.vocabulary,))
        if ids.min() < 0 or ids.max() >= shape.vocabulary:
            raise CheckpointError(f"the head's d2t names a token outside the vocabulary of {shape.vocabulary}")
        self.token_ids: list[int] = ids.tolist()
        """The decoder's id for each of its outputs."""
        maps.skip("t2d")  # d2t says the same
        body.skip("embed_tokens")

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._ops.embed(self._embedding.matrix, token_ids) if self._embedding else self.target.embed(token_ids)

    def state_of(self, tapped: Tensor) -> Tensor:
        """[rows, tapped width] -> [rows, width]"""
        x = self._tap_norm(tapped) if self._tap_norm else tapped
        if self._part_norms:
            parts = zip(self._part_norms, x.split(self.config.target_width, dim=1), strict=True)
            x = functools.reduce(self._ops.join, [norm(part) for norm, part in parts])
        return self._fc(x)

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
        x = self._norm(x)
        return self._output(self._ops.copy(x, to=state) if self.config.norm_output else x)
