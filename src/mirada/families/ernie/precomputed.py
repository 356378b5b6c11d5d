"""As in Qwen's form, but a patch is of one frame, and a video's grid counts frames rather than pairs."""

import math
from collections.abc import Mapping
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.media import MediaPlan, Unit
from mirada.families.base import PrecomputedItem
from mirada.families.parts.precomputed.arrays import split_by
from mirada.families.parts.precomputed.fields import Fields
from mirada.families.parts.precomputed.grids import plan_of_grid, read_embeddings
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.media.tensors import Array


def read_items(
    geometry: PatchGeometry, output: EncoderOutput, modality: str, given: Mapping[str, Any]
) -> list[PrecomputedItem]:
    # The token types are let through unread, since they follow from the ids.
    fields = Fields(given, modality, (f"{modality}_grid_thw", "moe_mm_token_type_ids"))
    grids = fields.grids(modality, geometry.patch.merge)
    for grid in grids:
        check.that(modality == "image" or grid[0] % 2 == 0, "video_grid_thw", "an even number of frames deep", grid)
    plans = [plan_of_grid(geometry, modality, math.ceil(frames / 2), rows, columns) for frames, rows, columns in grids]
    if fields.encoded:
        return list(zip(plans, read_embeddings(fields, output, plans), strict=True))
    lengths = [math.prod(grid) for grid in grids]
    patches = fields.data(sum(lengths), 3 * geometry.patch.size**2)
    by_item = zip(plans, split_by(patches, lengths), strict=True)
    return [(plan, _pixel_units(geometry, own, plan)) for plan, own in by_item]


def _pixel_units(geometry: PatchGeometry, patches: Array, plan: MediaPlan) -> list[Unit]:
    """`patches` is [patches, 3 * size * size], frame after frame, with the patches of each token together."""
    patch = geometry.patch
    width, height = plan.size
    rows = height // geometry.token_side
    columns = width // geometry.token_side
    cut = patches.reshape(plan.units, -1, rows, columns, patch.merge, patch.merge, 3, patch.size, patch.size)
    pairs = cut.transpose(0, 1, 2, 4, 7, 3, 5, 8, 6)
    return [Unit(pair.copy().reshape(-1, height, width, 3), rows * columns) for pair in pairs]
