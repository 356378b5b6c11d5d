"""SigLIP, an average over squares of its patches, and a projection, before Gemma 3's decoder."""

from collections.abc import Sequence

from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.gemma3.decoder import load_decoder
from mirada.families.gemma3.layout import Gemma3Layout
from mirada.layers.basic import Linear, Norm
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.towers.patches import in_merge_order
from mirada.layers.towers.vision import PatchEmbedding, VisionTower


class Gemma3(Model):
    def __init__(self, loader: Loader, layout: Gemma3Layout) -> None:
        self._ops = loader.ops
        self.decoder = load_decoder(loader, layout.decoder)
        config = layout.vision
        tower = loader.at("model.vision_tower", "vision_tower")
        siglip = tower.at("vision_model") if tower.has("vision_model.post_layernorm.weight") else tower
        siglip.skip("head")
        self._embed = PatchEmbedding(siglip, "embeddings.patch_embedding", config, bias=True)
        side = layout.side // config.patch.size
        table = siglip.tensor("embeddings.position_embedding.weight", side**2, config.width)
        self._positions = loader.ops.constant(in_merge_order(table.view(side, side, -1), config.patch.merge))
        self._tower = VisionTower(siglip.at("encoder.layers"), config)
        self._tower_norm = Norm(siglip.at("post_layernorm"), config.width, config.eps, centred=True)

        projector = loader.at("model.multi_modal_projector", "multi_modal_projector")
        self._token_patches = config.patch.merge**2
        self._token_norm = Norm(projector.with_norm_offset(1.0).at("mm_soft_emb_norm"), config.width, config.eps)
        projection = projector.transposed_projection("mm_input_projection_weight", layout.decoder.width, config.width)
        self._project = Linear(loader.ops, [projection])

    def encode(self, units: Sequence[Unit]) -> Encoding:
        patches = self._tower.arrange([self._embed.grid(unit) for unit in units])
        x = self._embed(units, add_to=self._positions.repeat(len(units), 1))
        [embeddings] = yield from self._tower.run(x, patches, self._pool_and_project)
        return Encoded(embeddings)

    def _pool_and_project(self, x: Tensor) -> Tensor:
        """[patches, the tower's width] -> [tokens, the decoder's width]"""
        tokens = self._ops.average_rows(self._tower_norm(x), self._token_patches)
        return self._project(self._token_norm(tokens))
