"""NaViT's tower, and the projector that makes each square of its patches a token."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.parts.names import TOWER_NAMES
from mirada.families.parts.vision.navit_config import NavitConfig
from mirada.layers.basic import Norm
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding
from mirada.layers.towers.vision import Merger, PatchEmbedding, PositionTable, VisionTower

_PROJECTOR_NAMES = ("mlp_AR", "model.mlp_AR", "model.mm_projector", "model.projector")


class NavitEncoder:
    def __init__(self, loader: Loader, navit: NavitConfig, outputs: int, merge_first: bool) -> None:
        """With `merge_first` the projector's norm is over a square of patches, and otherwise over each patch."""
        siglip = loader.at(*TOWER_NAMES).at("vision_model")
        config = navit.tower
        siglip.skip("head", "embeddings.packing_position_embedding")
        self._embed = PatchEmbedding(siglip, "embeddings.patch_embedding", config, bias=True)
        table = siglip.tensor("embeddings.position_embedding.weight", navit.table_size, config.width)
        self._positions = PositionTable(loader.ops, table, config.patch.merge, "bilinear", align_corners=False)
        self._tower = VisionTower(siglip.at("encoder.layers"), config)
        self._norm = Norm(siglip.at("post_layernorm"), config.width, config.eps, centred=True)
        self._merger = Merger(
            loader.at(*_PROJECTOR_NAMES),
            dataclasses.replace(config, eps=1e-5),
            outputs,
            ("pre_norm", "linear_1", "linear_2"),
            merge_first,
        )

    def __call__(self, units: Sequence[Unit]) -> Encoding:
        grids = [self._embed.grid(unit) for unit in units]
        x = self._embed(units, add_to=self._positions(grids))
        [embeddings] = yield from self._tower.run(x, self._tower.arrange(grids), self._project)
        return Encoded(embeddings)

    def _project(self, x: Tensor) -> Tensor:
        """[patches, the tower's width] -> [tokens, outputs]"""
        return self._merger(self._norm(x))
