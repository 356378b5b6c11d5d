"""Qwen3-Omni's thinker. A video's frames and its sound merge token by token, at fractional time positions."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.families.parts.audio.qwen3_windows import ChunkedWindows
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
from mirada.families.parts.text.mrope import interleaved, on_three_axes, text_section
from mirada.families.parts.text.qwen import QWEN3_VL_SECTIONS, read_qwen3_moe
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.families.parts.vision.pixels import read_processors, read_resampling
from mirada.families.parts.vision.qwen_config import DeepStackConfig, read_qwen3_tower
from mirada.families.parts.vision.qwen_prompt import END, GROUNDING_TOKENS, IMAGE, START, VIDEO

SOUND_MARKERS = ("<|audio_start|>", "<|audio_end|>")


class Qwen3OmniLayout(OmniLayout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO, "audio": "<|audio_pad|>"}
    media_tokens = tuple(placeholders.values())
    markers = (START, END, *SOUND_MARKERS)
    shown_tokens = GROUNDING_TOKENS

    def __init__(self, checkpoint: Checkpoint) -> None:
        thinker = thinker_section(checkpoint.config, TEXT_DEFAULTS | {"hidden_size": 2048, "norm_topk_prob": True})
        text = text_section(thinker)
        text.require("sliding_window" not in text, "sliding_window", "null")
        self.decoder = on_three_axes(read_qwen3_moe(text), text, interleaved, QWEN3_VL_SECTIONS)

        image, video = read_processors(checkpoint)
        vision = thinker.section("vision_config")
        self.vision = read_qwen3_tower(vision, image)
        self.deepstack = DeepStackConfig.read(vision)
        self.output_parts = 1 + len(self.deepstack.layers)
        self._geometry = PatchGeometry(self.vision.patch, read_resampling(image, Resampling.BICUBIC), "thousandths")
        self.default_options = OmniOptions.read(image, video, self._geometry.token_side, self.decoder.context)

        audio = thinker.section("audio_config")
        # Unlike Whisper's keys, these have a bias.
        self.audio = dataclasses.replace(read_audio_tower(audio, self.decoder.width), unbiased=())
        self.audio_channels = audio.count("downsample_hidden_size", 480)
        self.windows = ChunkedWindows(audio, feature_extractor(checkpoint))
        self.sample_rate = self.windows.spectrum.sample_rate

        self._timeline = Timeline(
            geometry=self._geometry,
            windows=self.windows,
            positions_per_second=read_positions_per_second(thinker),
            turn_length=None,
            fractional=True,
            markers_together=False,
            tokens=self.placeholders,
            sound_markers=SOUND_MARKERS,
        )
