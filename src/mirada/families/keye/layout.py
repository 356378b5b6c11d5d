"""Keye-VL-1.5 sees an image in its own shape. A video is timed frames of two sizes, each placed as an image."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit, VideoProbe
from mirada.core.prompt import Positions
from mirada.families.base import Layout, PlacedItem, PrecomputedItem
from mirada.families.keye.config import read_decoder
from mirada.families.keye.inputs import (
    LEAST_FRAME_TOKENS,
    MOST_FRAME_TOKENS,
    IsFast,
    SlowFastPlan,
    frame_sizes,
    slow_fast_plan,
)
from mirada.families.keye.precomputed import read_items
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.video.frames import MOST_FRAMES, FrameOptions, choose_frames
from mirada.families.parts.video.pickers import pick_evenly
from mirada.families.parts.vision.budget import MOST_PIXELS, FrameBudget, PixelBounds
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.families.parts.vision.navit_config import NavitConfig
from mirada.families.parts.vision.options import VisionOptions
from mirada.families.parts.vision.pixels import read_processors, read_resampling
from mirada.families.parts.vision.positions import TokenGrid, grid_positions
from mirada.families.parts.vision.qwen_config import read_qwen_image_budget
from mirada.families.parts.vision.qwen_prompt import END, GROUNDING_TOKENS, IMAGE, START, VIDEO
from mirada.media.image.item import Picture
from mirada.media.image.resizing import resized

FRAME = "<|frame|>"
FAST_START = "<|fast_start|>"
FAST_END = "<|fast_end|>"
VIDEO_TOKENS = 65536


@dataclass(frozen=True)
class KeyeOptions(VisionOptions):
    video_total_pixels: int
    min_frame_similarity: float = 0.9
    """Above 1, all frames are slow."""

    OWN_NAMES = ("video_total_pixels", "min_frame_similarity")

    def override(self, given: Mapping[str, Any]) -> Self:
        own = {name: given[name] for name in self.OWN_NAMES if name in given}
        options = dataclasses.replace(super().override(given), **own)
        check.integer("video_total_pixels", options.video_total_pixels, 1, MOST_PIXELS)
        check.number("min_frame_similarity", options.min_frame_similarity, 0)
        return options


class KeyeLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    media_tokens = (IMAGE, VIDEO)
    markers = (START, END, FRAME, FAST_START, FAST_END)
    shown_tokens = GROUNDING_TOKENS + tuple(
        f"<|{kind}_{end}|>" for kind in ("point", "ocr_text", "clip_time") for end in ("start", "end")
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        image, _ = read_processors(checkpoint)
        self.decoder = read_decoder(checkpoint.config)
        self.navit = NavitConfig.read(checkpoint.config.section("vision_config"), image)
        patch = self.navit.tower.patch
        self._geometry = PatchGeometry(patch, read_resampling(image, Resampling.BILINEAR), "thousandths")
        token_area = self._geometry.token_side**2
        self.default_options = KeyeOptions(
            image=read_qwen_image_budget(image),
            video=FrameBudget(PixelBounds(LEAST_FRAME_TOKENS * token_area, MOST_FRAME_TOKENS * token_area)),
            frames=FrameOptions(fps=2, min_frames=1, max_frames=MOST_FRAMES),
            video_total_pixels=VIDEO_TOKENS * token_area,
        )

    def override(self, options: KeyeOptions, given: Mapping[str, Any]) -> KeyeOptions:
        return options.override(given)

    def low_detail(self, options: KeyeOptions) -> KeyeOptions:
        return options.low_detail()

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        """Frames go by halves, since each new choice of them has to be decoded and compared."""
        frames = plan.units
        while frames > 1 and frames // 2 >= plan.units * math.sqrt(share):
            frames //= 2
        options = self._geometry.shrunk_area(plan, share, frames)
        if plan.type == "video":
            options |= {"num_frames": frames, "do_sample_frames": True}
        return options

    def plan_image(self, probe: ImageProbe, options: KeyeOptions) -> MediaPlan:
        """A picture that is narrower than a token is first scaled up to one."""
        size = probe.size
        token_side = self._geometry.token_side
        if options.image.frame.do_resize and min(size) < token_side:
            size = Size(*(round(side * token_side / min(size)) for side in size))
        plan = self._geometry.plan_image(dataclasses.replace(probe, size=size), options.image)
        return dataclasses.replace(plan, source_size=probe.size)

    def plan_video(self, probe: VideoProbe, options: KeyeOptions) -> SlowFastPlan:
        token_side = self._geometry.token_side
        bounds = options.video.frame
        most_frames = max(1, options.video_total_pixels // max(bounds.min_pixels, token_side**2))
        wanted = dataclasses.replace(options.frames, max_frames=min(options.frames.max_frames, most_frames))
        frames = choose_frames(probe, wanted, pick_evenly)
        fast = (False,) * len(frames.times)
        if probe.ask and options.min_frame_similarity <= 1:
            fast = tuple(probe.ask(frames.times, IsFast(token_side, options.min_frame_similarity)))
        slow_size, fast_size = frame_sizes(probe.size, token_side, bounds, options.video_total_pixels, fast)
        plan = slow_fast_plan(self._geometry, slow_size, fast_size, fast, frames.times)
        return dataclasses.replace(plan, source_size=probe.size, warnings=frames.warnings)

    def expand(self, plan: MediaPlan) -> str:
        if not isinstance(plan, SlowFastPlan):
            return self.placeholders[plan.type] * plan.tokens
        slow_frame = VIDEO * self._geometry.tokens(plan.size)
        fast_frame = FAST_START + VIDEO * self._geometry.tokens(plan.fast_size) + FAST_END
        times = np.array(plan.timestamps, np.float32).tolist()  # The reference's type decides how 0.45 is rounded.
        return "".join(
            f"{FRAME}{time:.1f}{fast_frame if fast else slow_frame}"
            for time, fast in zip(times, plan.fast, strict=True)
        )

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterator[Unit]:
        if not isinstance(plan, SlowFastPlan):
            yield from self._geometry.units(pictures, plan)
            return
        for size, run in itertools.groupby(zip(plan.sizes, pictures, strict=True), lambda frame: frame[0]):
            for pixels in resized((picture for _, picture in run), size, Resampling.BILINEAR, plan.units):
                yield Unit(pixels[None], self._geometry.tokens(size))

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        grids = []
        for plan, placements in items:
            sizes = plan.sizes if isinstance(plan, SlowFastPlan) else [plan.size]
            for placement, size in zip(placements, sizes, strict=True):
                grids.append(TokenGrid.of(placement.start, size, self._geometry.token_side))
        return grid_positions(length, grids)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        return read_items(self._geometry, EncoderOutput(self.decoder.width), modality, given)
