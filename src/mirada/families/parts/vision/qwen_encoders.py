"""Qwen's vision encoders: patches in, a tower, and a merger that makes a token of each square of patches."""

from collections.abc import Sequence

from mirada.core.media import Encoded, Unit
from mirada.families.parts.vision.qwen_config import DeepStackConfig
from mirada.layers.config import VisionConfig
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding
from mirada.layers.towers.vision import Merger, PatchEmbedding, PositionTable, VisionTower

QWEN2_MERGER_NAMES = ("ln_q", "mlp.0", "mlp.2")
QWEN3_MERGER_NAMES = ("norm", "linear_fc1", "linear_fc2")


class Qwen2VisionEncoder:
    """Qwen2-VL's, and with windows Qwen2.5-VL's. Its only positions are rotary."""

    def __init__(self, loader: Loader, config: VisionConfig, outputs: int) -> None:
        self._embed = PatchEmbedding(loader, "patch_embed.proj", config, bias=False)
        self._tower = VisionTower(loader.at("blocks"), config)
        self._merger = Merger(loader.at("merger"), config, outputs, QWEN2_MERGER_NAMES)

    def __call__(self, units: Sequence[Unit]) -> Encoding:
        patches = self._tower.arrange([self._embed.grid(unit) for unit in units])
        x = patches.sort(self._embed(units))
        [embeddings] = yield from self._tower.run(x, patches, self._merger)
        return Encoded(patches.unsort(embeddings))


class Qwen3VisionEncoder:
    """It adds a table of learned positions, and DeepStack: inner layers have mergers too, which feed the decoder."""

    def __init__(
        self,
        loader: Loader,
        config: VisionConfig,
        deepstack: DeepStackConfig,
        outputs: int,
        merger_names: tuple[str, str, str] = QWEN3_MERGER_NAMES,
        inner_mergers_name: str = "deepstack_merger_list",
    ) -> None:
        self._embed = PatchEmbedding(loader, "patch_embed.proj", config, bias=True)
        self._tower = VisionTower(loader.at("blocks"), config)
        self._merger = Merger(loader.at("merger"), config, outputs, merger_names)
        self._inner_mergers = {
            layer: Merger(loader.at(f"{inner_mergers_name}.{index}"), config, outputs, merger_names, merge_first=True)
            for index, layer in enumerate(deepstack.layers)
        }
        table = loader.tensor("pos_embed.weight", deepstack.table_size, config.width)
        self._positions = PositionTable(loader.ops, table, config.patch.merge, "bilinear", align_corners=True)
        self.additions = len([layer for layer in deepstack.layers if layer < config.layers])
        """How many its output has. A config may name layers that the tower lacks."""

    def __call__(self, units: Sequence[Unit]) -> Encoding:
        grids = [self._embed.grid(unit) for unit in units]
        patches = self._tower.arrange(grids)
        x = self._embed(units, add_to=self._positions(grids))
        embeddings, *additions = yield from self._tower.run(x, patches, self._merger, self._inner_mergers)
        return Encoded(embeddings, tuple(additions))
