"""Qwen's form: flat patches or the tower's output, with a grid of frame groups, rows and columns for each item."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import MediaPlan, Size, Unit
from mirada.families.base import PrecomputedItem
from mirada.families.parts.precomputed.arrays import split_by
from mirada.families.parts.precomputed.fields import TIMESTAMPS, Fields, checked_timestamps
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.media.tensors import Array

_SPACINGS = ("second_per_grid_ts", "video_second_per_grid")


@dataclass(frozen=True)
class GridReader:
    geometry: PatchGeometry
    output: EncoderOutput
    needs_timestamps: bool = False
    """Whether the prompt gives a video's times as text."""
    with_spacing: Callable[[MediaPlan, float], MediaPlan] | None = None
    """Where positions follow the clock: a video's plan, given the seconds from one group of frames to the next."""

    def read(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        known = ("video_grid_thw", *_SPACINGS, TIMESTAMPS) if modality == "video" else ("image_grid_thw",)
        fields = Fields(given, modality, known)
        grids = fields.grids(modality, self.geometry.patch.merge)
        plans = [plan_of_grid(self.geometry, modality, *grid) for grid in grids]
        units = read_embeddings(fields, self.output, plans) if fields.encoded else self._read_pixels(fields, plans)
        if modality == "video":
            plans = self._with_timestamps(plans, fields)
            plans = self._with_spacings(plans, fields)
        return list(zip(plans, units, strict=True))

    def _read_pixels(self, fields: Fields, plans: list[MediaPlan]) -> list[list[Unit]]:
        patch = self.geometry.patch
        lengths = [plan.tokens * patch.merge**2 for plan in plans]
        patches = fields.data(sum(lengths), 3 * patch.frames * patch.size**2)
        return [self._pixel_units(own, plan) for own, plan in zip(split_by(patches, lengths), plans, strict=True)]

    def _pixel_units(self, patches: Array, plan: MediaPlan) -> list[Unit]:
        """`patches` is [patches, 3 * frames * size * size], with the patches of each token together."""
        patch = self.geometry.patch
        width, height = plan.size
        rows = height // self.geometry.token_side
        columns = width // self.geometry.token_side
        cut = patches.reshape(plan.units, rows, columns, patch.merge, patch.merge, 3, patch.frames, patch.size, -1)
        groups = cut.transpose(0, 6, 1, 3, 7, 2, 4, 8, 5)
        return [Unit(group.copy().reshape(-1, height, width, 3), rows * columns) for group in groups]

    def _with_timestamps(self, plans: list[MediaPlan], fields: Fields) -> list[MediaPlan]:
        if self.needs_timestamps:
            fields.require(TIMESTAMPS, "this model reads the time of each group of frames, in seconds")
        if TIMESTAMPS not in fields:
            return plans
        groups = sum(plan.units for plan in plans)
        frame_counts = [plan.units * self.geometry.patch.frames for plan in plans]
        frames = sum(frame_counts)
        times = fields.seconds(TIMESTAMPS)
        if len(times) not in (groups, frames):
            wanted = f"one for each group of frames ({groups}) or each frame ({frames})"
            raise RequestError(f"{TIMESTAMPS} has {len(times)} values, but must have {wanted}", TIMESTAMPS)
        times = np.repeat(times, frames // len(times)).astype(float).tolist()
        return [
            dataclasses.replace(plan, timestamps=checked_timestamps(own))
            for plan, own in zip(plans, split_by(times, frame_counts), strict=True)
        ]

    def _with_spacings(self, plans: list[MediaPlan], fields: Fields) -> list[MediaPlan]:
        name = next((name for name in _SPACINGS if name in fields), _SPACINGS[0])
        if self.with_spacing:
            fields.require(name, "this model's positions follow the seconds from one group of frames to the next")
        if name not in fields:
            return plans
        spacings = fields.seconds(name, len(plans))
        check.that(min(spacings) > 0, name, "above 0", spacings)
        if not self.with_spacing:
            return plans
        return [self.with_spacing(plan, seconds) for plan, seconds in zip(plans, spacings, strict=True)]


def plan_of_grid(geometry: PatchGeometry, modality: str, units: int, rows: int, columns: int) -> MediaPlan:
    """`rows` and `columns` count patches."""
    side = geometry.patch.size
    return geometry.plan(modality, Size(columns * side, rows * side), units)


def rate_of_spacing(geometry: PatchGeometry, seconds: float) -> float:
    """The frames a second, where groups of frames are that far apart. It stays finite however close they are."""
    return geometry.patch.frames / max(seconds, 1e-30)


def read_embeddings(fields: Fields, output: EncoderOutput, plans: list[MediaPlan]) -> list[list[Unit]]:
    """The units of each item, from embeddings that are joined end to end."""
    lengths = [plan.tokens for plan in plans]
    embeddings = output.read(fields, sum(lengths))
    return [output.units(rows, plan.units) for rows, plan in zip(split_by(embeddings, lengths), plans, strict=True)]
