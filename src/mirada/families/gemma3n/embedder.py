"""Brings a tower's output, and the tokens of its own small vocabulary, to the decoder's width."""

import torch
from torch import Tensor

from mirada.families.gemma3n.config import EmbedderConfig
from mirada.layers.basic import Linear, Norm
from mirada.layers.loader import Loader


class Embedder:
    def __init__(self, loader: Loader, config: EmbedderConfig, outputs: int) -> None:
        loader = loader.at(f"model.{config.name}")
        self._ops = loader.ops
        self._eps = config.eps
        self._norm = Norm(loader.at("soft_embedding_norm"), config.width, config.eps)
        # `tokens` are projected once, and become part of the decoder's table, where no adapter would reach them.
        fixed = loader.without_adapters()
        self._project = Linear.load(fixed, "embedding_projection", outputs, config.width, bias=False)
        self._ones = loader.ops.constant(torch.ones(outputs))
        table = loader.constant("embedding.weight", config.vocabulary, config.width)[: len(config.ids)]
        self.tokens = self._finish(Norm(loader.at("hard_embedding_norm"), config.width, config.eps)(table))
        """[ids, outputs]"""

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, the tower's width] -> [tokens, outputs]"""
        return self._finish(self._norm(x))

    def _finish(self, x: Tensor) -> Tensor:
        return self._ops.norm(self._project(x), self._ones, None, self._eps)
