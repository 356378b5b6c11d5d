"""Qwen3-VL writes time as text: each frame pair is an image of its own, after its timestamp."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.media import MediaPlan, Size
from mirada.families.base import PlacedItem
from mirada.families.frames import FrameOptions
from mirada.families.grid import Grid, interleaved
from mirada.families.qwen2_vl.config import (
    check_video_processor,
    on_three_axes,
    processors,
    read_patches,
    read_tower,
    text_section,
)
from mirada.families.qwen2_vl.inputs import PixelBudget, frames_wanted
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


class Qwen3VlLayout(Qwen2VlLayout):
    wrapped_placeholders: ClassVar[Mapping[str, str]] = {"video": START + VIDEO + END}
    video_pixels = (128 * 32 * 32, 768 * 32 * 32)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        image, video = processors(checkpoint)
        check_video_processor(image, video, [0.5] * 3, [0.5] * 3)
        # The reference ignores min_pixels and max_pixels in this file.
        budget = PixelBudget.read(Config({"size": video.get("size")}, video.path), *self.video_pixels)
        self.default_options = dataclasses.replace(self.default_options, video=budget)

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
        vision.require(len(set(self.deepstack)) == len(self.deepstack), "deepstack_visual_indexes", "without repeats")

    def read_text(self, text: Config) -> DecoderConfig:
        return qwen3.read_decoder(text)

    def pick_frames(self, total: int, rate: float, options: FrameOptions) -> Sequence[int]:
        indices: list[int] = np.linspace(0, total - 1, frames_wanted(total, rate, options)).round().astype(int).tolist()
        return indices

    def frame_size(self, size: Size, frames: int, budget: PixelBudget) -> Size:
        """The budget is for all frames together."""
        scale = max(1, self.step / min(size))
        return budget.fit(Size(int(size.width * scale), int(size.height * scale)), self.step, frames)

    def video_area(self, area: int, frames: int) -> int:
        return area * frames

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
