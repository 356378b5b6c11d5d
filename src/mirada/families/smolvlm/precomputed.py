"""The processor's tiles, or the connector's output for them, with each image's grid or each frame's time."""

import dataclasses
from collections.abc import Sequence

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import Size, Unit
from mirada.families.precomputed import Fields, Precomputed, ReadItem, runs
from mirada.families.smolvlm.layout import SmolVlmLayout, TilePlan

MASK, COUNTS, TIMES = "pixel_attention_mask", "num_patches", "timestamps"


class SmolVlmPrecomputed(Precomputed[SmolVlmLayout]):
    def names(self, modality: str) -> Sequence[str]:
        return (MASK, TIMES) if modality == "video" else (MASK, "rows", "cols", COUNTS)

    def read(self, modality: str, fields: Fields) -> list[ReadItem]:
        if MASK in fields and not fields.all_set(MASK):
            raise RequestError(f"{MASK} must be all ones: send the tiles without padding", MASK)
        tiles = self.tiles(fields, self.layout.tile, (self.layout.side // self.layout.vision.patch.merge) ** 2)
        if modality == "video":
            return [(self._video_plan(fields, tiles), tiles)]
        plans = [self._plan(rows, columns, tiles[0].tokens) for rows, columns in self._grids(fields, len(tiles))]
        counts = [plan.units for plan in plans]
        if sum(counts) != len(tiles):
            wanted = f"rows and cols make {sum(counts)}, with the whole view of each image"
            raise RequestError(f"{fields.data_name} has {len(tiles)} tiles, but {wanted}", fields.data_name)
        if COUNTS in fields:
            check.that((given := fields.integers(COUNTS, 1)) == counts, COUNTS, str(counts), given)
        return list(zip(plans, runs(tiles, counts), strict=True))

    def _grids(self, fields: Fields, tiles: int) -> list[tuple[int, int]]:
        unsplit = tiles == 1 or (COUNTS in fields and fields.integers(COUNTS, 1) == [1] * tiles)
        if unsplit and "rows" not in fields and "cols" not in fields:
            return [(0, 0)] * tiles
        for name in ("rows", "cols"):
            fields.require(name, "the prompt labels each tile, and return_row_col_info=True gives rows and cols")
        rows = fields.integers("rows", 0)
        grids = list(zip(rows, fields.integers("cols", 0, len(rows)), strict=True))
        check.that(all(all(grid) or not any(grid) for grid in grids), "rows", "0 just where cols is 0", grids)
        return grids

    def _plan(self, rows: int, columns: int, tile_tokens: int) -> TilePlan:
        size, units = Size(max(columns, 1) * self.layout.tile, max(rows, 1) * self.layout.tile), rows * columns + 1
        return TilePlan(
            type="image",
            tokens=units * tile_tokens,
            source_size=size,
            size=size,
            units=units,
            scaled=size,
            rows=rows,
            columns=columns,
        )

    def _video_plan(self, fields: Fields, frames: list[Unit]) -> TilePlan:
        fields.require(TIMES, "this model reads the time of each frame, in seconds")
        times = [float(time) for time in fields.seconds(TIMES, len(frames))]
        check.that(times == sorted(times), TIMES, "in rising order", times)
        frame, count = self._plan(0, 0, frames[0].tokens), len(frames)
        return dataclasses.replace(
            frame, type="video", tokens=count * frame.tokens, units=count, timestamps=tuple(times)
        )
