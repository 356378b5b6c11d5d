"""Keye-VL-1.5 sees an image as Qwen2-VL does. A video is timed frames of two sizes, each placed as an image."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL.Image import Resampling

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit, VideoProbe
from mirada.families.base import PlacedItem
from mirada.families.clip.config import read_siglip_tower
from mirada.families.frames import MOST_FRAMES, FrameOptions, choose_frames
from mirada.families.grid import Grid, sectioned
from mirada.families.keye.inputs import LEAST_TOKENS, MOST_TOKENS, IsFast, frame_sizes
from mirada.families.pixels import CLIP_MEAN, CLIP_STD, read_patch
from mirada.families.qwen2_vl import config as qwen2_vl
from mirada.families.qwen2_vl.inputs import PixelBudget, pick_evenly
from mirada.families.qwen2_vl.layout import END, START, VIDEO, Options, Qwen2VlLayout
from mirada.families.qwen3 import config as qwen3
from mirada.media.image import Picture
from mirada.media.resizing import resized

FRAME, FAST_START, FAST_END = "<|frame|>", "<|fast_start|>", "<|fast_end|>"
TOTAL, SIMILARITY = "video_total_pixels", "min_frame_similarity"
VIDEO_TOKENS = 65536


@dataclass(frozen=True)
class KeyeOptions(Options):
    video_total_pixels: int
    min_frame_similarity: float = 0.9
    """Above 1, all frames are slow."""


@dataclass(frozen=True, kw_only=True)
class SlowFastPlan(MediaPlan):
    """`size` is a slow frame's."""

    fast_size: Size
    fast: tuple[bool, ...]

    @property
    def sizes(self) -> list[Size]:
        return [self.fast_size if fast else self.size for fast in self.fast]

    @property
    def first_unit_tokens(self) -> int:
        areas = list(map(math.prod, self.sizes))
        return int(self.tokens * areas[0] // sum(areas))


class KeyeLayout(Qwen2VlLayout):
    markers = (START, END, FRAME, FAST_START, FAST_END)
    precomputed = "mirada.families.keye.precomputed:KeyePrecomputed"
    shown_tokens = Qwen2VlLayout.shown_tokens + tuple(
        f"<|{kind}_{end}|>" for kind in ("point", "ocr_text", "clip_time") for end in ("start", "end")
    )
    option_names = (*Qwen2VlLayout.option_names, TOTAL, SIMILARITY)
    resampling = Resampling.BILINEAR

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        cell = self.step**2
        video = PixelBudget(LEAST_TOKENS * cell, MOST_TOKENS * cell)
        frames = FrameOptions(fps=2, min_frames=1, max_frames=MOST_FRAMES)
        self.default_options = KeyeOptions(self.default_options.image, video, frames, VIDEO_TOKENS * cell)

    def read_config(self, config: Config, processor: Config) -> None:
        text, vision = qwen2_vl.text_section(config).over(qwen2_vl.TEXT_DEFAULTS), config.section("vision_config")
        self.decoder = qwen2_vl.on_three_axes(qwen3.read_decoder(text), text, sectioned, [16, 24, 24])
        size, merge = vision.count("patch_size", 14), vision.count("spatial_merge_size", 2)
        tower = read_siglip_tower(vision, read_patch(processor, size, merge, CLIP_MEAN, CLIP_STD))
        rotary = qwen2_vl.read_axial_rotary(vision, tower.width, tower.heads, "num_attention_heads")
        self.vision = dataclasses.replace(tower, rotary=rotary)
        self.table_side = vision.count("image_size", 224) // size

    def override(self, options: Options, given: Mapping[str, Any]) -> Options:
        own = {name: given[name] for name in (TOTAL, SIMILARITY) if name in given}
        check.integer(TOTAL, own.get(TOTAL, 1), 1, 2**40)
        check.number(SIMILARITY, own.get(SIMILARITY, 0), 0)
        return dataclasses.replace(super().override(options, given), **own)

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        """Frames go by halves, since each new choice of them has to be decoded and compared."""
        frames = plan.units
        while frames > 1 and frames // 2 >= plan.units * math.sqrt(share):
            frames //= 2
        area = max(self.step**2, int(math.prod(plan.size) * min(1, share * plan.units / frames)))
        bounds = {"min_pixels": 1, "max_pixels": area, "do_resize": True}
        return bounds | ({"num_frames": frames, "do_sample_frames": True} if plan.type == "video" else {})

    def plan_image(self, probe: ImageProbe, options: Options) -> MediaPlan:
        size = probe.size
        if options.image.do_resize and min(size) < self.step:  # such a picture is first scaled to a token's side
            size = Size(*(round(side * self.step / min(size)) for side in size))
        plan = super().plan_image(dataclasses.replace(probe, size=size), options)
        return dataclasses.replace(plan, source_size=probe.size)

    def plan_video(self, probe: VideoProbe, options: Any) -> SlowFastPlan:
        most = max(1, options.video_total_pixels // max(options.video.min_pixels, self.step**2))
        wanted = dataclasses.replace(options.frames, max_frames=min(options.frames.max_frames, most))
        frames = choose_frames(probe, wanted, pick_evenly)
        fast = (False,) * len(frames.times)
        if probe.ask and options.min_frame_similarity <= 1:
            fast = tuple(probe.ask(frames.times, IsFast(self.step, options.min_frame_similarity)))
        counts = fast.count(False), fast.count(True)
        sizes = frame_sizes(probe.size, self.step, options.video, options.video_total_pixels, *counts)
        plan = self.slow_fast_plan(*sizes, fast, frames.times)
        return dataclasses.replace(plan, source_size=probe.size, warnings=frames.warnings)

    def slow_fast_plan(self, size: Size, small: Size, fast: tuple[bool, ...], times: tuple[float, ...]) -> SlowFastPlan:
        return SlowFastPlan(
            type="video",
            tokens=fast.count(False) * self._tokens(size) + fast.count(True) * self._tokens(small),
            source_size=size,
            size=size,
            units=len(fast),
            box_scale=self.box_scale(size),
            timestamps=times,
            fast_size=small,
            fast=fast,
        )

    def expand(self, plan: MediaPlan) -> str:
        if not isinstance(plan, SlowFastPlan):
            return super().expand(plan)
        bodies = VIDEO * self._tokens(plan.size), FAST_START + VIDEO * self._tokens(plan.fast_size) + FAST_END
        times = np.array(plan.timestamps, np.float32).tolist()  # the reference's type decides how 0.45 is rounded
        return "".join(f"{FRAME}{time:.1f}{bodies[fast]}" for time, fast in zip(times, plan.fast, strict=True))

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterator[Unit]:
        if not isinstance(plan, SlowFastPlan):
            yield from super().units(pictures, plan)
            return
        for size, run in itertools.groupby(zip(plan.sizes, pictures, strict=True), lambda frame: frame[0]):
            for pixels in resized((picture for _, picture in run), size, Resampling.BILINEAR, plan.units):
                yield Unit(pixels[None], self._tokens(size))

    def grids(self, item: PlacedItem) -> list[Grid]:
        sizes = item.plan.sizes if isinstance(item.plan, SlowFastPlan) else [item.plan.size]
        return [
            Grid(unit.start, [0], size.height // self.step, size.width // self.step)
            for unit, size in zip(item.placements, sizes, strict=True)
        ]
