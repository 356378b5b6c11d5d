"""Pictures keep their shape, at any size that is a multiple of a token's. A video is a run of groups of frames."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from PIL.Image import Resampling

from mirada.core.media import ImageProbe, MediaPlan, Size, Unit, VideoProbe
from mirada.families.parts.video.frames import Frames
from mirada.families.parts.vision.budget import PixelBudget
from mirada.families.parts.vision.pixels import token_side
from mirada.layers.config import PatchConfig
from mirada.media.image.item import Picture
from mirada.media.image.resizing import resized_groups

Boxes = Literal["thousandths", "pixels"]
"""What the coordinates count in the boxes that a model writes."""


class PatchGeometry:
    """A unit is an image, or as many frames as one patch spans."""

    def __init__(self, patch: PatchConfig, resampling: Resampling, boxes: Boxes | None) -> None:
        self.patch = patch
        self.token_side = token_side(patch)
        self._resampling = resampling
        self._boxes = boxes

    def tokens(self, size: Size) -> int:
        """Of one unit."""
        return size.width * size.height // self.token_side**2

    def box_scale(self, size: Size) -> Size | None:
        if self._boxes is None:
            return None
        return size if self._boxes == "pixels" else Size(1000, 1000)

    def plan(self, modality: str, size: Size, units: int, **details: Any) -> MediaPlan:
        """For that many units of one size. `details` are further fields of the plan."""
        details.setdefault("source_size", size)
        tokens = units * self.tokens(size)
        return MediaPlan(
            type=modality, tokens=tokens, size=size, units=units, box_scale=self.box_scale(size), **details
        )

    def plan_image(self, probe: ImageProbe, budget: PixelBudget) -> MediaPlan:
        size = budget.fit(probe.size, self.patch, frames=1)
        return self.plan("image", size, 1, source_size=probe.size, warnings=probe.warnings)

    def plan_video(self, probe: VideoProbe, frames: Frames, budget: PixelBudget) -> MediaPlan:
        """The last frame is repeated to fill its group."""
        size = budget.fit(probe.size, self.patch, len(frames.times))
        missing = -len(frames.times) % self.patch.frames
        times = frames.times + frames.times[-1:] * missing
        units = len(times) // self.patch.frames
        return self.plan("video", size, units, source_size=probe.size, warnings=frames.warnings, timestamps=times)

    def shrunk(self, plan: MediaPlan, share: float) -> dict[str, Any]:
        """Processor options for about that share of the plan's tokens. A video gives up frames and area alike."""
        units = max(1, int(plan.units * math.sqrt(share)))
        options = self.shrunk_area(plan, share, units)
        if units < plan.units:
            options |= {"num_frames": units * self.patch.frames, "do_sample_frames": True}
        return options

    def shrunk_area(self, plan: MediaPlan, share: float, units: int) -> dict[str, Any]:
        """Processor options under which that many units have about that share of the plan's tokens."""
        area = int(plan.size.width * plan.size.height * min(1, share * plan.units / units))
        return {"min_pixels": 1, "max_pixels": max(self.token_side**2, area), "do_resize": True}

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterator[Unit]:
        """An image stays one frame here, and is repeated to fill its group on the device."""
        count = len(plan.timestamps) if plan.timestamps else 1
        for frames in resized_groups(pictures, plan.size, self._resampling, count, self.patch.frames):
            yield Unit(frames, self.tokens(plan.size))
