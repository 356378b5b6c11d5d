"""GLM-4V writes time as text: each frame pair is an image of its own, followed by its second."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.media import MediaPlan
from mirada.families.frames import MOST_FRAMES, FrameOptions
from mirada.families.glm4v import config as glm4v
from mirada.families.glm4v.inputs import BY_LENGTH, PairBudget, pick
from mirada.families.pixels import CLIP_MEAN, CLIP_STD
from mirada.families.qwen2_vl.config import processors, text_section
from mirada.families.qwen2_vl.layout import LOW_DETAIL_PIXELS, Options
from mirada.families.qwen3_vl.layout import Qwen3VlLayout
from mirada.families.replies import ReplyFormat
from mirada.families.replies.tagged_calls import TaggedCalls
from mirada.families.replies.tags import GLM_TAGS
from mirada.layers.config import DecoderConfig

IMAGE, START, END = "<|image|>", "<|begin_of_image|>", "<|end_of_image|>"
VIDEO, VIDEO_START, VIDEO_END = "<|video|>", "<|begin_of_video|>", "<|end_of_video|>"


class Glm4vLayout(Qwen3VlLayout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    wrapped_placeholders: ClassVar[Mapping[str, str]] = {"video": VIDEO_START + VIDEO + VIDEO_END}
    media_tokens = (IMAGE, VIDEO)
    markers = (START, END, VIDEO_START, VIDEO_END)
    shown_tokens = ("<|begin_of_box|>", "<|end_of_box|>")
    replies = ReplyFormat(TaggedCalls(GLM_TAGS), thinks_unasked=True, answer=("<answer>", "</answer>"))

    video_pixels = (112 * 112, 2 * 30000 * 28 * 28)
    video_mean: ClassVar[list[float]] = CLIP_MEAN
    video_std: ClassVar[list[float]] = CLIP_STD

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        image, video = processors(checkpoint)
        # GLM-4.6V is the same network with another processor.
        files = (checkpoint.json("processor_config.json"), image, video, checkpoint.json("tokenizer_config.json"))
        named = next((file for file in files if "processor_class" in file), checkpoint.config)
        self._in_tenths = _is_newer(named, "processor_class", checkpoint.config.get("model_type") == "glm46v")
        _is_newer(image, "image_processor_type", self._in_tenths)
        self._longest = video.positive("max_duration", 300)
        steady = FrameOptions(self.default_options.frames.fps, 1, MOST_FRAMES)  # the saved num_frames is never used
        self.default_options = Options(
            PairBudget.read(image, 112 * 112, 15000 * 28 * 28),
            self.default_options.video,
            BY_LENGTH if _is_newer(video, "video_processor_type", self._in_tenths) else steady,
        )

    def read_config(self, config: Config, processor: Config) -> None:
        text, vision = text_section(config), config.section("vision_config").over(glm4v.VISION_DEFAULTS)
        self.decoder, self.vision = self.read_text(text), glm4v.read_vision(vision, processor)
        self.table_size = (vision.count("image_size") // self.vision.patch.size) ** 2
        self.merger = dataclasses.replace(self.vision.mlp, hidden=vision.count("intermediate_size"))
        self.has_draft_layer = bool(text.get("num_nextn_predict_layers"))

    def read_text(self, text: Config) -> DecoderConfig:
        return glm4v.read_dense_decoder(text)

    def low_detail(self, options: Options) -> Options:
        assert isinstance(options.image, PairBudget)
        most = min(options.image.frame.max_pixels, LOW_DETAIL_PIXELS)
        return dataclasses.replace(options, image=options.image.override({"max_pixels": most, "do_resize": True}))

    def pick_frames(self, total: int, rate: float, options: FrameOptions) -> Sequence[int]:
        return pick(total, rate, options, self._longest)

    def expand(self, plan: MediaPlan) -> str:
        if plan.timestamps is None:
            return IMAGE * plan.tokens
        pair = START + IMAGE * (plan.tokens // plan.units) + END
        labels = (f"{time:.1f} seconds" if self._in_tenths else str(int(time)) for time in plan.timestamps[::2])
        return VIDEO_START + "".join(pair + label for label in labels) + VIDEO_END


class Glm4vMoeLayout(Glm4vLayout):
    def read_text(self, text: Config) -> DecoderConfig:
        return glm4v.read_moe_decoder(text)


def _is_newer(settings: Config, key: str, default: bool) -> bool:
    """Whether the class that `key` names is GLM-4.6V's. One of neither kind is refused."""
    name = str(settings.get(key, "Glm46V" if default else "Glm4v"))
    settings.require(name.startswith(("Glm4v", "Glm46V")), key, "a Glm4v or Glm46V class")
    return name.startswith("Glm46V")
