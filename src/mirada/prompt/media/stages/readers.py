"""Probe and decode: a reader for each modality. The two stages share a class because they share the opened file.

A file that was seen before is known by its digest, and is not opened unless its pixels or samples are needed.
"""

import contextlib
import copy
import dataclasses
import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from mirada.core.media import AudioProbe, Question, Samples, VideoProbe
from mirada.core.utils.cores import HASHED_PART_BYTES, content_digest, side_by_side
from mirada.media.audio.item import AudioItem, NoSound
from mirada.media.audio.opening import open_audio
from mirada.media.fetch.stamp import Stamp
from mirada.media.image.item import ImageItem, Picture
from mirada.media.video.item import ProbeChanged, VideoItem
from mirada.media.video.opening import open_video
from mirada.prompt.media.cache import Probe
from mirada.prompt.media.context import MediaContext
from mirada.prompt.media.stages.content import MediaFile

ItemT = TypeVar("ItemT", bound=ImageItem | VideoItem | AudioItem)

# Pillow reads an opened file on first use, and that is not safe if two prompts hold the same image.
_PIL_LOCK = threading.Lock()
_BYTES_PER_PIXEL = 4
_BYTES_PER_SAMPLE = 4


class Fingerprint(NamedTuple):
    """What is hashed to tell an item's content. Both fields reach the disk cache's keys."""

    description: object
    """Hashed by its `repr`."""
    data: bytes


class MediaReader(ABC, Generic[ItemT]):
    """It holds no decoded pixels or samples of a file, since a prompt may have thousands."""

    modality: str

    def __init__(self, content: Any, context: MediaContext, rate: int | None = None) -> None:
        """`content` comes from `open_content`. Sound is read only if `rate`, the model's sample rate, is given."""
        self._content = content
        self._file = content if isinstance(content, MediaFile) else None
        self._context = context
        self._rate = rate
        self._item: ItemT | None = None
        self._digest: bytes | None = None
        self.warnings: list[str] = []
        """Those that only decoding a picture shows."""
        cached = self._cached_probe()
        self.has_decoded_before = cached is not None
        self.probe: Probe = cached or self._read_probe()
        """What plans are made from. Only `probe_again` changes it."""

    @property
    def is_given(self) -> bool:
        """Whether the user has decoded it: a picture, an array, or frames or samples."""
        return self._file is None and self._content is not None

    def probe_again(self) -> None:
        """Takes over what decoding has found out. An item that is not open has found nothing."""
        if self._item is not None:
            self.probe = self._read_probe()

    def pictures(self, times: Sequence[float]) -> Iterator[Picture]:
        """An image's one picture, or a video's frames at those times."""
        raise NotImplementedError

    def samples(self, span: range) -> Samples:
        """[len(span)], at the model's rate."""
        raise NotImplementedError

    def digest(self) -> bytes | None:
        """Equal for equal content. None where that cannot be told for less than processing the item would cost."""
        if self._digest is None and self._context.cache.enabled:
            with self._context.timings.stage("hashing_time"):
                fingerprint = self._fingerprint()
                if fingerprint is not None:
                    kind = (self.modality, self._rate) if self._rate else self.modality
                    description = kind, self._context.salt, fingerprint.description
                    in_parts = not self._context.cache.stores_keys
                    self._digest = content_digest(description, [fingerprint.data], in_parts)
        return self._digest

    def cache_probe(self) -> None:
        """Called once the item has decoded or its units were found, so a cached probe is one of a good file."""
        if self._file is None:
            return
        self._file.check_unchanged()
        if self._digest:
            self._context.cache.put_probe(self._digest, self.probe)

    @property
    def nbytes(self) -> int:
        """About what the item's content takes in memory."""
        if self._file:
            return self._file.nbytes
        if isinstance(self.probe, AudioProbe):
            return _BYTES_PER_SAMPLE * self.probe.samples
        frames = len(self.probe.times) if isinstance(self.probe, VideoProbe) else 1
        return _BYTES_PER_PIXEL * self.probe.size.width * self.probe.size.height * frames

    def release_file(self) -> None:
        """Lets go of what was fetched. It is fetched again when it is needed."""
        if self._file:
            self._file.release()
            self._item = None
            self._digest = None

    def snapshot(self) -> Any:
        """The item's present content as a user could give it, whatever the user does later to the original."""
        return self._file.fetch() if self._file else self._copy_of_given()

    @abstractmethod
    def _open(self, content: Any) -> ItemT: ...

    @abstractmethod
    def _copy_of_given(self) -> Any: ...

    def _opened(self) -> ItemT:
        if self._item is None:
            content = self._file.content() if self._file else self._content
            with self._decoding():
                self._item = self._open(content)
        return self._item

    def _cached_probe(self) -> Probe | None:
        digest = self.digest() if self._file else None
        with self._context.timings.stage("cache_lookup_time"):
            return self._context.cache.probe(digest) if digest else None

    def _read_probe(self) -> Probe:
        return self._opened().probe

    def _require_as_probed(self) -> None:
        """The probe may have come from the cache, or from before the file was released and fetched again."""
        actual = self._read_probe()
        if actual is not self.probe and not _equal_probes(actual, self.probe):
            raise ProbeChanged

    def _fingerprint(self) -> Fingerprint | None:
        if self._file is None:
            return None
        held = self._file.fetch()
        if isinstance(held, Stamp):
            return Fingerprint(held, b"") if held.settled else None
        return Fingerprint("file", held)

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        self._context.check_cancelled()
        lock = _PIL_LOCK if isinstance(self._content, Picture) else contextlib.nullcontext()
        with self._context.timings.stage("media_decode_time"), lock:
            yield


