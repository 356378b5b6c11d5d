"""What the layouts of the Omni models do alike, once each has read its config."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.core.media import AudioProbe, ImageProbe, MediaPlan, Samples, Unit, VideoProbe
from mirada.core.prompt import Positions
from mirada.families.base import Layout, PlacedItem, PrecomputedItem
from mirada.families.parts.audio.windows import MelWindows, plan_sound
from mirada.families.parts.omni.config import (
    OmniOptions,
)
from mirada.families.parts.omni.precomputed import read_omni_items
from mirada.families.parts.omni.timeline import Timeline
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.media.image.item import Picture


class OmniLayout(Layout):
    windows: MelWindows
    _geometry: PatchGeometry
    _timeline: Timeline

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
