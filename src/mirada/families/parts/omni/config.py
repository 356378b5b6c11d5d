"""Reads a thinker's configs and its processor's."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mirada.checkpoint.config import Config
from mirada.core.checks import check_request as check
from mirada.families.parts.audio.config import read_whisper_tower
from mirada.families.parts.video.frames import MOST_FPS
from mirada.families.parts.vision.budget import FRAME_TOKENS, FrameBudget, PixelBounds
from mirada.families.parts.vision.options import VisionOptions
from mirada.families.parts.vision.qwen_config import read_qwen2_cap, read_qwen_frames, read_qwen_image_budget
from mirada.layers.config import TowerConfig

TEXT_DEFAULTS = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_window_layers": 28,
}
_AUDIO_DEFAULTS = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120, "encoder_layers": 32}


@dataclass(frozen=True)
class OmniOptions(VisionOptions):
    use_audio_in_video: bool | None = None
    """None if the user has not chosen. The sound is then left out, as in the reference, but with a warning."""

    OWN_NAMES = ("load_audio_from_video", "use_audio_in_video")  # The first is transformers' newer name.

    @classmethod
    def read(cls, image: Config, video: Config, token_side: int, context: int) -> Self:
        # The saved bounds are meant for images, and the reference ignores them for a video.
        token_area = token_side**2
        each_frame = PixelBounds(128 * token_area, FRAME_TOKENS * token_area, video.flag("do_resize", True))
        return cls(
            image=read_qwen_image_budget(image),
            video=FrameBudget(each_frame, read_qwen2_cap(video, context)),
            frames=read_qwen_frames(video),
        )

    def override(self, given: Mapping[str, Any]) -> Self:
        options = super().override(given)
        for name in self.OWN_NAMES:
            if name in given:
                check.flag(name, given[name])
                options = dataclasses.replace(options, use_audio_in_video=given[name])
        return options


def thinker_section(config: Config, text_defaults: Mapping[str, Any]) -> Config:
    """It is a section beside the talker's, or the whole file if the thinker was saved alone."""
    thinker = config.section("thinker_config") if "thinker_config" in config else config
    text = thinker.section("text_config").over(text_defaults)
    return thinker.replace({"text_config": text.values})


def read_audio_tower(audio: Config, outputs: int) -> TowerConfig:
    """Its blocks are Whisper's."""
    tower = read_whisper_tower(audio.over(_AUDIO_DEFAULTS))
    audio.require(tower.width % 2 == 0 and tower.width > 2, "d_model", "even, and above 2")
    audio.require(audio.count("output_dim", 3584) == outputs, "output_dim", f"the text's hidden_size, {outputs}")
    return tower


def read_positions_per_second(thinker: Config) -> float:
    per_second = thinker.positive("position_id_per_seconds", 25)
    thinker.require(per_second <= MOST_FPS, "position_id_per_seconds", f"at most {MOST_FPS}")
    return per_second
