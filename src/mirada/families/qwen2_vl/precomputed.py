"""The processor's flat patches, or the tower's output, with a grid of frame groups, rows and columns per item."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit
from mirada.families.frames import Frames
from mirada.families.precomputed import Fields, Precomputed, ReadItem, runs
from mirada.families.qwen2_vl.layout import Qwen2VlLayout
from mirada.media.tensors import Array

SPACINGS, TIMES = ("second_per_grid_ts", "video_second_per_grid"), "timestamps"


class QwenPrecomputed(Precomputed[Qwen2VlLayout]):
    def names(self, modality: str) -> Sequence[str]:
        return ("video_grid_thw", *SPACINGS, TIMES) if modality == "video" else ("image_grid_thw",)

    def read(self, modality: str, fields: Fields) -> list[ReadItem]:
        patch = self.layout.vision.patch
        grids = fields.grids(modality, patch.merge)
        lengths = [math.prod(grid) // (patch.merge**2 if fields.encoded else 1) for grid in grids]
        if fields.encoded:
            data = self.embeddings(fields, sum(lengths))
        else:
            data = fields.data(sum(lengths), 3 * patch.frames * patch.size**2)
        plans = [self._plan(modality, *grid) for grid in grids]
        if modality == "video":
            plans = self._spaced(self._timed(plans, fields), fields)
        return [
            (plan, self.encoded_units(rows, plan.units) if fields.encoded else self._pixel_units(rows, plan))
            for plan, rows in zip(plans, runs(data, lengths), strict=True)
        ]

    def _plan(self, modality: str, groups: int, rows: int, columns: int) -> MediaPlan:
        layout, side = self.layout, self.layout.vision.patch.size
        as_it_is = layout.override(layout.default_options, {"do_resize": False})
        frame = layout.plan_image(ImageProbe(Size(columns * side, rows * side)), as_it_is)
        return dataclasses.replace(frame, type=modality, tokens=groups * frame.tokens, units=groups)

    def _timed(self, plans: list[MediaPlan], fields: Fields) -> list[MediaPlan]:
        group, groups = self.layout.vision.patch.frames, sum(plan.units for plan in plans)
        sample = dataclasses.replace(plans[0], tokens=1, units=1)
        if self.layout.expand(sample) != self.layout.expand(dataclasses.replace(sample, timestamps=(0.0,) * group)):
            fields.require(TIMES, "this model reads the time of each group of frames, in seconds")
        if TIMES not in fields:
            return plans
        times = fields.seconds(TIMES)
        if len(times) not in (groups, groups * group):
            wanted = f"one for each group of frames ({groups}) or each frame ({groups * group})"
            raise RequestError(f"{TIMES} has {len(times)} values, but must have {wanted}", TIMES)
        times = np.repeat(times, groups * group // len(times)).astype(float).tolist()
        timed = []
        for plan, own in zip(plans, runs(times, [plan.units * group for plan in plans]), strict=True):
            check.that(own == sorted(own), TIMES, "in rising order", own)
            timed.append(dataclasses.replace(plan, timestamps=tuple(own)))
        return timed

    def _spaced(self, plans: list[MediaPlan], fields: Fields) -> list[MediaPlan]:
        name = next((name for name in SPACINGS if name in fields), SPACINGS[0])
        if self._factor(1) is not None:
            fields.require(name, "this model's positions follow the seconds from one group of frames to the next")
        if name not in fields:
            return plans
        spacings = fields.seconds(name, len(plans))
        check.that(min(spacings) > 0, name, "above 0", spacings)
        return [self.with_spacing(plan, seconds) for plan, seconds in zip(plans, spacings, strict=True)]

    def with_spacing(self, plan: MediaPlan, seconds: float) -> MediaPlan:
        return dataclasses.replace(plan, temporal_factor=self._factor(seconds))

    def _factor(self, seconds: float) -> float | None:
        return self.layout.temporal_factor(Frames((), self.layout.vision.patch.frames / max(seconds, 1e-30), ()))

    def _pixel_units(self, patches: Array, plan: MediaPlan) -> list[Unit]:
        """The processor puts the patches of a token together, each as [3, frames, size, size]."""
        patch, (width, height), step = self.layout.vision.patch, plan.size, self.layout.step
        shape = (height // step, width // step, patch.merge, patch.merge, 3, patch.frames, patch.size, patch.size)
        groups = patches.reshape(plan.units, *shape).transpose(0, 6, 1, 3, 7, 2, 4, 8, 5)
        return [Unit(group.copy().reshape(-1, height, width, 3), plan.tokens // plan.units) for group in groups]
