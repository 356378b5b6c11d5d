"""A tower for texts and one for images, each of which ends in one vector."""

import dataclasses
from collections.abc import Callable, Generator, Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.clip.layout import ClipLayout, SiglipLayout
from mirada.families.clip.text import TextTower
from mirada.families.parts.towers import whole_units
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import VisionConfig
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.towers.patches import Patches
from mirada.layers.towers.tower import Block, Tower
from mirada.layers.towers.vision import PatchEmbedding
from mirada.ops.interface import Projection

Vectors = Generator[None, None, Tensor]
"""Ends in [units, dimensions]."""
EmbedImages = Callable[[Sequence[Unit]], Vectors]

_UNUSED = ("logit_scale", "logit_bias", "vision_model.embeddings.position_ids")


class Clip(Model):
    """An image's vector is the state of a class token, and a text's that of its end token."""

    def __init__(self, loader: Loader, layout: ClipLayout) -> None:
        vision = loader.at("vision_model")
        config = layout.vision
        loader.skip(*_UNUSED)
        self._ops = loader.ops
        self._embed = PatchEmbedding(vision, "embeddings.patch_embedding", config, bias=False)
        self._positions = vision.constant("embeddings.position_embedding.weight", layout.image_tokens, config.width)
        self._last_norm = Norm(vision.at("post_layernorm"), config.width, config.eps, centred=True)
        self._text = TextTower(loader.at("text_model"), layout, causal=True)
        self._project_text = Linear.load(loader, "text_projection", layout.dimensions, layout.text.width, bias=False)
        self._class_token = vision.constant("embeddings.class_embedding", config.width)
        self._first_norm = Norm(vision.at("pre_layrnorm"), config.width, config.eps, centred=True)
        layers = vision.at("encoder.layers")
        last = config.layers - 1
        self._tower = Tower(layers, dataclasses.replace(config, layers=last)) if last else None
        self._last_block = Block(layers.with_role("tower").at(str(last)), config)
        self._project_image = Linear.load(loader, "visual_projection", layout.dimensions, config.width, bias=False)

    def rows_of(self, unit: Unit) -> int:
        return 1

    def encode(self, units: Sequence[Unit]) -> Encoding:
        return _embed_each(units, self._text, self._project_text, self._embed_images)

    def _embed_images(self, units: Sequence[Unit]) -> Vectors:
        rows = len(self._positions)
        patches = whole_units(self._ops, [rows] * len(units))
        x = self._positions.repeat(len(units), 1, 1)
        x[:, 0] += self._class_token
        x[:, 1:] += self._embed(units).unflatten(0, (len(units), -1))
        x = self._first_norm(x.flatten(0, 1))
        if self._tower:
            [x] = yield from self._tower.run(x, patches, lambda state: state)
        # Only the class token's row is needed after the last attention.
        queries, keys, values = self._last_block.heads(x)
        attended = self._ops.attention(queries, keys, values, patches.unit_starts, queries.shape[2] ** -0.5)
        class_states = self._last_block.finish(x[::rows].contiguous(), attended[::rows].contiguous())
        return self._project_image(self._last_norm(class_states))


class Siglip(Model):
    """An image's vector is pooled from its patches by attention, and a text's is the state of its last place."""

    def __init__(self, loader: Loader, layout: SiglipLayout) -> None:
        vision = loader.at("vision_model")
        text = loader.at("text_model")
        config = layout.vision
        loader.skip(*_UNUSED)
        self._ops = loader.ops
        self._embed = PatchEmbedding(vision, "embeddings.patch_embedding", config, bias=True)
        self._positions = vision.constant("embeddings.position_embedding.weight", layout.image_tokens, config.width)
        self._last_norm = Norm(vision.at("post_layernorm"), config.width, config.eps, centred=True)
        self._text = TextTower(text, layout, causal=False)
        self._project_text = Linear.load(text, "head", layout.dimensions, layout.text.width, bias=True)
        self._tower = Tower(vision.at("encoder.layers"), config)
        self._pool = AttentionPool(vision.at("head"), config)

    def rows_of(self, unit: Unit) -> int:
        return 1

    def encode(self, units: Sequence[Unit]) -> Encoding:
        return _embed_each(units, self._text, self._project_text, self._embed_images)

    def _embed_images(self, units: Sequence[Unit]) -> Vectors:
        rows = len(self._positions)
        patches = whole_units(self._ops, [rows] * len(units))
        x = self._embed(units, add_to=self._positions.repeat(len(units), 1))
        [x] = yield from self._tower.run(x, patches, self._last_norm)
        return self._pool(x, patches, rows)


class AttentionPool:
    """One learnt query attends to an image's patches."""

    def __init__(self, loader: Loader, config: VisionConfig) -> None:
        width = config.width
        self._ops = loader.ops
        query_weight, kv_weight = loader.tensor("attention.in_proj_weight", 3 * width, width).split([width, 2 * width])
        query_bias, kv_bias = loader.tensor("attention.in_proj_bias", 3 * width).split([width, 2 * width])
        probe = loader.tensor("probe", 1, 1, width).flatten().float()
        self._query = loader.ops.constant(query_weight.float() @ probe + query_bias).view(1, config.heads, -1)
        self._keys_and_values = Linear(loader.ops, [Projection(kv_weight, kv_bias)])
        self._out = Linear.load(loader, "attention.out_proj", width, width, bias=True)
        self._norm = Norm(loader.at("layernorm"), width, config.eps, centred=True)
        self._mlp = Mlp(loader.at("mlp"), config.mlp, width)

    def __call__(self, x: Tensor, patches: Patches, rows: int) -> Tensor:
        """[images * rows, width] -> [images, width]"""
        _, heads, head_dim = self._query.shape
        keys, values = self._keys_and_values(x).view(len(x), 2, heads, head_dim).unbind(1)
        # Attention takes a query for each row, so all rows ask the same, and the first answer is kept.
        queries = self._query.repeat(len(x), 1, 1)
        attended = self._ops.attention(queries, keys, values, patches.unit_starts, head_dim**-0.5)
        pooled = self._out(attended[::rows].contiguous().flatten(1))
        return self._mlp(self._norm(pooled), add_to=pooled)


def _embed_each(units: Sequence[Unit], text_tower: TextTower, project_text: Linear, see: EmbedImages) -> Encoding:
    texts = [unit for unit in units if unit.is_text]
    images = [unit for unit in units if not unit.is_text]
    vector_of: dict[Unit, Tensor] = {}
    if texts:
        states = yield from text_tower(texts)
        vector_of.update(zip(texts, project_text(states), strict=True))
    if images:
        vectors = yield from see(images)
        vector_of.update(zip(images, vectors, strict=True))
    return Encoded(torch.stack([vector_of[unit] for unit in units]))
