"""The most that a request may bring, and from where. Only the engine's settings change these, never a request."""

from dataclasses import dataclass
from typing import Any, Self

from mirada.core.checks import check_setting
from mirada.core.config.fields import Count, check_fields, field_names
from mirada.core.errors import RequestError


@dataclass(frozen=True)
class Limits:
    bytes: Count = 1 << 30
    """The size of an item that is held in memory. A local video or audio file is read in place, without limit."""
    pixels: Count = 256_000_000
    """The pixels of an image, a page, or a video's frame."""
    pages: Count = 2000
    """The pages in a document, whether they are used or not."""
    document_pixels: Count = 5_000_000_000
    """The pixels in all the pages that are used of a document. An A4 page at 150 dpi has 2.2 million."""
    draw_seconds: Count = 10
    """The processor time to open a PDF or to draw one of its pages."""
    draw_bytes: Count = 1 << 30
    """The memory for that, besides the file and the page's pixels."""
    frames: Count = 3_000_000
    """The frames in a video, whether they are used or not."""
    seconds: Count = 24 * 3600
    audio_seconds: Count = 4 * 3600
    """The length of a recording, or of a video's sound. At 16 kHz an hour decodes to 230 MB."""
    samples: Count = 1 << 32
    """The samples in all of a recording's channels, at its own rate."""
    items: Count = 4096
    """The media items in one prompt."""
    fetch_seconds: Count = 30
    """The time for a download. Where `hosts` is set, it is for all of a request's downloads together."""
    fetch_bytes: Count = 256 << 20
    """Where `hosts` is set, the size of all of a request's downloads together."""
    folder: str | None = None
    """The setting allowed_local_media_path, with its links resolved."""
    hosts: tuple[str, ...] | None = None
    """The setting allowed_media_domains."""

    @classmethod
    def from_setting(cls, given: dict[str, Any] | None) -> Self:
        check_setting.names("key of media_limits", given or (), KEYS)
        limits = cls(**(given or {}))
        check_fields(limits, check_setting, "media_limits.")
        return limits

    def check(self, name: str, amount: float, what: str) -> None:
        """`what` states the amount, as in "the image has 400000000 pixels"."""
        limit = getattr(self, name)
        if amount > limit:
            raise RequestError(f"{what}, more than the limit of {limit} {name} (the setting media_limits.{name})")


DEFAULT_LIMITS = Limits()
KEYS = [name for name in field_names(Limits) if name not in ("folder", "hosts")]
"""The keys of the setting media_limits."""
