"""The processor's tiles, or the connector's output for them, with each image's grid or each frame's time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import Size, Unit
from mirada.families.base import PrecomputedItem
from mirada.families.parts.precomputed.arrays import split_by
from mirada.families.parts.precomputed.fields import TIMESTAMPS, Fields, checked_timestamps
from mirada.families.parts.precomputed.units import EncoderOutput, read_tiles
from mirada.families.smolvlm.inputs import TilePlan

_MASK = "pixel_attention_mask"
_COUNTS = "num_patches"


@dataclass(frozen=True)
class TileReader:
    tile: int
    tile_tokens: int
    output: EncoderOutput

    def read(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        known = (_MASK, TIMESTAMPS) if modality == "video" else (_MASK, "rows", "cols", _COUNTS)
        fields = Fields(given, modality, known)
        if _MASK in fields and not fields.all_set(_MASK):
            raise RequestError(f"{_MASK} must be all ones: send the tiles without padding", _MASK)
        tiles = read_tiles(fields, self.output, self.tile, self.tile_tokens)
        return [self._video(fields, tiles)] if modality == "video" else self._images(fields, tiles)

    def _video(self, fields: Fields, frames: list[Unit]) -> PrecomputedItem:
        fields.require(TIMESTAMPS, "this model reads the time of each frame, in seconds")
        times = checked_timestamps(fields.seconds(TIMESTAMPS, len(frames)))
        return self._plan(0, 0).as_video(times), frames

    def _images(self, fields: Fields, tiles: list[Unit]) -> list[PrecomputedItem]:
        plans = [self._plan(rows, columns) for rows, columns in _read_grids(fields, len(tiles))]
        counts = [plan.units for plan in plans]
        if sum(counts) != len(tiles):
            wanted = f"rows and cols make {sum(counts)}, with the whole view of each image"
            raise RequestError(f"{fields.data_name} has {len(tiles)} tiles, but {wanted}", fields.data_name)
        if _COUNTS in fields:
            stated = fields.integers(_COUNTS, 1)
            check.that(stated == counts, _COUNTS, str(counts), stated)
        return list(zip(plans, split_by(tiles, counts), strict=True))

    def _plan(self, rows: int, columns: int) -> TilePlan:
        size = Size(max(columns, 1) * self.tile, max(rows, 1) * self.tile)
        units = rows * columns + 1
        return TilePlan(
            type="image",
            tokens=units * self.tile_tokens,
            source_size=size,
            size=size,
            units=units,
            scaled=size,
            rows=rows,
            columns=columns,
        )


def _read_grids(fields: Fields, tiles: int) -> list[tuple[int, int]]:
    """Each image's rows and columns."""
    unsplit = tiles == 1 or (_COUNTS in fields and fields.integers(_COUNTS, 1) == [1] * tiles)
    if unsplit and "rows" not in fields and "cols" not in fields:
        return [(0, 0)] * tiles
    for name in ("rows", "cols"):
        fields.require(name, "the prompt labels each tile, and return_row_col_info=True gives rows and cols")
    rows = fields.integers("rows", 0)
    grids = list(zip(rows, fields.integers("cols", 0, len(rows)), strict=True))
    check.that(all(all(grid) or not any(grid) for grid in grids), "rows", "0 just where cols is 0", grids)
    return grids
