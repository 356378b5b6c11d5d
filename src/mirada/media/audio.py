"""Opens sound: a file, a video's track, or samples that come with their rate."""

from collections.abc import Callable
from typing import Any

from mirada.core.errors import RequestError
from mirada.core.limits import DEFAULT_LIMITS, Limits
from mirada.core.media import Samples
from mirada.media.audio_given import HOW_TO_PASS, GivenSamples
from mirada.media.audio_item import AudioItem, NoSound
from mirada.media.sources import content_of, is_source
from mirada.media.urls import Downloads

__all__ = ["AudioItem", "NoSound", "open_audio", "read_audio"]


def open_audio(
    item: Any, rate: int, limits: Limits = DEFAULT_LIMITS, go_on: Callable[[], None] = lambda: None
) -> AudioItem:
    """From a path, URL, bytes or (samples, rate). `go_on` is called during long work, and may raise to end it."""
    if is_source(item):
        from mirada.media.audio_file import AudioFile  # imports av, which is slow

        return AudioFile(content_of(item, limits, Downloads(go_on)), rate, limits, go_on)
    if isinstance(item, tuple | list) and item and all(map(is_source, item)):
        raise RequestError("one recording is taken at a time, not a list of them")
    if isinstance(item, tuple | list) and len(item) == 2:
        return GivenSamples(item[0], item[1], rate, limits, go_on)
    if isinstance(item, tuple | list) or hasattr(item, "__array__"):
        raise RequestError(f"audio samples need their rate, since there is no default; {HOW_TO_PASS}")
    raise RequestError(f"audio is a path, URL, bytes or (samples, rate), not {type(item).__name__}")


def read_audio(
    item: Any, rate: int, limits: Limits = DEFAULT_LIMITS, go_on: Callable[[], None] = lambda: None
) -> tuple[Samples, tuple[str, ...]]:
    """All of the item's samples, and the warnings about it."""
    audio = open_audio(item, rate, limits, go_on)
    return audio.samples(range(audio.probe.samples)), audio.probe.warnings
