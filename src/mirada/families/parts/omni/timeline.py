"""A video's frames and its sound share one clock, and their tokens take turns in the prompt."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.core.media import AudioProbe, MediaPlan, VideoProbe
from mirada.core.prompt import Floats, Positions
from mirada.families.base import PlacedItem
from mirada.families.parts.audio.windows import MelWindows, plan_sound
from mirada.families.parts.omni.config import OmniOptions
from mirada.families.parts.omni.positions import Span, span_positions
from mirada.families.parts.precomputed.grids import rate_of_spacing
from mirada.families.parts.video.frames import FrameOptions, Frames, choose_frames, stated_rate
from mirada.families.parts.video.pickers import in_groups_of
from mirada.families.parts.vision.geometry import PatchGeometry

_NOT_ASKED = "the video's sound is left out; set use_audio_in_video to true for the model to hear it, or to false"
_NO_SOUND = "the video has no sound between start and end, so only its pictures are used"

Times = npt.NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class ClipPlan(MediaPlan):
    """A video's, with or without its sound."""

    spacing: float
    """The seconds from one group of frames to the next, on average."""
    places: tuple[float, ...]
    """When each group appears, in spacings."""
    sound_tokens: int = 0

    @property
    def frame_tokens(self) -> int:
        return self.tokens - self.sound_tokens


@dataclass(frozen=True, kw_only=True)
class Timeline:
    geometry: PatchGeometry
    windows: MelWindows
    positions_per_second: float
    turn_length: int | None
    """The time positions for which frames, and then sound, hold the floor. None merges them token by token."""
    fractional: bool
    """Whether time positions keep their fractions."""
    markers_together: bool
    """Whether the two markers on each side of a video with sound share a position."""
    tokens: Mapping[str, str]
    """The media token of each modality."""
    sound_markers: tuple[str, str]

    def plan_video(self, probe: VideoProbe, options: OmniOptions) -> ClipPlan:
        frames = choose_frames(probe, options.frames, in_groups_of(self.geometry.patch.frames))
        seen = self.geometry.plan_video(probe, frames, options.video)
        warnings = seen.warnings
        sound = range(0)
        if probe.sound and options.use_audio_in_video:
            sound = _samples_between(probe.sound, options.frames)
            if not sound:
                warnings += (_NO_SOUND,)
        if probe.has_sound and options.use_audio_in_video is None:
            warnings += (_NOT_ASKED,)
        seen = dataclasses.replace(seen, warnings=warnings, temporal_factor=self._temporal_factor(frames.rate))
        if not sound:
            return self._on_the_clock(seen, frames, zero=frames.times[0])
        plan = self._on_the_clock(seen, frames, zero=options.frames.start)
        heard = plan_sound(self.windows, sound)
        return dataclasses.replace(
            plan,
            tokens=plan.tokens + heard.tokens,
            units=plan.units + heard.units,
            sound=heard.sound,
            duration=heard.duration,
            sound_tokens=heard.tokens,
        )

    def with_spacing(self, plan: MediaPlan, seconds: float) -> ClipPlan:
        """For a video whose groups of frames are that far apart."""
        factor = self._temporal_factor(rate_of_spacing(self.geometry, seconds))
        plan = dataclasses.replace(plan, temporal_factor=factor)
        return ClipPlan(**vars(plan), spacing=seconds, places=tuple(range(plan.units)))

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        """Only pictures shrink: sound is never cut short to fit."""
        if isinstance(plan, ClipPlan):
            plan = dataclasses.replace(plan, units=len(plan.places))
        return self.geometry.shrunk(plan, share)

    def token_order(self, plan: MediaPlan) -> npt.NDArray[np.int64] | None:
        """Tokens stand in the order of their turns, and within a turn frames go first."""
        if not isinstance(plan, ClipPlan) or not plan.sound_tokens:
            return None
        group_times = np.array(plan.places) * plan.spacing * self.positions_per_second
        frame_turns = np.repeat(group_times, plan.frame_tokens // len(plan.places))
        sound_turns = np.arange(float(plan.sound_tokens))
        if self.turn_length:
            frame_turns = _rising_by_one_at_most(frame_turns // self.turn_length)
            sound_turns //= self.turn_length
        return np.concatenate([frame_turns, sound_turns]).argsort(kind="stable").argsort()

    def expand(self, plan: MediaPlan) -> str:
        order = self.token_order(plan)
        if order is None:
            return self.tokens[plan.type] * plan.tokens
        assert isinstance(plan, ClipPlan)
        tokens = [self.tokens["video"]] * plan.tokens
        for place in order[plan.frame_tokens :].tolist():
            tokens[place] = self.tokens["audio"]
        opening, closing = self.sound_markers
        return opening + "".join(tokens) + closing

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        spans = []
        for plan, placements in items:
            start = min(placement.start for placement in placements)
            positions = self._row_positions(plan)
            order = self.token_order(plan)
            if order is None:
                spans.append(Span(start, positions, markers=1))
            else:
                spans.append(Span(start, positions[:, order.argsort()], markers=2))
        return span_positions(length, spans, self.markers_together)

    def _temporal_factor(self, rate: float) -> float:
        return self.positions_per_second * self.geometry.patch.frames / rate

    def _on_the_clock(self, plan: MediaPlan, frames: Frames, zero: float) -> ClipPlan:
        """`zero` is the second of the video at which the clock starts."""
        group = self.geometry.patch.frames
        rate = stated_rate(frames.rate) or frames.rate
        moments = _evened((np.array(frames.times) - zero) * rate)
        places = moments[::group] / group
        return ClipPlan(**vars(plan), spacing=group / rate, places=tuple(places.tolist()))

    def _row_positions(self, plan: MediaPlan) -> Floats:
        """[3, tokens], in the order of the item's units."""
        times = np.zeros(1, np.float32)
        sound_tokens = plan.tokens if plan.type == "audio" else 0
        if isinstance(plan, ClipPlan):
            sound_tokens = plan.sound_tokens
            times = np.array(plan.places, np.float32) * np.float32(plan.spacing) * np.float32(self.positions_per_second)
            if not self.fractional:
                times = np.floor(times)
        rows = np.arange(plan.size.height // self.geometry.token_side)
        columns = np.arange(plan.size.width // self.geometry.token_side)
        seen = np.reshape(np.meshgrid(times, rows, columns, indexing="ij"), (3, -1))
        heard = np.tile(np.arange(sound_tokens), (3, 1))
        return np.hstack([seen, heard]).astype(np.float32)


def _samples_between(probe: AudioProbe, part: FrameOptions) -> range:
    """The samples from the part's `start` up to its `end`."""
    first = round(min(part.start * probe.rate, probe.samples))
    last = round(min(part.end * probe.rate, probe.samples))
    return range(first, last)


def _rising_by_one_at_most(turns: Times) -> Times:
    """As in the reference, a token is at most one turn after the one before it."""
    index = np.arange(len(turns), dtype=np.float64)
    limited: Times = index + np.minimum.accumulate(turns - index)
    return limited


def _evened(moments: Times) -> Times:
    """Frames' times, in their mean interval. The reference counts them off evenly, which is kept wherever it is
    true to within one interval, or where a frame is shown twice because it was still on screen."""
    even = np.arange(len(moments)) + (moments[0] if moments[0] > 1 else 0)
    repeats = any(before == after for before, after in itertools.pairwise(moments))
    if repeats or np.abs(moments - even).max() <= 1:
        return even
    return moments.clip(0)
