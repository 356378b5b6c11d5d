"""Qwen2.5-Omni's thinker. A video's frames and its sound take turns of two seconds, at whole time positions."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt
from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.media import AudioProbe, ImageProbe, MediaPlan, Samples, Unit, VideoProbe
from mirada.core.prompt import Positions
from mirada.families.base import Layout, PlacedItem, PrecomputedItem
from mirada.families.parts.audio.spectrum import feature_extractor
from mirada.families.parts.audio.windows import plan_sound
from mirada.families.parts.omni.config import (
    TEXT_DEFAULTS,
    OmniOptions,
    read_audio_tower,
    read_positions_per_second,
    thinker_section,
)
from mirada.families.parts.omni.precomputed import read_omni_items
from mirada.families.parts.omni.timeline import Timeline
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.text.qwen import read_qwen2_vl
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.families.parts.vision.pixels import read_processors, read_resampling
from mirada.families.parts.vision.qwen_config import read_qwen2_5_tower
from mirada.families.parts.vision.qwen_prompt import GROUNDING_TOKENS
from mirada.families.qwen2_5_omni.inputs import PooledWindows
from mirada.media.image.item import Picture

SOUND_MARKERS = ("<|audio_bos|>", "<|audio_eos|>")


class Qwen25OmniLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": "<|IMAGE|>", "video": "<|VIDEO|>", "audio": "<|AUDIO|>"}
    media_tokens = tuple(placeholders.values())
    markers = ("<|vision_bos|>", "<|vision_eos|>", *SOUND_MARKERS)
    shown_tokens = GROUNDING_TOKENS

    def __init__(self, checkpoint: Checkpoint) -> None:
        thinker = thinker_section(checkpoint.config, TEXT_DEFAULTS)
        self.decoder = read_qwen2_vl(thinker)

        image, video = read_processors(checkpoint)
        tower = read_qwen2_5_tower(thinker.section("vision_config"), image)
        self.vision = dataclasses.replace(tower, qkv=("attn.q", "attn.k", "attn.v"))
        self._geometry = PatchGeometry(tower.patch, read_resampling(image, Resampling.BICUBIC), "pixels")
        self.default_options = OmniOptions.read(image, video, self._geometry.token_side, self.decoder.context)

        audio = thinker.section("audio_config")
        self.audio = read_audio_tower(audio, self.decoder.width)
        self.windows = PooledWindows(audio, feature_extractor(checkpoint))
        self.sample_rate = self.windows.spectrum.sample_rate

        positions_per_second = read_positions_per_second(thinker)
        turn_length = int(positions_per_second * thinker.positive("seconds_per_chunk", 2))
        thinker.require(turn_length > 0, "seconds_per_chunk", "at least one position long")
        self._timeline = Timeline(
            geometry=self._geometry,
            windows=self.windows,
            positions_per_second=positions_per_second,
            turn_length=turn_length,
            fractional=False,
            markers_together=True,
            tokens=self.placeholders,
            sound_markers=SOUND_MARKERS,
        )

    def override(self, options: OmniOptions, given: Mapping[str, Any]) -> OmniOptions:
        return options.override(given)

    def low_detail(self, options: OmniOptions) -> OmniOptions:
        return options.low_detail()

    def wants_sound(self, options: OmniOptions) -> bool:
        return bool(options.use_audio_in_video)

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        return self._timeline.shrunk(plan, share)

    def plan_image(self, probe: ImageProbe, options: OmniOptions) -> MediaPlan:
        return self._geometry.plan_image(probe, options.image)

    def plan_video(self, probe: VideoProbe, options: OmniOptions) -> MediaPlan:
        return self._timeline.plan_video(probe, options)

    def plan_audio(self, probe: AudioProbe, options: OmniOptions) -> MediaPlan:
        return plan_sound(self.windows, range(probe.samples))

    def expand(self, plan: MediaPlan) -> str:
        return self._timeline.expand(plan)

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterable[Unit]:
        return self._geometry.units(pictures, plan)

    def sound_units(self, samples: Samples, plan: MediaPlan) -> Iterable[Unit]:
        return self.windows.cut(self.windows.features(samples))

    def token_order(self, plan: MediaPlan) -> npt.NDArray[np.int64] | None:
        return self._timeline.token_order(plan)

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        return self._timeline.positions(length, items)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        output = EncoderOutput(self.decoder.width, self.output_parts)
        return read_omni_items(self._timeline, output, modality, given)
