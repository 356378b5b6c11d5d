import dataclasses
import itertools
from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.clip.layout import ClipLayout, SiglipLayout, TwoTowerLayout
from mirada.families.clip.text import TextTower
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.patches import Patches
from mirada.layers.tower import Block, Tower
from mirada.layers.vision import PatchEmbedding
from mirada.ops.interface import Projection

Rows = Generator[None, None, Tensor]


class TwoTowers(Model):
    _text: TextTower
    _project_text: Linear

    def __init__(self, loader: Loader, layout: TwoTowerLayout) -> None:
        vision, config = loader.at("vision_model"), layout.vision
        loader.skip("logit_scale", "logit_bias", "vision_model.embeddings.position_ids")
        self._ops, self._config, self._rows = loader.ops, config, layout.image_tokens
        self._embed = PatchEmbedding(vision, "embeddings.patch_embedding", config, bias=not layout.class_tokens)
        self._places = vision.constant("embeddings.position_embedding.weight", self._rows, config.width)
        self._norm = Norm(vision.at("post_layernorm"), config.width, config.eps, centred=True)
        self._scale = (config.width // config.heads) ** -0.5

    def rows_of(self, unit: Unit) -> int:
        return 1

    def encode(self, units: Sequence[Unit]) -> Encoding:
        outputs: dict[Unit, Tensor] = {}
        if texts := [unit for unit in units if unit.is_text]:
            outputs |= zip(texts, self._project_text((yield from self._text(texts))), strict=True)
        if images := [unit for unit in units if not unit.is_text]:
            starts = self._ops.upload(torch.arange(len(images) + 1, dtype=torch.int32) * self._rows)
            outputs |= zip(images, (yield from self._see(images, Patches(starts, starts, None))), strict=True)
        return Encoded(torch.stack([outputs[unit] for unit in units]))

    def _see(self, units: Sequence[Unit], patches: Patches) -> Rows:
        raise NotImplementedError

    def _first_rows(self, x: Tensor) -> Tensor:
        """Of each image."""
        return x[:: self._rows].contiguous()


class Clip(TwoTowers):
    def __init__(self, loader: Loader, layout: ClipLayout) -> None:
        super().__init__(loader, layout)
        vision, config = loader.at("vision_model"), layout.vision
        self._text = TextTower(loader.at("text_model"), layout, causal=True)
        self._project_text = Linear.load(loader, "text_projection", layout.dimensions, layout.text.width, bias=False)
        self._class_token = vision.constant("embeddings.class_embedding", config.width)
        self._first_norm = Norm(vision.at("pre_layrnorm"), config.width, config.eps, centred=True)
        layers, last = vision.at("encoder.layers"), config.layers - 1
        self._tower = Tower(layers, dataclasses.replace(config, layers=last)) if last else None
        self._last_block = Block(layers.with_role("tower").at(str(last)), config)
        self._project = Linear.load(loader, "visual_projection", layout.dimensions, config.width, bias=False)

    def _see(self, units: Sequence[Unit], patches: Patches) -> Rows:
        ops, x = self._ops, self._places.repeat(len(units), 1, 1)
        x[:, 0] += self._class_token
        x[:, 1:] += self._embed(units).unflatten(0, (len(units), -1))
        x = self._first_norm(x.flatten(0, 1))
        if self._tower:
            [x] = yield from self._tower.run(x, patches, lambda state: state)
        # Only the class token's row is needed after the last attention.
        queries, keys, values = self._last_block.heads(ops, x)
        attended = ops.attention(queries, keys, values, patches.unit_starts, self._scale)
        return self._project(self._norm(self._last_block.finish(ops, self._first_rows(x), self._first_rows(attended))))


class Siglip(TwoTowers):
    def __init__(self, loader: Loader, layout: SiglipLayout) -> None:
        super().__init__(loader, layout)
        text, head, config = loader.at("text_model"), loader.at("vision_model.head"), layout.vision
        self._text = TextTower(text, layout, causal=False)
        self._project_text = Linear.load(text, "head", layout.dimensions, layout.text.width, bias=True)
        self._tower = Tower(loader.at("vision_model.encoder.layers"), config)
        width, sizes = config.width, [config.width, 2 * config.width]
        weights = head.tensor("attention.in_proj_weight", 3 * width, width).split(sizes)
        biases = head.tensor("attention.in_proj_bias", 3 * width).split(sizes)
        query, pair = itertools.starmap(Projection, zip(weights, biases, strict=True))
        probe = head.tensor("probe", 1, 1, width).flatten().float()
        self._query = loader.ops.constant(query.weight.float() @ probe + biases[0]).view(1, config.heads, -1)
        self._keys_and_values = Linear(loader.ops, [pair])
        self._out = Linear.load(head, "attention.out_proj", width, width, bias=True)
        self._head_norm = Norm(head.at("layernorm"), width, config.eps, centred=True)
        self._mlp = Mlp(head.at("mlp"), config.mlp, width)

    def _see(self, units: Sequence[Unit], patches: Patches) -> Rows:
        x = self._embed(units, add_to=self._places.repeat(len(units), 1))
        [x] = yield from self._tower.run(x, patches, self._norm)
        # One learnt query pools the patches. Attention takes a query for each row, so all rows ask the same.
        keys, values = self._keys_and_values(x).view(len(x), 2, self._config.heads, -1).unbind(1)
        attended = self._ops.attention(self._query.repeat(len(x), 1, 1), keys, values, patches.unit_starts, self._scale)
        pooled = self._out(self._first_rows(attended).flatten(1))
        return self._mlp(self._head_norm(pooled), add_to=pooled)
