"""Ernie sees a picture in its own shape. A video's times are not in its tokens or positions, but in its pixels."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from PIL.Image import Resampling

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import ImageProbe, MediaPlan, Unit, VideoProbe
from mirada.core.prompt import Positions
from mirada.families.base import Layout, PlacedItem, PrecomputedItem
from mirada.families.ernie.config import read_decoder, read_vision
from mirada.families.ernie.inputs import ClockPainter, pick_frames
from mirada.families.ernie.precomputed import read_items
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.video.frames import FrameOptions, choose_frames
from mirada.families.parts.vision.budget import FrameBudget, PixelBounds
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.families.parts.vision.options import VisionOptions
from mirada.families.parts.vision.pixels import (
    CLIP_MEAN,
    CLIP_STD,
    check_video_processor,
    image_processor,
    read_resampling,
)
from mirada.families.parts.vision.positions import positions_by_item
from mirada.media.image.item import Picture
from mirada.output.replies import ReplyFormat

IMAGE = "<|IMAGE_PLACEHOLDER|>"
VIDEO = "<|VIDEO_PLACEHOLDER|>"


def _framed(modality: str, text: str) -> str:
    return f"<|{modality.upper()}_START|>{text}<|{modality.upper()}_END|>"


_PLAIN_PLACEHOLDERS = {modality: _framed(modality, f"<|{modality}@placeholder|>") for modality in ("image", "video")}


@dataclass(frozen=True)
class ErnieOptions(VisionOptions):
    draw_on_frames: bool

    OWN_NAMES = ("draw_on_frames",)

    def override(self, given: Mapping[str, Any]) -> Self:
        options = super().override(given)
        draw = given.get("draw_on_frames", self.draw_on_frames)
        check.flag("draw_on_frames", draw)
        return dataclasses.replace(options, draw_on_frames=draw)


@dataclass(frozen=True, kw_only=True)
class PaintedPlan(MediaPlan):
    """A video whose frames get their times painted in."""


class ErnieLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": _framed("image", IMAGE), "video": _framed("video", VIDEO)}
    wrapped_placeholders: ClassVar[Mapping[str, str]] = _PLAIN_PLACEHOLDERS
    media_tokens: ClassVar[tuple[str, ...]] = (IMAGE, VIDEO)
    markers = ("<|IMAGE_START|>", "<|IMAGE_END|>", "<|VIDEO_START|>", "<|VIDEO_END|>")
    replies = ReplyFormat(answer=("<response>", "</response>"))

    def __init__(self, checkpoint: Checkpoint) -> None:
        image, video = self.processors(checkpoint)
        self._frame_token = VIDEO if VIDEO in self.media_tokens else IMAGE
        self.decoder = read_decoder(checkpoint.config, video_token=self._frame_token == VIDEO)
        self.vision = read_vision(checkpoint.config, image)
        self._geometry = PatchGeometry(self.vision.patch, read_resampling(image, Resampling.BICUBIC), boxes=None)
        font = video.get("font", "Roboto-Regular.ttf")
        video.require(isinstance(font, str), "font", "a file name")
        self._clock = ClockPainter(checkpoint, font)
        self.default_options = ErnieOptions(
            image=FrameBudget(PixelBounds.read(image, 4 * 28 * 28, 6177 * 28 * 28)),
            video=FrameBudget(PixelBounds.read(video, 299 * 28 * 28, 1196 * 28 * 28)),
            frames=FrameOptions.read(video, fps=2, min_frames=16, max_frames=180),
            draw_on_frames=video.flag("draw_on_frames", True),
        )

    def processors(self, checkpoint: Checkpoint) -> tuple[Config, Config]:
        """For images and for videos."""
        image = image_processor(checkpoint)
        video = checkpoint.processor("video_processor", "video_preprocessor_config.json")
        if video.values:
            check_video_processor(image, video, CLIP_MEAN, CLIP_STD)
        return image, video

    def override(self, options: ErnieOptions, given: Mapping[str, Any]) -> ErnieOptions:
        return options.override(given)

    def low_detail(self, options: ErnieOptions) -> ErnieOptions:
        return options.low_detail()

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        return self._geometry.shrunk(plan, share)

    def plan_image(self, probe: ImageProbe, options: ErnieOptions) -> MediaPlan:
        return self._geometry.plan_image(probe, options.image)

    def plan_video(self, probe: VideoProbe, options: ErnieOptions) -> MediaPlan:
        frames = choose_frames(probe, options.frames, pick_frames)
        plan = self._geometry.plan_video(probe, frames, options.video)
        if not options.draw_on_frames:
            return plan
        self._clock.require_font()
        return PaintedPlan(**vars(plan))

    def expand(self, plan: MediaPlan) -> str:
        token = IMAGE if plan.type == "image" else self._frame_token
        return _framed(plan.type, token * plan.tokens)

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterable[Unit]:
        if isinstance(plan, PaintedPlan):
            pictures = self._clock.paint(pictures, plan.timestamps or ())
        return self._geometry.units(pictures, plan)

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        return positions_by_item(length, items, self._geometry.token_side)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        return read_items(self._geometry, EncoderOutput(self.decoder.width), modality, given)


class OriginalErnieLayout(ErnieLayout):
    """For the files of the model's makers. Their placeholders are plain text, and frames take the token of images."""

    placeholders: ClassVar[Mapping[str, str]] = _PLAIN_PLACEHOLDERS
    wrapped_placeholders: ClassVar[Mapping[str, str]] = {}
    media_tokens = (IMAGE,)

    def processors(self, checkpoint: Checkpoint) -> tuple[Config, Config]:
        """Their processor ignores the bounds in its image processor's file, and pixels are always normalised."""
        pixels = checkpoint.json("preprocessor_config.json")
        own = checkpoint.json("processor_config.json")
        bounds = ("min_pixels", "max_pixels")
        image = {key: pixels.get(key) for key in ("image_mean", "image_std", "rescale_factor", "resample")}
        image |= {key: own.get(f"image_{key}") for key in bounds}
        video = {key: own.get(f"video_{key}") for key in (*bounds, "fps", "min_frames", "max_frames")}
        return Config(image, pixels.path), Config(video, f"{own.path}video_")

    def template_part(self, modality: str) -> dict[str, str]:
        return {"type": f"{modality}_url"}


def load_layout(checkpoint: Checkpoint) -> ErnieLayout:
    """The template tells which of the two forms a checkpoint has. Where there is none, the config does."""
    files = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
    text = "".join(checkpoint.text(file) or "" for file in files)
    original = "@placeholder|>" in text or (VIDEO not in text and "text_config" not in checkpoint.config)
    return OriginalErnieLayout(checkpoint) if original else ErnieLayout(checkpoint)
