"""Sound as windows of log-mel frames, each of which an audio tower encodes on its own."""

import math
from collections.abc import Iterator
from typing import Protocol

from mirada.core.media import MediaPlan, Samples, Unit
from mirada.core.prompt import Floats
from mirada.families.parts.audio.spectrum import MelSpectrum


class MelWindows(Protocol):
    spectrum: MelSpectrum
    window: int
    """In frames."""

    def frames(self, samples: int) -> int:
        """How many frames that many samples make: at least enough for a token."""

    def tokens(self, frames: int) -> int: ...

    def features(self, samples: Samples) -> Floats:
        """[frames, bands]"""

    def cut(self, features: Floats) -> Iterator[Unit]:
        """From a whole clip's [frames, bands]."""


def plan_sound(windows: MelWindows, sound: range) -> MediaPlan:
    """For those samples."""
    tokens = windows.tokens(windows.frames(len(sound)))
    units = math.ceil(tokens / windows.tokens(windows.window))
    duration = len(sound) / windows.spectrum.sample_rate
    return MediaPlan(type="audio", tokens=tokens, units=units, sound=sound, duration=duration)
