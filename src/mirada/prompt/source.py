"""Where an item's pixels or samples come from. A file that was seen before is known by its content, and not opened."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import WHITE, AudioProbe, Colour, Question, Samples, VideoProbe
from mirada.core.timings import Timings
from mirada.media.audio import AudioItem, NoSound, open_audio
from mirada.media.image import ImageItem, Picture
from mirada.media.sources import content_of, is_source, read_source
from mirada.media.stamp import Stamp
from mirada.media.urls import Downloads
from mirada.media.video import ProbeChanged, VideoItem, open_video
from mirada.prompt.cache import MediaCache, Probe

HASHED_BYTES = 16 << 20  # a larger video or recording on disk stays there, and is known by its stamp instead

# Pillow reads an opened file on first use, and that is not safe if two prompts hold the same image.
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Reading:
    """What all the items of one request share."""

    limits: Limits
    cache: MediaCache
    timings: Timings
    salt: str | None
    go_on: Callable[[], None]
    """Raises once nobody wants the request any more."""
    background: Colour = WHITE

    @functools.cached_property
    def downloads(self) -> Downloads:
        return Downloads(self.go_on)


class Source:
    """Holds no decoded pixels or samples of a file: a prompt may have thousands."""

    def __init__(
        self, modality: str, origin: Any, reading: Reading, rate: int | None = None, fetched: bytes | None = None
    ) -> None:
        """`rate` is that at which audio is heard. A video's own sound is read only if it is given."""
        self._modality, self._origin, self._reading, self._rate = modality, origin, reading, rate
        self._is_file = is_source(origin) or isinstance(origin, Stamp)
        self._content: Any = fetched if self._is_file else origin
        self._opened: ImageItem | VideoItem | AudioItem | None = None
        self._track: tuple[VideoProbe, AudioItem | None, VideoProbe] | None = None
        """A video's probe, its sound on that clock, and the two together."""
        self._digest: bytes | None = None
        self._answers: dict[Hashable, Sequence[bool]] = {}
        self.found: list[str] = []
        """Warnings that only decoding a picture shows."""
        digest = self.digest() if self._is_file else None
        with reading.timings.stage("cache_lookup_time"):
            known = reading.cache.probe(digest) if digest else None
        self.probe: Probe = known or self._probed()
        self._decodes = known is not None

    @property
    def nbytes(self) -> int:
        """About what the item's content takes in memory."""
        if self._is_file:
            return len(self._content) if isinstance(self._content, bytes) else 0
        if isinstance(self.probe, AudioProbe):
            return 4 * self.probe.samples
        return 4 * self.probe.size.width * self.probe.size.height * len(getattr(self.probe, "times", [0]))

    def shed(self) -> None:
        """Lets go of what was fetched, to fetch it again when it is needed."""
        if self._is_file:
            self._content = self._opened = self._track = self._digest = None
            self._reading.downloads.nbytes = self._reading.downloads.seconds = 0  # a request sheds all its items

    def snapshot(self) -> Any:
        """An origin with today's content, whatever the user does later to what they gave."""
        if self._is_file:
            return self._fetched()
        if isinstance(self.probe, AudioProbe):
            return self.samples(range(self.probe.samples)), self.probe.rate
        return self._decoded().copy() if self._modality == "image" else copy.deepcopy(self._origin)

    def digest(self) -> bytes | None:
        """Equal for equal content. None where that cannot be told for less than processing it would cost."""
        if self._digest is None and self._reading.cache.enabled:
            with self._reading.timings.stage("hashing_time"):
                if content := self._identity():
                    kind = (self._modality, self._rate) if self._rate else self._modality
                    digest = hashlib.sha256(repr((kind, self._reading.salt, content[0])).encode())
                    digest.update(content[1])
                    self._digest = digest.digest()
        return self._digest

    @property
    def unchecked(self) -> bool:
        """Whether there may be damage that the probe does not show. A video's only changes its plan."""
        return not self._decodes and (self._modality == "image" or self._rate is not None)

    def check(self, span: range | None) -> None:
        if self._modality == "image":
            self._decoded()
        elif span:
            with contextlib.suppress(ProbeChanged):
                self.samples(span)

    def pictures(self, times: Sequence[float]) -> Iterator[Picture]:
        """Raises `ProbeChanged`, with `probe` corrected, if the content is not as it was planned."""
        opened = self._as_planned()
        if not isinstance(opened, VideoItem):
            yield self._decoded()
            return
        try:
            for frame in self._reading.timings.each("media_decode_time", opened.frames(times)):
                self._reading.go_on()
                yield frame
        except ProbeChanged:
            self.probe = self._probed()
            raise

    def ask(self, times: Sequence[float], question: Question) -> Sequence[bool]:
        """Raises `ProbeChanged` likewise."""
        digest, cache = self.digest(), self._reading.cache
        key = digest, hashlib.sha256(np.array(times).tobytes()).digest(), question
        if key not in self._answers:
            self._answers[key] = (digest and cache.answers.get(key)) or question(self.pictures(times))
            if digest:
                cache.answers.put(key, self._answers[key], 8 * len(times))
        return self._answers[key]

    def samples(self, span: range) -> Samples:
        """Raises `ProbeChanged` likewise."""
        opened = self._as_planned()
        sound = self._track[1] if self._track else opened
        assert isinstance(sound, AudioItem)
        with self._decoding():
            return sound.samples(span)

    def remember(self) -> None:
        """Once the item has decoded, or its units were found."""
        if isinstance(self._content, Stamp) and not self._content.holds():
            raise RequestError("the file was changed or removed while it was being read")
        if self._is_file and self._digest:
            self._reading.cache.put_probe(self._digest, self.probe)

    def _fetched(self) -> Any:
        if self._content is None:
            with self._reading.timings.stage("fetch_time"):
                self._content = self._origin if isinstance(self._origin, Stamp) else self._fetch()
        return self._content

    def _fetch(self) -> bytes | Stamp:
        read = read_source if self._modality == "image" else content_of
        content = read(self._origin, self._reading.limits, self._reading.downloads)
        if not isinstance(content, Path):
            return content
        stamp = Stamp.of(content)
        if stamp.size > HASHED_BYTES:
            return stamp
        return read_source(content, dataclasses.replace(self._reading.limits, bytes=2 * HASHED_BYTES))  # it may grow

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        self._reading.go_on()
        shared = isinstance(self._origin, Picture)
        with self._reading.timings.stage("media_decode_time"), _LOADING if shared else contextlib.nullcontext():
            yield

    def _open(self) -> ImageItem | VideoItem | AudioItem:
        if self._opened is None:
            content, limits = self._fetched(), self._reading.limits
            content = content.path if isinstance(content, Stamp) else content
            with self._decoding():
                if self._modality == "audio" and self._rate:
                    self._opened = open_audio(content, self._rate, limits, self._reading.go_on)
                elif self._modality == "video":
                    self._opened = open_video(content, limits, self._reading.go_on)
                else:
                    self._opened = ImageItem(content, limits, background=self._reading.background)
        return self._opened

    def _probed(self) -> Probe:
        opened = self._open()
        if not (self._rate and isinstance(opened, VideoItem)):
            return opened.probe
        if self._track is None or self._track[0] is not opened.probe:
            probe = opened.probe
            try:
                with self._decoding():
                    sound = opened.sound(self._rate, self._reading.go_on)
                self._track = probe, sound, dataclasses.replace(probe, sound=sound.probe)
            except NoSound as cause:
                warnings = (*probe.warnings, f"{cause}, so only the video's pictures are used")
                self._track = probe, None, dataclasses.replace(probe, warnings=warnings)
        return self._track[2]

    def _as_planned(self) -> ImageItem | VideoItem | AudioItem:
        planned, self.probe = self.probe, self._probed()
        if not _alike(planned, self.probe):
            raise ProbeChanged
        return self._open()

    def _decoded(self) -> Picture:
        opened = self._open()
        assert isinstance(opened, ImageItem)
        with self._decoding():
            return opened.decode(self.found.append)

    def _identity(self) -> tuple[object, bytes] | None:
        if self._is_file:
            content = self._fetched()
            if not isinstance(content, bytes):
                return (content, b"") if content.settled else None
            return ("file", self._reading.background) if self._modality == "image" else "file", content
        if self._modality == "image":
            picture = self._decoded()
            return picture.size, picture.tobytes()
        return None


def _alike(one: Probe, other: Probe) -> bool:
    return all(np.array_equal(value, getattr(other, name)) for name, value in vars(one).items())
