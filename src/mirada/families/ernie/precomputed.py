"""As for Qwen, but a patch is of one frame, and a video's grid counts frames rather than pairs."""

import math
from collections.abc import Sequence

from mirada.core.checks import check_request as check
from mirada.core.media import MediaPlan, Unit
from mirada.families.precomputed import Fields, ReadItem, runs
from mirada.families.qwen2_vl.precomputed import QwenPrecomputed
from mirada.media.tensors import Array


class ErniePrecomputed(QwenPrecomputed):
    def names(self, modality: str) -> Sequence[str]:
        return f"{modality}_grid_thw", "moe_mm_token_type_ids"  # the second follows from the ids

    def read(self, modality: str, fields: Fields) -> list[ReadItem]:
        grids = fields.grids(modality, self.layout.vision.patch.merge)
        for grid in grids:
            check.that(modality == "image" or grid[0] % 2 == 0, "video_grid_thw", "an even number of frames deep", grid)
        plans = [self._plan(modality, math.ceil(frames / 2), rows, columns) for frames, rows, columns in grids]
        if fields.encoded:
            lengths = [plan.tokens for plan in plans]
            data = self.embeddings(fields, sum(lengths))
        else:
            lengths = list(map(math.prod, grids))
            data = fields.data(sum(lengths), 3 * self.layout.vision.patch.size**2)
        return [
            (plan, self.encoded_units(rows, plan.units) if fields.encoded else self._pixel_units(rows, plan))
            for plan, rows in zip(plans, runs(data, lengths), strict=True)
        ]

    def _pixel_units(self, patches: Array, plan: MediaPlan) -> list[Unit]:
        patch, (width, height), step = self.layout.vision.patch, plan.size, self.layout.step
        shape = (height // step, width // step, patch.merge, patch.merge, 3, patch.size, patch.size)
        pairs = patches.reshape(plan.units, -1, *shape).transpose(0, 1, 2, 4, 7, 3, 5, 8, 6)
        return [Unit(pair.copy().reshape(-1, height, width, 3), plan.tokens // plan.units) for pair in pairs]
