"""Pictures keep their shape, at any size that is a multiple of the token's. A video is a run of frame pairs."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Resampling

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit, VideoProbe
from mirada.core.prompt import Positions
from mirada.families.base import Layout, PlacedItem
from mirada.families.frames import FrameOptions, Frames, choose_frames
from mirada.families.grid import Grid, grid_positions
from mirada.families.pixels import CLIP_MEAN, CLIP_STD, read_resampling
from mirada.families.qwen2_vl import config as qwen2_vl
from mirada.families.qwen2_vl.inputs import (
    ABOVE_MIN_PIXELS,
    CONTEXT_TOKENS,
    FRAME_TOKENS,
    VIDEO_SHARE,
    FrameCap,
    PixelBudget,
    pick_in_groups,
)
from mirada.media.image import Picture
from mirada.media.resizing import resized

IMAGE, VIDEO, START, END = "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
LOW_DETAIL_PIXELS = 512 * 512


@dataclass(frozen=True)
class Options:
    image: PixelBudget
    video: PixelBudget
    frames: FrameOptions
    cap: FrameCap | None = dataclasses.field(default=None, kw_only=True)
    """None in the families of other makers."""


class Qwen2VlLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    media_tokens: ClassVar[tuple[str, ...]] = (IMAGE, VIDEO)
    markers: ClassVar[tuple[str, ...]] = (START, END)
    precomputed = "mirada.families.qwen2_vl.precomputed:QwenPrecomputed"
    shown_tokens = tuple(f"<|{kind}_{end}|>" for kind in ("object_ref", "box", "quad") for end in ("start", "end"))

    option_names: ClassVar[tuple[str, ...]] = PixelBudget.NAMES + FrameOptions.NAMES
    video_pixels = (128 * 28 * 28, 768 * 28 * 28)
    """The reference's bounds where the checkpoint gives none."""
    video_mean: ClassVar[list[float]] = CLIP_MEAN
    video_std: ClassVar[list[float]] = CLIP_STD
    resampling = Resampling.BICUBIC

    def __init__(self, checkpoint: Checkpoint) -> None:
        image, video = qwen2_vl.processors(checkpoint)
        self.read_config(checkpoint.config, image)
        qwen2_vl.check_video_processor(image, video, self.video_mean, self.video_std)
        self.step = self.vision.patch.size * self.vision.patch.merge
        self._filter = read_resampling(image, self.resampling)
        self.default_options = Options(
            PixelBudget.read(image, 56 * 56, 1280 * 28 * 28),
            self.read_video_budget(video),
            FrameOptions.read(video, fps=2, min_frames=4, max_frames=768),
            cap=self.read_frame_cap(video),
        )

    def read_config(self, config: Config, processor: Config) -> None:
        self.decoder = qwen2_vl.read_decoder(config)
        self.vision = qwen2_vl.read_vision(config.section("vision_config"), processor)

    def read_video_budget(self, processor: Config) -> PixelBudget:
        return PixelBudget.read(processor, *self.video_pixels)

    def read_frame_cap(self, processor: Config) -> FrameCap:
        """It is on, since the published checkpoints give each frame the budget of an image."""
        return FrameCap.read(processor, True, CONTEXT_TOKENS, self.context_length)

    def override(self, options: Options, given: Mapping[str, Any]) -> Options:
        check.names("processor option", given, self.option_names + (FrameCap.NAMES if options.cap else ()))
        image, video = options.image.override(given), options.video.override(given)
        cap = options.cap and options.cap.override(given)
        return dataclasses.replace(options, image=image, video=video, frames=options.frames.override(given), cap=cap)

    def low_detail(self, options: Options) -> Options:
        most = min(options.image.max_pixels, LOW_DETAIL_PIXELS)
        return dataclasses.replace(options, image=options.image.override({"max_pixels": most, "do_resize": True}))

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        """A video gives up frames and area alike."""
        units = max(1, int(plan.units * math.sqrt(share)))
        area = max(self.step**2, int(plan.size.width * plan.size.height * min(1, share * plan.units / units)))
        frames = units * self.vision.patch.frames
        bounds = {"min_pixels": 1, "max_pixels": area, "do_resize": True}
        return bounds | ({"num_frames": frames, "do_sample_frames": True} if units < plan.units else {})

    def box_scale(self, size: Size) -> Size | None:
        return Size(1000, 1000)

    def plan_image(self, probe: ImageProbe, options: Options) -> MediaPlan:
        size = options.image.fit(probe.size, self.step)
        tokens = self._tokens(size)
        return MediaPlan(
            type="image",
            tokens=tokens,
            source_size=probe.size,
            size=size,
            units=1,
            warnings=probe.warnings,
            box_scale=self.box_scale(size),
        )

    def plan_video(self, probe: VideoProbe, options: Options) -> MediaPlan:
        return self.plan_frames(choose_frames(probe, options.frames, self.pick_frames), probe, options)

    def plan_frames(self, frames: Frames, probe: VideoProbe, options: Options) -> MediaPlan:
        group = self.vision.patch.frames
        times = frames.times + frames.times[-1:] * (-len(frames.times) % group)
        budget = options.video
        if options.cap and options.cap.cap_pixels_per_frame:
            budget = self.capped(budget, options.cap, len(frames.times))
        size = self.frame_size(probe.size, len(times), budget)
        units = len(times) // group
        return MediaPlan(
            type="video",
            tokens=units * self._tokens(size),
            source_size=probe.size,
            size=size,
            units=units,
            warnings=frames.warnings,
            box_scale=self.box_scale(size),
            timestamps=times,
            temporal_factor=self.temporal_factor(frames),
        )

    def pick_frames(self, total: int, rate: float, options: FrameOptions) -> Sequence[int]:
        return pick_in_groups(total, rate, options, self.vision.patch.frames)

    def capped(self, budget: PixelBudget, cap: FrameCap, frames: int) -> PixelBudget:
        """The frames share most of the context. Each also has a ceiling, unless the user has chosen one."""
        most = int(cap.max_video_tokens * self.step**2 * VIDEO_SHARE) * self.vision.patch.frames // frames
        if not cap.area_asked:
            most = min(most, FRAME_TOKENS * self.step**2)
        most = max(most, int(budget.min_pixels * ABOVE_MIN_PIXELS))
        return dataclasses.replace(budget, max_pixels=min(most, budget.max_pixels))

    def frame_size(self, size: Size, frames: int, budget: PixelBudget) -> Size:
        return budget.fit(size, self.step)

    def temporal_factor(self, frames: Frames) -> float | None:
        return None

    def expand(self, plan: MediaPlan) -> str:
        return self.placeholders[plan.type] * plan.tokens

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterator[Unit]:
        """An image's one frame is repeated to fill its group on the device."""
        frames = resized(pictures, plan.size, self._filter, len(plan.timestamps or [0]))
        while group := list(itertools.islice(frames, self.vision.patch.frames)):
            yield Unit(np.stack(group), self._tokens(plan.size))

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        return grid_positions(length, (grid for item in items for grid in self.grids(item)))

    def grids(self, item: PlacedItem) -> list[Grid]:
        plan = item.plan
        times = np.floor(np.arange(plan.units, dtype=np.float32) * np.float32(plan.temporal_factor or 1))
        return [
            Grid(item.placements[0].start, times.tolist(), plan.size.height // self.step, plan.size.width // self.step)
        ]

    def _tokens(self, size: Size) -> int:
        return size.width * size.height // self.step**2
