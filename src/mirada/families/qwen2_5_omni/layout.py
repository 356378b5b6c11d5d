"""The thinker of the Omni models: a Qwen that also hears. A video's frames and its sound share one clock."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import AudioProbe, MediaPlan, Samples, Unit, VideoProbe
from mirada.core.prompt import Floats, Positions
from mirada.families.base import PlacedItem
from mirada.families.frames import MOST_FPS, FrameOptions, Frames
from mirada.families.qwen2_5_omni.config import TEXT_DEFAULTS, read_audio_tower, thinker_section
from mirada.families.qwen2_5_omni.inputs import Windows
from mirada.families.qwen2_5_omni.positions import Span, span_positions
from mirada.families.qwen2_5_vl.layout import Qwen25VlLayout
from mirada.families.qwen2_vl.inputs import PixelBudget
from mirada.families.qwen2_vl.layout import Options, Qwen2VlLayout

_WITH_SOUND = ("load_audio_from_video", "use_audio_in_video")  # the first is transformers' newer name
_NOT_ASKED = "the video's sound is left out; set use_audio_in_video to true for the model to hear it, or to false"

Times = npt.NDArray[np.float64]


@dataclass(frozen=True)
class OmniOptions(Options):
    use_audio_in_video: bool | None = None
    """None if the user has not chosen. The sound is then left out, as in the reference, but with a warning."""


@dataclass(frozen=True, kw_only=True)
class ClipPlan(MediaPlan):
    spacing: float
    """The seconds from one group of frames to the next, on average."""
    places: tuple[float, ...]
    """When each group appears, in spacings."""
    sound_tokens: int = 0

    @property
    def frame_tokens(self) -> int:
        return self.tokens - self.sound_tokens


class OmniLayout(Qwen2VlLayout):
    """Goes before the layout of the vision model that a thinker is built on."""

    option_names = Qwen2VlLayout.option_names + _WITH_SOUND
    precomputed = "mirada.families.qwen2_5_omni.precomputed:OmniPrecomputed"

    sound_markers: ClassVar[tuple[str, str]]
    windows_class: ClassVar[type[Windows]] = Windows
    text_defaults: ClassVar[Mapping[str, Any]] = TEXT_DEFAULTS
    key_bias = False
    """In the audio tower."""
    fractional = False
    """Whether time positions keep their fractions."""
    markers_together = True
    """Whether the two markers on each side of a video with sound share a position."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.thinker = thinker_section(checkpoint.config, self.text_defaults)
        super().__init__(checkpoint)
        audio = self.thinker.section("audio_config")
        self.audio = read_audio_tower(audio, self.decoder.width, self.key_bias)
        self.windows = self.windows_class(audio, checkpoint.processor("feature_extractor", "preprocessor_config.json"))
        self.sample_rate = self.windows.rate
        self.per_second = self.thinker.positive("position_id_per_seconds", 25)
        self.thinker.require(self.per_second <= MOST_FPS, "position_id_per_seconds", f"at most {MOST_FPS}")
        self.default_options = OmniOptions(**vars(self.default_options))

    def read_config(self, config: Config, processor: Config) -> None:
        super().read_config(self.thinker, processor)

    def read_video_budget(self, processor: Config) -> PixelBudget:
        """The saved bounds are meant for images, and the reference ignores them here."""
        return PixelBudget(128 * self.step**2, 768 * self.step**2, processor.flag("do_resize", True))

    def override(self, options: Options, given: Mapping[str, Any]) -> Options:
        options = super().override(options, given)
        for name in _WITH_SOUND:
            if name in given:
                check.flag(name, given[name])
                options = OmniOptions(**vars(options) | {"use_audio_in_video": given[name]})
        return options

    def wants_sound(self, options: Options) -> bool:
        return isinstance(options, OmniOptions) and bool(options.use_audio_in_video)

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        """Only pictures shrink: sound is never cut short to fit."""
        pictures = dataclasses.replace(plan, units=len(plan.places)) if isinstance(plan, ClipPlan) else plan
        return super().shrunk(pictures, share)

    def plan_audio(self, probe: AudioProbe, options: Options) -> MediaPlan:
        return self._plan_sound(range(probe.samples))

    def _plan_sound(self, sound: range) -> MediaPlan:
        tokens, duration = self.windows.tokens(self.windows.frames(len(sound))), len(sound) / self.sample_rate
        return MediaPlan(type="audio", tokens=tokens, units=self.windows.count(tokens), sound=sound, duration=duration)

    def plan_frames(self, frames: Frames, probe: VideoProbe, options: Options) -> MediaPlan:
        """With sound, the clock starts where that does, at `start`."""
        seen, group = super().plan_frames(frames, probe, options), self.vision.patch.frames
        sound = _heard(probe.sound, options.frames) if probe.sound and self.wants_sound(options) else None
        if sound is not None and not sound:
            warning = "the video has no sound between start and end, so only its pictures are used"
            seen = dataclasses.replace(seen, warnings=(*seen.warnings, warning))
        if probe.has_sound and isinstance(options, OmniOptions) and options.use_audio_in_video is None:
            seen = dataclasses.replace(seen, warnings=(*seen.warnings, _NOT_ASKED))
        rate = float(Fraction(frames.rate).limit_denominator(10**6)) or frames.rate  # without the division's error
        moments = (np.array(frames.times) - (options.frames.start if sound else frames.times[0])) * rate
        plan = ClipPlan(**vars(seen), spacing=group / rate, places=tuple((_evened(moments)[::group] / group).tolist()))
        if not sound:
            return plan
        heard = self._plan_sound(sound)
        return dataclasses.replace(
            plan,
            tokens=plan.tokens + heard.tokens,
            units=plan.units + heard.units,
            sound=heard.sound,
            duration=heard.duration,
            sound_tokens=heard.tokens,
        )

    def temporal_factor(self, frames: Frames) -> float:
        return self.per_second * self.vision.patch.frames / frames.rate

    def sound_units(self, samples: Samples, plan: MediaPlan) -> Iterator[Unit]:
        return self.windows.cut(self.windows.features(samples))

    def turns(self, frames: Times, sound: Times) -> tuple[Times, Times]:
        """From the time positions of a clip's two kinds of token, the turn of each. Within one, frames go first."""
        return frames, sound

    def token_order(self, plan: MediaPlan) -> npt.NDArray[np.int64] | None:
        if not isinstance(plan, ClipPlan) or not plan.sound_tokens:
            return None
        times = np.repeat(np.array(plan.places) * plan.spacing * self.per_second, plan.frame_tokens // len(plan.places))
        turns = np.concatenate(self.turns(times, np.arange(float(plan.sound_tokens))))
        return turns.argsort(kind="stable").argsort()

    def expand(self, plan: MediaPlan) -> str:
        if not isinstance(plan, ClipPlan) or (order := self.token_order(plan)) is None:
            return super().expand(plan)
        kinds = np.full(plan.tokens, "video")
        kinds[order[plan.frame_tokens :]] = "audio"
        return "".join([self.sound_markers[0], *map(self.placeholders.__getitem__, kinds), self.sound_markers[1]])

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        spans = []
        for plan, placements in items:
            positions, order = self._row_positions(plan), self.token_order(plan)
            start = min(placement.start for placement in placements)
            spans.append(Span(start, positions, 1) if order is None else Span(start, positions[:, order.argsort()], 2))
        return span_positions(length, spans, self.markers_together)

    def _row_positions(self, plan: MediaPlan) -> Floats:
        """[3, tokens], in the order of the item's units."""
        times, heard = np.zeros(1, np.float32), plan.tokens if plan.type == "audio" else 0
        if isinstance(plan, ClipPlan):
            times = np.array(plan.places, np.float32) * np.float32(plan.spacing) * np.float32(self.per_second)
            times, heard = times if self.fractional else np.floor(times), plan.sound_tokens
        sides = (np.arange(side // self.step) for side in (plan.size.height, plan.size.width))
        seen = np.reshape(np.meshgrid(times, *sides, indexing="ij"), (3, -1))
        return np.hstack([seen, np.tile(np.arange(heard), (3, 1))]).astype(np.float32)


class Qwen25OmniLayout(OmniLayout, Qwen25VlLayout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": "<|IMAGE|>", "video": "<|VIDEO|>", "audio": "<|AUDIO|>"}
    media_tokens = tuple(placeholders.values())
    sound_markers = ("<|audio_bos|>", "<|audio_eos|>")
    markers = ("<|vision_bos|>", "<|vision_eos|>", *sound_markers)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.vision = dataclasses.replace(self.vision, qkv=("attn.q", "attn.k", "attn.v"))
        self._turn = int(self.per_second * self.thinker.positive("seconds_per_chunk", 2))
        self.thinker.require(self._turn > 0, "seconds_per_chunk", "at least one position long")

    def turns(self, frames: Times, sound: Times) -> tuple[Times, Times]:
        """They last two seconds. As in the reference, a token is at most one turn after the one before it."""
        index = np.arange(len(frames), dtype=np.float64)
        return index + np.minimum.accumulate(frames // self._turn - index), sound // self._turn


def _heard(probe: AudioProbe, part: FrameOptions) -> range:
    """The samples from `start` up to `end`."""
    return range(*(round(min(seconds * probe.rate, probe.samples)) for seconds in (part.start, part.end)))


def _evened(moments: Times) -> Times:
    """Frames' times, in their mean interval. The reference counts them off evenly, which is kept wherever it is
    true to within one interval, or where a frame is shown twice because it was still on screen."""
    even = np.arange(len(moments)) + (moments[0] if moments[0] > 1 else 0)
    repeats = any(before == after for before, after in itertools.pairwise(moments))
    return even if repeats or np.abs(moments - even).max() <= 1 else moments.clip(0)
