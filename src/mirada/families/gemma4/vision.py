"""The vision tower: blocks with a norm on each side of attention and of the MLP, then an average over 3 x 3 patches."""

import functools
import math
from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from mirada.core.media import Unit
from mirada.families.gemma4.clamped import ClampedLinear
from mirada.families.gemma4.config import PictureTowerConfig
from mirada.families.gemma4.embedder import AxialPositions, MediaEmbedder
from mirada.layers.basic import Norm
from mirada.layers.config import TowerConfig
from mirada.layers.loader import Loader
from mirada.layers.towers.vision import PatchEmbedding, VisionTower
from mirada.ops.interface import NormWeights


class PictureEncoder:
    def __init__(self, loader: Loader, config: PictureTowerConfig, outputs: int) -> None:
        self._ops = loader.ops
        tower = config.tower
        width = tower.width
        vision = loader.at("model.vision_tower")
        self._embed = PatchEmbedding(vision, "patch_embedder.input_proj", tower, bias=False, channels_last=True)
        tables = vision.tensor("patch_embedder.position_embedding_table", 2, config.positions, width)
        self._positions = AxialPositions(loader.ops, tables, tower.patch.merge)
        block = functools.partial(PictureBlock, clamped=config.clamped)
        self._tower = VisionTower(vision.at("encoder.layers"), tower, block)
        self._token_patches = tower.patch.merge**2

        # The reference multiplies the averages by the root of the width, which can overflow float16. Here that factor
        # goes into what follows: the standardisation if there is one, or else the epsilon of the norm.
        self._standardisation: tuple[Tensor, Tensor] | None = None
        eps = tower.eps / width
        if config.standardised:
            offsets = vision.tensor("std_bias", width).float() / -math.sqrt(width)
            gains = vision.tensor("std_scale", width).float() * math.sqrt(width)
            self._standardisation = loader.ops.constant(offsets), loader.ops.constant(gains)
            eps = tower.eps
        self._embedder = MediaEmbedder(loader.at("model.embed_vision"), outputs, width, eps)

    def __call__(self, units: Sequence[Unit]) -> Generator[None, None, Tensor]:
        """[tokens, outputs]"""
        grids = [self._embed.grid(unit) for unit in units]
        x = self._embed(units, add_to=self._positions(grids))
        [embeddings] = yield from self._tower.run(x, self._tower.arrange(grids), self._pool)
        return embeddings

    def _pool(self, x: Tensor) -> Tensor:
        """[patches, width] -> [tokens, outputs]"""
        tokens = self._ops.average_rows(x, self._token_patches)
        if self._standardisation:
            offsets, gains = self._standardisation
            self._ops.add(offsets.repeat(len(tokens), 1), to=tokens)
            self._ops.multiply(tokens, gains)
        return self._embedder(tokens)


class PictureBlock:
    def __init__(self, loader: Loader, config: TowerConfig, clamped: bool) -> None:
        self._ops = loader.ops
        self._activation = config.mlp.activation
        width = config.width
        hidden = config.mlp.hidden
        self._before_attention, self._before_mlp = (Norm(loader.at(name), width, config.eps) for name in config.norms)
        self._after_attention = Norm(loader.at("post_attention_layernorm"), width, config.eps)
        self._after_mlp = Norm(loader.at("post_feedforward_layernorm"), width, config.eps)
        self._attention = PictureAttention(loader.at("self_attn"), config, clamped)
        self._gate = ClampedLinear(loader.at("mlp.gate_proj"), hidden, width, clamped)
        self._up = ClampedLinear(loader.at("mlp.up_proj"), hidden, width, clamped)
        self._down = ClampedLinear(loader.at("mlp.down_proj"), width, hidden, clamped)

    def __call__(self, x: Tensor, starts: Tensor, rotary: Tensor | None) -> Tensor:
        """[patches, width] -> the same, in place."""
        attended = self._attention(self._before_attention(x), starts, rotary)
        self._ops.add_norm(attended, self._after_attention.weights, to=x)
        normed = self._before_mlp(x)
        hidden = self._gate(normed, self._activation, multiply_into=self._up(normed))
        return self._ops.add_norm(self._down(hidden), self._after_mlp.weights, to=x)


class PictureAttention:
    """Queries, keys and values are all normalised, and the scores are not scaled."""

    def __init__(self, loader: Loader, config: TowerConfig, clamped: bool) -> None:
        ops = self._ops = loader.ops
        width = config.width
        self._head_dim = head_dim = width // config.heads
        # The reference turns each half of a head on its own. With the two middle quarters of queries and keys
        # swapped, that is one turn of the whole head, and no score changes.
        channels = torch.arange(head_dim).view(2, 2, -1).transpose(0, 1).flatten()
        order = torch.arange(width).view(-1, head_dim)[:, channels].flatten()
        queries, keys, values = (loader.at(name) for name in config.qkv)
        self._projections = (
            ClampedLinear(queries, width, width, clamped, order),
            ClampedLinear(keys, width, width, clamped, order),
            ClampedLinear(values, width, width, clamped),
        )
        gains = (
            loader.tensor("q_norm.weight", head_dim)[channels],
            loader.tensor("k_norm.weight", head_dim)[channels],
            torch.ones(head_dim),
        )
        self._norms = [NormWeights(ops.constant(gain), None, config.eps) for gain in gains]
        self._out = ClampedLinear(loader.with_role("tower_out").at(config.output), width, width, clamped)

    def __call__(self, x: Tensor, starts: Tensor, rotary: Tensor | None) -> Tensor:
        """[patches, width] -> the same."""
        heads = (project(x).unflatten(1, (-1, self._head_dim)) for project in self._projections)
        qkv = [self._ops.norm(part, *norm) for part, norm in zip(heads, self._norms, strict=True)]
        return self._out(self._ops.rotary_attention(qkv, rotary, starts, scale=1.0).flatten(1))
