from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.glm4v.layout import Glm4vLayout
from mirada.families.qwen2_vl.model import DECODER_NAMES, TOWER_NAMES
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.vision import PatchEmbedding, PositionTable, VisionTower


class Glm4v(Model):
    def __init__(self, loader: Loader, layout: Glm4vLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        if layout.has_draft_layer:
            loader.at(*DECODER_NAMES).skip(f"layers.{layout.decoder.layers}")
        visual, vision, self._ops = loader.at(*TOWER_NAMES), layout.vision, loader.ops
        self._embed = PatchEmbedding(visual, "patch_embed.proj", vision, bias=True)
        self._norm = Norm(visual.at("post_conv_layernorm"), vision.width, vision.eps)
        table = visual.tensor("embeddings.position_embedding.weight", layout.table_size, vision.width)
        self._positions = PositionTable(loader.ops, table, vision.patch.merge, "bicubic", align_corners=False)
        self._tower = VisionTower(visual.at("blocks"), vision)
        self._merger = _Merger(visual, layout)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        grids = [self._embed.grid(unit) for unit in units]
        x = self._ops.add(self._positions(grids), to=self._norm(self._embed(units)))
        [embeddings] = yield from self._tower.run(x, self._tower.arrange(grids), self._merger)
        return Encoded(embeddings)


class _Merger:
    """A convolution over each square of patches, and then a gated MLP."""

    def __init__(self, visual: Loader, layout: Glm4vLayout) -> None:
        vision, width, merge = layout.vision, layout.decoder.width, layout.vision.patch.merge
        self._square = merge**2
        self._norm = Norm(visual.at("post_layernorm"), vision.width, vision.eps)
        self._convolve = Linear.load(visual, "downsample", width, vision.width, merge, merge, bias=True)
        self._project = Linear.load(visual, "merger.proj", width, width, bias=False)
        self._inner_norm = Norm(visual.at("merger.post_projection_norm"), width, 1e-5, centred=True)
        self._mlp = Mlp(visual.at("merger"), layout.merger, width)

    def __call__(self, x: Tensor) -> Tensor:
        squares = self._norm(x).unflatten(0, (-1, self._square)).transpose(1, 2).flatten(1)
        return self._mlp(F.gelu(self._inner_norm(self._project(self._convolve(squares)))))
