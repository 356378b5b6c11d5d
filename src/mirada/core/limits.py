"""The most that a request may bring, and from where. Only the engine's settings change these, never a request."""

from dataclasses import dataclass
from typing import Any, Self

from mirada.core.checks import check_setting
from mirada.core.errors import RequestError

KEYS = (
    *("bytes", "pixels", "frames", "seconds", "audio_seconds", "samples", "items", "fetch_seconds", "fetch_bytes"),
    *("pages", "document_pixels", "draw_seconds", "draw_bytes"),
)


@dataclass(frozen=True)
class Limits:
    bytes: int = 1 << 30
    """Of an item that is held in memory. A local video or audio file is read in place, and has no such limit."""
    pixels: int = 256_000_000
    """Of an image, a page, or a video's frame."""
    pages: int = 2000
    """In a document, whether they are used or not."""
    document_pixels: int = 5_000_000_000
    """In all the pages that are used of a document. An A4 page at 150 dpi has 2.2 million."""
    draw_seconds: int = 10
    """Of processor time, to open a PDF or to draw one of its pages."""
    draw_bytes: int = 1 << 30
    """Of memory for that, besides the file and the page's pixels."""
    frames: int = 3_000_000
    """In a video, whether they are used or not."""
    seconds: int = 24 * 3600
    audio_seconds: int = 4 * 3600
    """Of a recording, or of a video's sound. At 16 kHz an hour decodes to 230 MB."""
    samples: int = 1 << 32
    """In all of a recording's channels, at its own rate."""
    items: int = 4096
    """In one prompt."""
    fetch_seconds: int = 30
    """For a download. Where `hosts` is set, for all of a request's downloads together."""
    fetch_bytes: int = 256 << 20
    """Where `hosts` is set, of all of a request's downloads together."""
    folder: str | None = None
    """The setting allowed_local_media_path, with its links resolved."""
    hosts: tuple[str, ...] | None = None
    """The setting allowed_media_domains."""

    @classmethod
    def from_setting(cls, given: dict[str, Any] | None) -> Self:
        check_setting.names("key of media_limits", given or (), KEYS)
        for name, value in (given or {}).items():
            check_setting.integer(f"media_limits.{name}", value, 1)
        return cls(**(given or {}))

    def check(self, name: str, amount: float, what: str) -> None:
        """`what` states the amount, as in "the image has 400000000 pixels"."""
        if amount > (limit := getattr(self, name)):
            raise RequestError(f"{what}, more than the limit of {limit} {name} (the setting media_limits.{name})")


DEFAULT_LIMITS = Limits()
