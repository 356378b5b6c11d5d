"""The media of Qwen3-VL and Qwen3.5. Time is text: each frame pair is an image of its own, after its timestamp."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.media import ImageProbe, MediaPlan, Unit, VideoProbe
from mirada.core.prompt import Positions
from mirada.families.base import Layout, PlacedItem, PrecomputedItem
from mirada.families.parts.precomputed.grids import GridReader
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.video.frames import choose_frames
from mirada.families.parts.video.pickers import pick_evenly
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.families.parts.vision.options import VisionOptions
from mirada.families.parts.vision.pixels import HALVES, read_processors, read_resampling
from mirada.families.parts.vision.positions import positions_by_unit
from mirada.families.parts.vision.qwen_config import DeepStackConfig, read_qwen3_options, read_qwen3_tower
from mirada.families.parts.vision.qwen_prompt import END, GROUNDING_TOKENS, IMAGE, START, VIDEO, timed_groups
from mirada.layers.config import DecoderConfig
from mirada.media.image.item import Picture


class Qwen3VisionLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    wrapped_placeholders: ClassVar[Mapping[str, str]] = {"video": START + VIDEO + END}
    media_tokens = (IMAGE, VIDEO)
    markers = (START, END)
    shown_tokens = GROUNDING_TOKENS

    def __init__(self, checkpoint: Checkpoint, decoder: DecoderConfig, deepstack: DeepStackConfig) -> None:
        image, video = read_processors(checkpoint, video_mean=HALVES, video_std=HALVES)
        vision = checkpoint.config.section("vision_config")
        self.decoder = decoder
        self.vision = read_qwen3_tower(vision, image)
        self.deepstack = deepstack
        self.output_parts = 1 + len(self.deepstack.layers)
        self.default_options = read_qwen3_options(image, video, self.decoder.context)
        self._geometry = PatchGeometry(self.vision.patch, read_resampling(image, Resampling.BICUBIC), "thousandths")

    def override(self, options: VisionOptions, given: Mapping[str, Any]) -> VisionOptions:
        return options.override(given)

    def low_detail(self, options: VisionOptions) -> VisionOptions:
        return options.low_detail()

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        return self._geometry.shrunk(plan, share)

    def plan_image(self, probe: ImageProbe, options: VisionOptions) -> MediaPlan:
        return self._geometry.plan_image(probe, options.image)

    def plan_video(self, probe: VideoProbe, options: VisionOptions) -> MediaPlan:
        frames = choose_frames(probe, options.frames, pick_evenly)
        return self._geometry.plan_video(probe, frames, options.video)

    def expand(self, plan: MediaPlan) -> str:
        if plan.timestamps is None:
            return self.placeholders[plan.type] * plan.tokens
        return timed_groups(plan, self.vision.patch.frames)

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterable[Unit]:
        return self._geometry.units(pictures, plan)

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        return positions_by_unit(length, items, self._geometry.token_side)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        output = EncoderOutput(self.decoder.width, self.output_parts)
        return GridReader(self._geometry, output, needs_timestamps=True).read(modality, given)
