"""The processor's tiles or frames, or the projector's output for them."""

from collections.abc import Sequence

from mirada.core.checks import check_request as check
from mirada.core.media import Unit
from mirada.families.precomputed import Fields, Precomputed, ReadItem, runs
from mirada.families.vila.layout import TilePlan, VilaLayout

COUNTS = {"image": "num_patches", "video": "num_frames"}


class VilaPrecomputed(Precomputed[VilaLayout]):
    def names(self, modality: str) -> Sequence[str]:
        return (COUNTS[modality],)

    def read(self, modality: str, fields: Fields) -> list[ReadItem]:
        """Without counts, the tiles are those of a prompt's only image, or of one video."""
        tiles, name = self.tiles(fields, self.layout.tile, self.layout.tile_tokens), COUNTS[modality]
        counts = fields.integers(name, 1) if name in fields else [len(tiles)]
        check.that(sum(counts) == len(tiles), name, f"counts that add up to the {len(tiles)} tiles", counts)
        return [self._item(modality, units, name not in fields) for units in runs(tiles, counts)]

    def _item(self, modality: str, units: list[Unit], alone: bool) -> ReadItem:
        count, tiled = len(units), modality == "image" and (alone or len(units) > 1)
        return TilePlan(type=modality, tokens=count * self.layout.tile_tokens, units=count, tiled=tiled), units
