"""The threads that prepare media. What may have to wait has threads of its own, so that nothing else waits with it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from mirada.media.document import looks_like_pdf
from mirada.media.urls import is_web_url
from mirada.media.waiting import PLACES, WaitingPool
from mirada.prompt.items import MediaInput

T = TypeVar("T")


class Waits(NamedTuple):
    """What a piece of work may wait for."""

    downloads: bool
    documents: bool

    @classmethod
    def of(cls, media: Sequence[MediaInput]) -> "Waits":
        sources = [item.data for item in media] + [item.sound.data for item in media if item.sound]
        return cls(any(map(is_web_url, sources)), any(map(looks_like_pdf, sources)))


class MediaPools:
    def __init__(self, threads: int) -> None:
        self._plain = ThreadPoolExecutor(threads, "mirada-media")
        self._documents = ThreadPoolExecutor(PLACES, "mirada-media-pdf")
        self._downloads = WaitingPool()

    def submit(self, work: Callable[[], T], downloads: bool, documents: bool) -> Future[T]:
        if downloads:
            return self._downloads.submit(work)
        return (self._documents if documents else self._plain).submit(work)

    def close(self) -> None:
        for pool in (self._plain, self._documents, self._downloads):
            pool.shutdown(wait=False)
