"""GLM writes time as text: each frame pair is an image of its own, followed by its second."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from PIL.Image import Resampling

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.media import ImageProbe, MediaPlan, Unit, VideoProbe
from mirada.core.prompt import Positions
from mirada.families.base import Layout, PlacedItem, PrecomputedItem
from mirada.families.parts.glm.frames import BY_LENGTH, pick_frames
from mirada.families.parts.precomputed.grids import GridReader
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.video.frames import MOST_FRAMES, FrameOptions, choose_frames
from mirada.families.parts.vision.budget import PixelBounds, VideoBudget
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.families.parts.vision.options import VisionOptions
from mirada.families.parts.vision.pixels import read_processors, read_resampling
from mirada.families.parts.vision.positions import positions_by_unit
from mirada.layers.config import DecoderConfig, MlpConfig, VisionConfig
from mirada.media.image.item import Picture

IMAGE = "<|image|>"
IMAGE_START = "<|begin_of_image|>"
IMAGE_END = "<|end_of_image|>"
VIDEO = "<|video|>"
VIDEO_START = "<|begin_of_video|>"
VIDEO_END = "<|end_of_video|>"


class GlmVisionLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    wrapped_placeholders: ClassVar[Mapping[str, str]] = {"video": VIDEO_START + VIDEO + VIDEO_END}
    media_tokens = (IMAGE, VIDEO)
    markers = (IMAGE_START, IMAGE_END, VIDEO_START, VIDEO_END)

    def __init__(self, checkpoint: Checkpoint, decoder: DecoderConfig, vision: VisionConfig, merger_width: int) -> None:
        """`merger_width` is that of the MLP which ends the encoder."""
        image, video = read_processors(checkpoint)
        self.decoder = decoder
        self.vision = vision
        self.merger = MlpConfig(hidden=merger_width, activation=vision.mlp.activation, bias=False)
        self._geometry = PatchGeometry(self.vision.patch, read_resampling(image, Resampling.BICUBIC), "thousandths")

        # GLM-4.6V is the same network with another processor, which picks frames and writes times in another way.
        is_4_6 = _has_4_6_processor(checkpoint, image, video)
        self._times_in_tenths = is_4_6
        self._picker = functools.partial(pick_frames, longest=video.positive("max_duration", 300))
        fps = FrameOptions.read(video, fps=2, min_frames=1, max_frames=MOST_FRAMES).fps
        steady = FrameOptions(fps, min_frames=1, max_frames=MOST_FRAMES)  # The saved counts are never used.
        self.default_options = VisionOptions(
            # An image counts as the two frames that it is repeated to.
            image=VideoBudget(PixelBounds.read(image, 112 * 112, 15000 * 28 * 28)),
            video=VideoBudget(PixelBounds.read_size(video, 112 * 112, 2 * 30000 * 28 * 28)),
            frames=BY_LENGTH if _names_4_6_class(video, "video_processor_type", is_4_6) else steady,
        )

    def override(self, options: VisionOptions, given: Mapping[str, Any]) -> VisionOptions:
        return options.override(given)

    def low_detail(self, options: VisionOptions) -> VisionOptions:
        return options.low_detail()

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        return self._geometry.shrunk(plan, share)

    def plan_image(self, probe: ImageProbe, options: VisionOptions) -> MediaPlan:
        return self._geometry.plan_image(probe, options.image)

    def plan_video(self, probe: VideoProbe, options: VisionOptions) -> MediaPlan:
        frames = choose_frames(probe, options.frames, self._picker)
        return self._geometry.plan_video(probe, frames, options.video)

    def expand(self, plan: MediaPlan) -> str:
        if plan.timestamps is None:
            return IMAGE * plan.tokens
        pair = IMAGE_START + IMAGE * (plan.tokens // plan.units) + IMAGE_END
        labels = (f"{time:.1f} seconds" if self._times_in_tenths else str(int(time)) for time in plan.timestamps[::2])
        return VIDEO_START + "".join(pair + label for label in labels) + VIDEO_END

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterable[Unit]:
        return self._geometry.units(pictures, plan)

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        return positions_by_unit(length, items, self._geometry.token_side)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        reader = GridReader(self._geometry, EncoderOutput(self.decoder.width), needs_timestamps=True)
        return reader.read(modality, given)


def _has_4_6_processor(checkpoint: Checkpoint, image: Config, video: Config) -> bool:
    """The first file that names a processor decides, and without one the model's type does."""
    files = (checkpoint.json("processor_config.json"), image, video, checkpoint.json("tokenizer_config.json"))
    named = next((file for file in files if "processor_class" in file), checkpoint.config)
    by_type = checkpoint.config.get("model_type") in ("glm46v", "glm_ocr")
    is_4_6 = _names_4_6_class(named, "processor_class", by_type)
    _names_4_6_class(image, "image_processor_type", is_4_6)  # Both see images alike, but any other is refused.
    return is_4_6


def _names_4_6_class(settings: Config, key: str, default: bool) -> bool:
    """A class that is neither GLM-4V's nor GLM-4.6V's is refused."""
    name = str(settings.get(key, "Glm46V" if default else "Glm4v"))
    settings.require(name.startswith(("Glm4v", "Glm46V")), key, "a Glm4v or Glm46V class")
    return name.startswith("Glm46V")
