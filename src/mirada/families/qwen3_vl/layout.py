"""Qwen3-VL writes time as text: each frame pair is an image of its own, after its timestamp."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from mirada.checkpoint.config import Config
from mirada.core.media import MediaPlan, Size
from mirada.families.base import PlacedItem
from mirada.families.frames import FrameOptions
from mirada.families.grid import Grid, interleaved
from mirada.families.qwen2_vl.config import on_three_axes, read_patches, read_tower, text_section
from mirada.families.qwen2_vl.inputs import ABOVE_MIN_PIXELS, FRAME_TOKENS, FrameCap, PixelBudget, pick_evenly
from mirada.families.qwen2_vl.layout import END, START, VIDEO, Qwen2VlLayout
from mirada.families.qwen3 import config as qwen3
from mirada.layers.config import ACTIVATIONS, DecoderConfig, MlpConfig

TEXT_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}
MOE_DEFAULTS = {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}
_UNBOUNDED = PixelBudget(0, 2**40)


@dataclass(frozen=True)
class ClipBudget(PixelBudget):
    """Its own bounds are for all frames together, and only `size` sets them."""

    frame: PixelBudget = _UNBOUNDED
    """From a user's min_pixels and max_pixels, which mean for a frame what they mean for an image."""

    def override(self, given: Mapping[str, Any]) -> Self:
        each = {name: given[name] for name in ("min_pixels", "max_pixels") if name in given}
        total = super().override({name: value for name, value in given.items() if name not in each})
        return dataclasses.replace(total, frame=self.frame.override(each))

    def fit(self, size: Size, step: int, frames: int = 1) -> Size:
        if not self.do_resize:
            return super().fit(size, step)
        least = self.frame.min_pixels * frames or self.min_pixels
        most = min(self.frame.max_pixels * frames, self.max_pixels)
        scale = max(1, step / min(size))
        size = PixelBudget(min(least, most), most).fit(Size(*(int(side * scale) for side in size)), step, frames)
        return size if least <= most else PixelBudget(1, most).fit(size, step, frames)  # growing rounds up


class DeepStackLayout(Qwen2VlLayout):
    """Qwen3-VL's tower and decoder, without its way with video."""

    def read_config(self, config: Config, processor: Config) -> None:
        text = text_section(config).over(TEXT_DEFAULTS)
        self.decoder = on_three_axes(self.read_text(text), text, interleaved, [24, 20, 20])
        vision = config.section("vision_config")
        mlp = MlpConfig(
            hidden=vision.count("intermediate_size", 4304),
            activation=vision.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
            bias=True,
            up="linear_fc1",
            down="linear_fc2",
            gate=None,
        )
        self.vision = read_tower(
            vision, read_patches(vision, processor, 16), vision.count("hidden_size", 1152), 27, mlp
        )
        self.table_size = vision.count("num_position_embeddings", 2304)
        self.deepstack = vision.integers("deepstack_visual_indexes", [8, 16, 24])
        self.output_parts = 1 + len(self.deepstack)
        distinct = len({layer for layer in self.deepstack if layer >= 0}) == len(self.deepstack)
        vision.require(distinct, "deepstack_visual_indexes", "layers from 0 on, without repeats")

    def read_text(self, text: Config) -> DecoderConfig:
        return qwen3.read_decoder(text)


class Qwen3VlLayout(DeepStackLayout):
    wrapped_placeholders: ClassVar[Mapping[str, str]] = {"video": START + VIDEO + END}
    video_pixels = (128 * 32 * 32, 768 * 32 * 32)
    video_mean: ClassVar[list[float]] = [0.5] * 3
    video_std: ClassVar[list[float]] = [0.5] * 3

    def read_video_budget(self, processor: Config) -> PixelBudget:
        # The reference ignores min_pixels and max_pixels in this file.
        read = Config({key: processor.get(key) for key in ("size", "do_resize")}, processor.path)
        return ClipBudget.read(read, *self.video_pixels)

    def read_frame_cap(self, processor: Config) -> FrameCap:
        """It is off as in the reference, since the checkpoint's own bound is for the whole clip."""
        return FrameCap.read(processor, False, FRAME_TOKENS, self.context_length)

    def capped(self, budget: PixelBudget, cap: FrameCap, frames: int) -> PixelBudget:
        each = min(cap.max_video_tokens * self.step**2, budget.max_pixels // frames)
        return dataclasses.replace(budget, max_pixels=frames * max(each, int(budget.min_pixels * ABOVE_MIN_PIXELS)))

    def pick_frames(self, total: int, rate: float, options: FrameOptions) -> Sequence[int]:
        return pick_evenly(total, rate, options)

    def frame_size(self, size: Size, frames: int, budget: PixelBudget) -> Size:
        return budget.fit(size, self.step, frames)

    def expand(self, plan: MediaPlan) -> str:
        if plan.timestamps is None:
            return super().expand(plan)
        group, block = self.vision.patch.frames, START + VIDEO * (plan.tokens // plan.units) + END
        spans = zip(plan.timestamps[::group], plan.timestamps[group - 1 :: group], strict=True)
        return "".join(f"<{(first + last) / 2:.1f} seconds>{block}" for first, last in spans)

    def grids(self, item: PlacedItem) -> list[Grid]:
        size = item.plan.size
        return [Grid(unit.start, [0], size.height // self.step, size.width // self.step) for unit in item.placements]


class Qwen3VlMoeLayout(Qwen3VlLayout):
    def read_text(self, text: Config) -> DecoderConfig:
        renormalised = Config({**text.values, "norm_topk_prob": True}, text.path)  # whatever the config says
        return qwen3.read_moe_decoder(renormalised.over(MOE_DEFAULTS))
