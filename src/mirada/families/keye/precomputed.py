"""The processor's patches, row by row, or the projector's output. A video's grids are runs of equal frames."""

from collections.abc import Mapping, Sequence
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.media import MediaPlan, Size
from mirada.families.base import PrecomputedItem
from mirada.families.keye.inputs import SlowFastPlan, slow_fast_plan
from mirada.families.parts.precomputed.arrays import split_by
from mirada.families.parts.precomputed.fields import TIMESTAMPS, Fields, checked_timestamps
from mirada.families.parts.precomputed.row_by_row import read_frames
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.vision.geometry import PatchGeometry

_COUNTS = "num_frames"
_TYPES = "frame_types"
_SLOW = 0
_FAST = 1


def read_items(
    geometry: PatchGeometry, output: EncoderOutput, modality: str, given: Mapping[str, Any]
) -> list[PrecomputedItem]:
    known = ("video_grid_thw", _COUNTS, _TYPES, TIMESTAMPS) if modality == "video" else ("image_grid_thw",)
    fields = Fields(given, modality, known)
    sizes, units = read_frames(geometry, output, fields, modality)
    plans: Sequence[MediaPlan]
    if modality == "video":
        plans = _video_plans(geometry, fields, sizes)
    else:
        plans = [geometry.plan("image", size, 1) for size in sizes]
    return list(zip(plans, split_by(units, [plan.units for plan in plans]), strict=True))


def _video_plans(geometry: PatchGeometry, fields: Fields, sizes: list[Size]) -> list[SlowFastPlan]:
    """`sizes` are those of all the videos' frames."""
    frames = len(sizes)
    counts = fields.integers(_COUNTS, 1) if _COUNTS in fields else [frames]
    check.that(sum(counts) == frames, _COUNTS, f"counts that add up to the grids' {frames} frames", counts)
    fields.require(TIMESTAMPS, "this model reads the time of each frame, in seconds")
    types = fields.integers(_TYPES, 0, frames) if _TYPES in fields else [_SLOW] * frames
    check.that(max(types) <= _FAST, _TYPES, "0 for a slow frame and 1 for a fast one", types)
    times = fields.seconds(TIMESTAMPS, frames)
    videos = zip(split_by(sizes, counts), split_by(types, counts), split_by(times, counts), strict=True)
    return [_video_plan(geometry, *video) for video in videos]


def _video_plan(geometry: PatchGeometry, sizes: list[Size], types: list[int], times: list[float]) -> SlowFastPlan:
    size_of_type = dict(zip(types, sizes, strict=True))
    plan = slow_fast_plan(
        geometry,
        slow_size=size_of_type.get(_SLOW, sizes[0]),
        fast_size=size_of_type.get(_FAST, sizes[0]),
        fast=tuple(kind == _FAST for kind in types),
        times=checked_timestamps(times),
    )
    check.that(plan.sizes == sizes, _TYPES, "such that a video's frames of each type have one size", types)
    return plan
