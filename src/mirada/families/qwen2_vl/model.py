from collections.abc import Sequence
from typing import Generic, TypeVar

from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.qwen2_vl.layout import Qwen2VlLayout
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.vision import Merger, PatchEmbedding, VisionTower

# Published checkpoints and their fine-tunes come in each of these spellings.
DECODER_NAMES = ("model.language_model", "language_model", "model")
TOWER_NAMES = ("model.visual", "visual")

AnyLayout = TypeVar("AnyLayout", bound=Qwen2VlLayout)


class Qwen2Vl(Model, Generic[AnyLayout]):
    patch_bias = False
    merger_names = ("ln_q", "mlp.0", "mlp.2")

    def __init__(self, loader: Loader, layout: AnyLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        visual = loader.at(*TOWER_NAMES)
        self._embed = PatchEmbedding(visual, "patch_embed.proj", layout.vision, self.patch_bias)
        self._tower = VisionTower(visual.at("blocks"), layout.vision)
        self.load_rest(visual, layout)

    def load_rest(self, visual: Loader, layout: AnyLayout) -> None:
        self._merger = Merger(visual.at("merger"), layout.vision, layout.decoder.width, self.merger_names)
        self._inner_mergers: dict[int, Merger] = {}

    def absolute_positions(self, units: Sequence[Unit]) -> Tensor | None:
        return None

    def encode(self, units: Sequence[Unit]) -> Encoding:
        patches = self._tower.arrange([self._embed.grid(unit) for unit in units])
        x = patches.sort(self._embed(units, add_to=self.absolute_positions(units)))
        embeddings, *additions = yield from self._tower.run(x, patches, self._merger, self._inner_mergers)
        return Encoded(patches.unsort(embeddings), tuple(map(patches.unsort, additions)))
