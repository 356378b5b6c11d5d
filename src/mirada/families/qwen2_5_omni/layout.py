"""Qwen2.5-Omni's thinker. A video's frames and its sound take turns of two seconds, at whole time positions."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.families.parts.audio.spectrum import feature_extractor
from mirada.families.parts.omni.config import (
    TEXT_DEFAULTS,
    OmniOptions,
    read_audio_tower,
    read_positions_per_second,
    thinker_section,
)
from mirada.families.parts.omni.layout import OmniLayout
from mirada.families.parts.omni.timeline import Timeline
from mirada.families.parts.text.qwen import read_qwen2_vl
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.families.parts.vision.pixels import read_processors, read_resampling
from mirada.families.parts.vision.qwen_config import read_qwen2_5_tower
from mirada.families.parts.vision.qwen_prompt import GROUNDING_TOKENS
from mirada.families.qwen2_5_omni.inputs import PooledWindows

SOUND_MARKERS = ("<|audio_bos|>", "<|audio_eos|>")


class Qwen25OmniLayout(OmniLayout):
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