class ImageReader(MediaReader[ImageItem]):
    modality = "image"

    def pictures(self, times: Sequence[float]) -> Iterator[Picture]:
        self._require_as_probed()
        yield self.decode()

    def decode(self) -> Picture:
        image = self._opened()
        with self._decoding():
            return image.decode(self.warnings.append)

    def _open(self, content: Any) -> ImageItem:
        return ImageItem(content, self._context.limits, self._context.background)

    def _copy_of_given(self) -> Picture:
        return self.decode().copy()

    def _fingerprint(self) -> Fingerprint | None:
        """A PIL image or an array is known by its pixels."""
        if self._file is None:
            picture = self.decode()
            pixels = picture.tobytes() if self._context.cache.stores_keys else _band_digests(picture)
            return Fingerprint(picture.size, pixels)
        held = self._file.fetch()
        assert isinstance(held, bytes), "an image is never read in place"
        return Fingerprint(("file", self._context.background), held)


class AudioReader(MediaReader[AudioItem]):
    modality = "audio"
    probe: AudioProbe

    def samples(self, span: range) -> Samples:
        self._require_as_probed()
        with self._decoding():
            return self._opened().samples(span)

    def _open(self, content: Any) -> AudioItem:
        assert self._rate is not None
        return open_audio(content, self._rate, self._context.limits, self._context.check_cancelled)

    def _copy_of_given(self) -> tuple[Samples, int]:
        return self.samples(range(self.probe.samples)), self.probe.rate


class _Soundtrack(NamedTuple):
    """A video's own sound. It keeps to the clock of the frames, so it is opened again if their probe changes."""

    frames_probe: VideoProbe
    audio: AudioItem | None
    joint_probe: VideoProbe


class VideoReader(MediaReader[VideoItem]):
    modality = "video"
    probe: VideoProbe

    def __init__(self, content: Any, context: MediaContext, rate: int | None = None) -> None:
        self._soundtrack: _Soundtrack | None = None
        self._answers: dict[Hashable, Sequence[bool]] = {}
        super().__init__(content, context, rate)

    def pictures(self, times: Sequence[float]) -> Iterator[Picture]:
        self._require_as_probed()
        for frame in self._context.timings.each("media_decode_time", self._opened().frames(times)):
            self._context.check_cancelled()
            yield frame

    def samples(self, span: range) -> Samples:
        self._require_as_probed()
        assert self._soundtrack and self._soundtrack.audio, "only a probe with sound leads to a plan with sound"
        with self._decoding():
            return self._soundtrack.audio.samples(span)

    def ask(self, times: Sequence[float], question: Question) -> Sequence[bool]:
        """For a layout whose plan depends on pixels. The frames are decoded once for each question."""
        digest = self.digest()
        key = digest, hashlib.sha256(np.array(times).tobytes()).digest(), question
        if key not in self._answers:
            cached = self._context.cache.answers.get(key) if digest else None
            self._answers[key] = cached or question(self.pictures(times))
            if digest:
                self._context.cache.answers.put(key, self._answers[key], 8 * len(times))
        return self._answers[key]

    def release_file(self) -> None:
        super().release_file()
        if self._file:
            self._soundtrack = None

    def _open(self, content: Any) -> VideoItem:
        return open_video(content, self._context.limits, self._context.check_cancelled)

    def _copy_of_given(self) -> Any:
        return copy.deepcopy(self._content)

    def _read_probe(self) -> VideoProbe:
        video = self._opened()
        if not self._rate:
            return video.probe
        if self._soundtrack is None or self._soundtrack.frames_probe is not video.probe:
            self._soundtrack = self._open_soundtrack(video, self._rate)
        return self._soundtrack.joint_probe

    def _open_soundtrack(self, video: VideoItem, rate: int) -> _Soundtrack:
        probe = video.probe
        try:
            with self._decoding():
                audio = video.sound(rate, self._context.check_cancelled)
        except NoSound as cause:
            warnings = (*probe.warnings, f"{cause}, so only the video's pictures are used")
            return _Soundtrack(probe, None, dataclasses.replace(probe, warnings=warnings))
        return _Soundtrack(probe, audio, dataclasses.replace(probe, sound=audio.probe))


def _band_digests(picture: Picture) -> bytes:
    """It stands for the pixels. Pillow holds the GIL while it copies one band out, and other cores hash meanwhile."""
    rows = max(1, HASHED_PART_BYTES // (3 * picture.width))

    def digest(top: int) -> bytes:
        band = picture.crop((0, top, picture.width, min(top + rows, picture.height)))
        return hashlib.sha256(band.tobytes()).digest()

    return b"".join(side_by_side(digest, range(0, picture.height, rows)))


def _equal_probes(one: Probe, other: Probe) -> bool:
    """A video's probe holds an array, and so has no `==` of its own."""
    return all(np.array_equal(value, getattr(other, name)) for name, value in vars(one).items())
