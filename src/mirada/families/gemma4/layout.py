"""A picture is one unit, and so are a video's frame and each 30 s of sound."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe, ImageProbe, MediaPlan, Samples, Size, Unit, VideoProbe
from mirada.families.base import Layout
from mirada.families.gemma4.config import (
    PictureTowerConfig,
    RawPictureConfig,
    RawSoundConfig,
    SoundTowerConfig,
    read_picture_tower,
    read_pixels,
    read_raw_pictures,
    read_raw_sound,
    read_sound_tower,
)
from mirada.families.gemma4.pictures import SOFT_TOKENS, SoftTokenOptions, shrunk_options, token_grid
from mirada.families.gemma4.sounds import MelCutter, SampleCutter, SoundCutter
from mirada.families.gemma4.text import read_text
from mirada.families.parts.audio.spectrum import feature_extractor
from mirada.families.parts.video.frames import choose_frames
from mirada.families.parts.video.pickers import in_groups_of
from mirada.families.parts.vision.pixels import image_processor, read_resampling, token_side
from mirada.media.image.item import Picture
from mirada.media.image.resizing import resized
from mirada.output.replies.format import GEMMA4_REPLIES

IMAGE = "<|image|>"
VIDEO = "<|video|>"
AUDIO = "<|audio|>"
IMAGE_START = "<|image>"
IMAGE_END = "<image|>"
AUDIO_START = "<|audio>"
AUDIO_END = "<audio|>"

_MEDIA_IDS = {"image_token_id": 258_880, "video_token_id": 258_884, "audio_token_id": 258_881}
_SOUND_IS_APART = "the video's sound is left out; send the file as audio too for the model to hear it"


class Gemma4Layout(Layout):
    """For the sizes that see but do not hear."""

    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    media_tokens: ClassVar[tuple[str, ...]] = (IMAGE, VIDEO)
    markers: ClassVar[tuple[str, ...]] = (IMAGE_START, IMAGE_END)
    replies = GEMMA4_REPLIES
    needs_bos = True

    default_options: SoftTokenOptions
    vision: PictureTowerConfig | RawPictureConfig
    audio: SoundTowerConfig | RawSoundConfig | None = None

    def __init__(self, checkpoint: Checkpoint, towers: bool) -> None:
        config = checkpoint.config
        tied = config.flag("tie_word_embeddings", True)  # The outer key decides.
        media_ids = tuple(config.count(key, default) for key, default in _MEDIA_IDS.items())
        self.text = read_text(config.section("text_config").replace({"tie_word_embeddings": tied}), media_ids)
        self.decoder = self.text.decoder
        self.longest_span = SOFT_TOKENS[-1]

        config.require("vision_config" in config, "vision_config", "an object")
        vision = config.section("vision_config")
        image = image_processor(checkpoint).over({"do_normalize": False})
        video = checkpoint.processor("video_processor", "video_preprocessor_config.json")
        pixels = read_pixels(vision, image)
        alike = "as for images, as must image_std, rescale_factor and do_normalize"
        video.require(read_pixels(vision, video) == pixels, "image_mean", alike)
        self.vision = read_picture_tower(vision, pixels) if towers else read_raw_pictures(vision, pixels)
        self._resampling = {
            "image": read_resampling(image, Resampling.BICUBIC),
            "video": read_resampling(video, Resampling.BICUBIC),
        }
        self.default_options = SoftTokenOptions.read(image, video)

    def override(self, options: SoftTokenOptions, given: Mapping[str, Any]) -> SoftTokenOptions:
        return options.override(given)

    def low_detail(self, options: SoftTokenOptions) -> SoftTokenOptions:
        return dataclasses.replace(options, image_tokens=SOFT_TOKENS[0])

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        return shrunk_options(plan, share)

    def plan_image(self, probe: ImageProbe, options: SoftTokenOptions) -> MediaPlan:
        size, tokens = self._scaled(probe.size, options.image_tokens)
        return MediaPlan(
            type="image", tokens=tokens, source_size=probe.size, size=size, units=1, warnings=probe.warnings
        )

    def plan_video(self, probe: VideoProbe, options: SoftTokenOptions) -> MediaPlan:
        frames = choose_frames(probe, options.frames, in_groups_of(1))
        size, tokens = self._scaled(probe.size, options.frame_tokens)
        warnings = frames.warnings
        if probe.has_sound and self.audio:
            warnings += (_SOUND_IS_APART,)
        return MediaPlan(
            type="video",
            tokens=tokens * len(frames.times),
            source_size=probe.size,
            size=size,
            units=len(frames.times),
            warnings=warnings,
            timestamps=frames.times,
        )

    def expand(self, plan: MediaPlan) -> str:
        picture = IMAGE_START + self.placeholders[plan.type] * plan.first_unit_tokens + IMAGE_END
        if plan.timestamps is None:
            return picture
        return " ".join(f"{_clock(seconds)} {picture}" for seconds in plan.timestamps)

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterator[Unit]:
        for pixels in resized(pictures, plan.size, self._resampling[plan.type], plan.units):
            yield Unit(pixels[None], plan.first_unit_tokens)

    def _scaled(self, source: Size, budget: int) -> tuple[Size, int]:
        """The size in pixels, and the tokens."""
        side = token_side(self.vision.patch)
        grid = token_grid(source, budget, side)
        longest = self.vision.positions // self.vision.patch.merge
        if max(grid) > longest:
            problem = f"the picture would be {max(grid)} tokens long, but the model has positions for {longest}"
            raise RequestError(f"{problem}; lower max_soft_tokens")
        return Size(grid.width * side, grid.height * side), grid.width * grid.height


class Gemma4AudioLayout(Gemma4Layout):
    """For the sizes that hear as well."""

    placeholders: ClassVar[Mapping[str, str]] = {**Gemma4Layout.placeholders, "audio": AUDIO}
    media_tokens = (*Gemma4Layout.media_tokens, AUDIO)
    markers = (*Gemma4Layout.markers, AUDIO_START, AUDIO_END)

    _cutter: SoundCutter

    def __init__(self, checkpoint: Checkpoint, towers: bool) -> None:
        super().__init__(checkpoint, towers)
        audio = checkpoint.config.section("audio_config")
        extractor = feature_extractor(checkpoint)
        if towers:
            self._cutter = MelCutter(extractor)
            self.audio = read_sound_tower(audio, self._cutter.bands)
        else:
            self.audio = read_raw_sound(audio, extractor)
            self._cutter = SampleCutter(self.audio.samples)

    def plan_audio(self, probe: AudioProbe, options: SoftTokenOptions) -> MediaPlan:
        tokens = self._cutter.unit_tokens(probe.samples)
        return MediaPlan(
            type="audio",
            tokens=sum(tokens),
            units=len(tokens),
            sound=range(probe.samples),
            duration=probe.samples / probe.rate,
        )

    def expand(self, plan: MediaPlan) -> str:
        if plan.sound is None:
            return super().expand(plan)
        clips = self._cutter.clips(self._cutter.unit_tokens(len(plan.sound)))
        return "".join(AUDIO_START + AUDIO * tokens + AUDIO_END for tokens in clips)

    def sound_units(self, samples: Samples, plan: MediaPlan) -> Iterator[Unit]:
        length = self._cutter.unit_samples
        for start in range(0, len(samples), length):
            own = samples[start : start + length]
            yield Unit(self._cutter.features(own), self._cutter.tokens(len(own)), modality="audio")


def load_layout(checkpoint: Checkpoint, towers: bool = True) -> Layout:
    layout = Gemma4AudioLayout if "audio_config" in checkpoint.config else Gemma4Layout
    return layout(checkpoint, towers)


def load_unified_layout(checkpoint: Checkpoint) -> Layout:
    return load_layout(checkpoint, towers=False)


def _clock(seconds: float) -> str:
    """MM:SS. A time that falls short of a whole second only by rounding counts as that second."""
    minutes, rest = divmod(int(round(seconds, 6)), 60)
    return f"{minutes:02d}:{rest:02d}"
