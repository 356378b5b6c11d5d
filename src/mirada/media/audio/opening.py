"""Opens sound: a file, a video's track, or samples that come with their rate."""

from typing import Any

from mirada.core.config.limits import DEFAULT_LIMITS, Limits
from mirada.core.errors import RequestError
from mirada.core.media import Samples
from mirada.media.audio.given import HOW_TO_PASS, GivenSamples
from mirada.media.audio.item import AudioItem
from mirada.media.cancelling import CheckCancelled, never_cancelled
from mirada.media.fetch.sources import content_of, is_source
from mirada.media.fetch.urls import Downloads


def open_audio(
    item: Any, rate: int, limits: Limits = DEFAULT_LIMITS, check_cancelled: CheckCancelled = never_cancelled
) -> AudioItem:
    """Opens and probes a path, URL, bytes or (samples, rate). `rate` is the one at which it will be heard."""
    if is_source(item):
        from mirada.media.audio.file import AudioFile  # This imports av, which is slow.

        return AudioFile(content_of(item, limits, Downloads(check_cancelled)), rate, limits, check_cancelled)
    if isinstance(item, tuple | list) and item and all(map(is_source, item)):
        raise RequestError("one recording is taken at a time, not a list of them")
    if isinstance(item, tuple | list) and len(item) == 2:
        return GivenSamples(item[0], item[1], rate, limits, check_cancelled)
    if isinstance(item, tuple | list) or hasattr(item, "__array__"):
        raise RequestError(f"audio samples need their rate, since there is no default; {HOW_TO_PASS}")
    raise RequestError(f"audio is a path, URL, bytes or (samples, rate), not {type(item).__name__}")


def read_audio(
    item: Any, rate: int, limits: Limits = DEFAULT_LIMITS, check_cancelled: CheckCancelled = never_cancelled
) -> tuple[Samples, tuple[str, ...]]:
    """All of the item's samples, and the warnings about it."""
    audio = open_audio(item, rate, limits, check_cancelled)
    return audio.samples(range(audio.probe.samples)), audio.probe.warnings
