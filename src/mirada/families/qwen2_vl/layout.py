"""Qwen2-VL sees a picture in its own shape. A video is one grid of frame pairs, whose times are simply counted."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.media import ImageProbe, MediaPlan, Unit, VideoProbe
from mirada.core.prompt import Positions
from mirada.families.base import Layout, PlacedItem, PrecomputedItem
from mirada.families.parts.precomputed.grids import GridReader
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.text.qwen import read_qwen2_vl
from mirada.families.parts.video.frames import choose_frames
from mirada.families.parts.video.pickers import in_groups_of
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.families.parts.vision.options import VisionOptions
from mirada.families.parts.vision.pixels import read_processors, read_resampling
from mirada.families.parts.vision.positions import positions_by_item
from mirada.families.parts.vision.qwen_config import read_qwen2_options
from mirada.families.parts.vision.qwen_prompt import END, GROUNDING_TOKENS, IMAGE, START, VIDEO
from mirada.families.qwen2_vl.config import read_vision
from mirada.media.image.item import Picture


class Qwen2VlLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    media_tokens = (IMAGE, VIDEO)
    markers = (START, END)
    shown_tokens = GROUNDING_TOKENS

    def __init__(self, checkpoint: Checkpoint) -> None:
        image, video = read_processors(checkpoint)
        self.decoder = read_qwen2_vl(checkpoint.config)
        self.vision = read_vision(checkpoint.config.section("vision_config"), image)
        self.default_options = read_qwen2_options(image, video, self.decoder.context)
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
        frames = choose_frames(probe, options.frames, in_groups_of(self.vision.patch.frames))
        return self._geometry.plan_video(probe, frames, options.video)

    def expand(self, plan: MediaPlan) -> str:
        return self.placeholders[plan.type] * plan.tokens

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterable[Unit]:
        return self._geometry.units(pictures, plan)

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        return positions_by_item(length, items, self._geometry.token_side)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        return GridReader(self._geometry, EncoderOutput(self.decoder.width)).read(modality, given)
