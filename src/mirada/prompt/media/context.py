"""What all the media items of one request share."""

import functools
import hashlib
from dataclasses import dataclass

from mirada.core.adapters import Adapter
from mirada.core.config.limits import Limits
from mirada.core.media import WHITE, Colour
from mirada.core.timings import Timings
from mirada.media.cancelling import CheckCancelled
from mirada.media.fetch.urls import Downloads
from mirada.prompt.media.cache import MediaCache


@dataclass(frozen=True)
class MediaContext:
    limits: Limits
    cache: MediaCache
    timings: Timings
    salt: str | None
    """The request's `cache_salt`, which is part of every key."""
    check_cancelled: CheckCancelled
    background: Colour = WHITE
    """What shows through an image's transparent pixels."""
    adapter: Adapter | None = None

    def output_key(self, key: bytes) -> bytes:
        """From a unit's own key, that of its output with the request's adapter. Pixels are shared by all adapters."""
        if self.adapter is None or self.adapter.encoder is None:
            return key
        return hashlib.sha256(key + self.adapter.encoder.key).digest()

    @functools.cached_property
    def downloads(self) -> Downloads:
        return Downloads(self.check_cancelled)
