"""The processor's patches, row by row, or the projector's output. A video's grids are runs of equal frames."""

import math
from collections.abc import Sequence

from mirada.core.checks import check_request as check
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit
from mirada.families.keye.layout import KeyeLayout, SlowFastPlan
from mirada.families.precomputed import Fields, Precomputed, ReadItem, runs
from mirada.media.tensors import Array

COUNTS, TYPES, TIMES = "num_frames", "frame_types", "timestamps"


class KeyePrecomputed(Precomputed[KeyeLayout]):
    def names(self, modality: str) -> Sequence[str]:
        return ("video_grid_thw", COUNTS, TYPES, TIMES) if modality == "video" else ("image_grid_thw",)

    def read(self, modality: str, fields: Fields) -> list[ReadItem]:
        patch = self.layout.vision.patch
        grids, per_row = fields.grids(modality, patch.merge), patch.merge**2 if fields.encoded else 1
        total = sum(map(math.prod, grids)) // per_row
        data = self.embeddings(fields, total) if fields.encoded else fields.data(total, 3, patch.size, patch.size)
        sizes = [Size(columns * patch.size, rows * patch.size) for count, rows, columns in grids for _ in range(count)]
        frames = runs(data, [math.prod(size) // patch.size**2 // per_row for size in sizes])
        units = [
            self.encoded_units(rows, 1)[0] if fields.encoded else self._pixel_unit(rows, size)
            for rows, size in zip(frames, sizes, strict=True)
        ]
        plans = self._videos(fields, sizes) if modality == "video" else list(map(self._image, sizes))
        return list(zip(plans, runs(units, [plan.units for plan in plans]), strict=True))

    def _image(self, size: Size) -> MediaPlan:
        as_it_is = self.layout.override(self.layout.default_options, {"do_resize": False})
        return self.layout.plan_image(ImageProbe(size), as_it_is)

    def _videos(self, fields: Fields, sizes: list[Size]) -> Sequence[MediaPlan]:
        counts = fields.integers(COUNTS, 1) if COUNTS in fields else [len(sizes)]
        check.that(sum(counts) == len(sizes), COUNTS, f"counts that add up to the grids' {len(sizes)} frames", counts)
        fields.require(TIMES, "this model reads the time of each frame, in seconds")
        types = fields.integers(TYPES, 0, len(sizes)) if TYPES in fields else [0] * len(sizes)
        check.that(max(types) <= 1, TYPES, "0 for a slow frame and 1 for a fast one", types)
        videos = (runs(values, counts) for values in (sizes, types, fields.seconds(TIMES, len(sizes))))
        return list(map(self._video, *videos))

    def _video(self, sizes: list[Size], types: list[int], times: list[float]) -> SlowFastPlan:
        check.that(times == sorted(times), TIMES, "in rising order", times)
        slow, fast = (dict(zip(types, sizes, strict=True)).get(kind, sizes[0]) for kind in (0, 1))
        plan = self.layout.slow_fast_plan(slow, fast, tuple(map(bool, types)), tuple(map(float, times)))
        check.that(plan.sizes == sizes, TYPES, "such that a video's frames of each type have one size", types)
        return plan

    def _pixel_unit(self, patches: Array, size: Size) -> Unit:
        side = self.layout.vision.patch.size
        cut = patches.reshape(size.height // side, size.width // side, 3, side, side).transpose(0, 3, 1, 4, 2)
        return Unit(cut.copy().reshape(1, size.height, size.width, 3), math.prod(size) // self.layout.step**2)
