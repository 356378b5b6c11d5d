"""Sizes and positions are Qwen2-VL's. A video's times are not in its tokens or positions, but in its pixels."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import MediaPlan, Size, Unit, VideoProbe
from mirada.families.ernie.config import read_decoder, read_vision
from mirada.families.ernie.inputs import Clock, pick_frames
from mirada.families.frames import FrameOptions
from mirada.families.pixels import read_resampling
from mirada.families.qwen2_vl.config import check_video_processor
from mirada.families.qwen2_vl.inputs import PixelBudget
from mirada.families.qwen2_vl.layout import Options, Qwen2VlLayout
from mirada.families.replies import ReplyFormat
from mirada.media.image import Picture

IMAGE, VIDEO = "<|IMAGE_PLACEHOLDER|>", "<|VIDEO_PLACEHOLDER|>"
DRAW = "draw_on_frames"
_IMAGE_PIXELS, _VIDEO_PIXELS = (4 * 28 * 28, 6177 * 28 * 28), (299 * 28 * 28, 1196 * 28 * 28)
_FRAMES = {"fps": 2, "min_frames": 16, "max_frames": 180}


def _framed(modality: str, text: str) -> str:
    return f"<|{modality.upper()}_START|>{text}<|{modality.upper()}_END|>"


@dataclass(frozen=True)
class ErnieOptions(Options):
    painted: bool


@dataclass(frozen=True, kw_only=True)
class PaintedPlan(MediaPlan):
    """A video whose frames get their times painted in."""


class ErnieLayout(Qwen2VlLayout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": _framed("image", IMAGE), "video": _framed("video", VIDEO)}
    wrapped_placeholders: ClassVar[Mapping[str, str]] = {
        kind: _framed(kind, f"<|{kind}@placeholder|>") for kind in ("image", "video")
    }
    media_tokens: ClassVar[tuple[str, ...]] = (IMAGE, VIDEO)
    markers = tuple(f"<|{kind}_{end}|>" for kind in ("IMAGE", "VIDEO") for end in ("START", "END"))
    shown_tokens = ()
    replies = ReplyFormat(answer=("<response>", "</response>"))
    precomputed = "mirada.families.ernie.precomputed:ErniePrecomputed"
    option_names = (*Qwen2VlLayout.option_names, DRAW)

    def __init__(self, checkpoint: Checkpoint) -> None:
        image, video = self.processors(checkpoint)
        self.decoder = read_decoder(checkpoint.config, VIDEO in self.media_tokens)
        self.vision = read_vision(checkpoint.config, image)
        self.step = self.vision.patch.size * self.vision.patch.merge
        self._filter = read_resampling(image, self.resampling)
        video.require(isinstance(font := video.get("font", "Roboto-Regular.ttf"), str), "font", "a file name")
        self._clock = Clock(checkpoint, font)
        self.default_options = ErnieOptions(
            PixelBudget.read(image, *_IMAGE_PIXELS),
            PixelBudget.read(video, *_VIDEO_PIXELS),
            FrameOptions.read(video, **_FRAMES),
            video.flag(DRAW, True),
        )

    def processors(self, checkpoint: Checkpoint) -> tuple[Config, Config]:
        """For images and for videos."""
        image = checkpoint.processor("image_processor", "preprocessor_config.json")
        video = checkpoint.processor("video_processor", "video_preprocessor_config.json")
        if video.values:
            check_video_processor(image, video, self.video_mean, self.video_std)
        return image, video

    def override(self, options: Any, given: Mapping[str, Any]) -> Any:
        changed: Any = super().override(options, given)
        check.flag(DRAW, painted := given.get(DRAW, options.painted))
        return dataclasses.replace(changed, painted=painted)

    def box_scale(self, size: Size) -> None:
        return None

    def plan_video(self, probe: VideoProbe, options: Any) -> MediaPlan:
        plan = super().plan_video(probe, options)
        if not options.painted:
            return plan
        self._clock.font()
        return PaintedPlan(**vars(plan))

    def pick_frames(self, total: int, rate: float, options: FrameOptions) -> Sequence[int]:
        return pick_frames(total, rate, options)

    def expand(self, plan: MediaPlan) -> str:
        return _framed(plan.type, (IMAGE if plan.type == "image" else self.media_tokens[-1]) * plan.tokens)

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterator[Unit]:
        if isinstance(plan, PaintedPlan):
            pictures = self._clock.paint(pictures, plan.timestamps or ())
        return super().units(pictures, plan)


class OriginalLayout(ErnieLayout):
    """For the files of the model's makers. Their placeholders are plain text, and frames take the token of images."""

    placeholders: ClassVar[Mapping[str, str]] = ErnieLayout.wrapped_placeholders
    wrapped_placeholders: ClassVar[Mapping[str, str]] = {}
    media_tokens = (IMAGE,)

    def processors(self, checkpoint: Checkpoint) -> tuple[Config, Config]:
        """Their processor ignores the bounds in its image processor's file, and pixels are always normalised."""
        pixels, own = checkpoint.json("preprocessor_config.json"), checkpoint.json("processor_config.json")
        kept = {key: pixels.get(key) for key in ("image_mean", "image_std", "rescale_factor", "resample")}
        image = {key: own.get(f"image_{key}") for key in ("min_pixels", "max_pixels")}
        video = {key: own.get(f"video_{key}") for key in ("min_pixels", "max_pixels", *_FRAMES)}
        return Config(kept | image, pixels.path), Config(video, f"{own.path}video_")

    def template_part(self, modality: str) -> dict[str, str]:
        return {"type": f"{modality}_url"}


def load_layout(checkpoint: Checkpoint) -> ErnieLayout:
    """The template tells which of the two forms a checkpoint has. Where there is none, the config does."""
    files = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
    text = "".join(checkpoint.text(file) or "" for file in files)
    original = "@placeholder|>" in text or (VIDEO not in text and "text_config" not in checkpoint.config)
    return (OriginalLayout if original else ErnieLayout)(checkpoint)
