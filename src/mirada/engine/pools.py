"""The threads that prepare media. What may have to wait has threads of its own, so that nothing else waits with it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, TypeVar

from mirada.core.utils.machine import usable_cores
from mirada.media.document.item import looks_like_pdf
from mirada.media.fetch.urls import is_web_url
from mirada.media.fetch.waiting import PERMITS, WaitingPool
from mirada.ops.threads import forgo_torch_workers
from mirada.prompt.media.items import MediaInput

MOST_MEDIA_THREADS = 8

T = TypeVar("T")

PoolName = Literal["decoding", "documents", "downloads", "tensors"]
"""The last is for a client's own arithmetic in torch, beside the steps."""


def pool_for(media: Sequence[MediaInput]) -> PoolName:
    """The pool for a prompt with this media, by the longest wait that it may bring."""
    sources = [item.data for item in media] + [item.sound.data for item in media if item.sound]
    if any(map(is_web_url, sources)):
        return "downloads"
    if any(map(looks_like_pdf, sources)):
        return "documents"
    return "decoding"


def decoding_threads() -> int:
    return min(MOST_MEDIA_THREADS, 2 * usable_cores())


class MediaPools:
    def __init__(self) -> None:
        self._pools: dict[PoolName, ThreadPoolExecutor] = {
            "decoding": ThreadPoolExecutor(decoding_threads(), "mirada-media"),
            "documents": ThreadPoolExecutor(PERMITS, "mirada-media-pdf"),
            "downloads": WaitingPool(),
            "tensors": ThreadPoolExecutor(decoding_threads(), "mirada-media-tensors", forgo_torch_workers),
        }

    def submit(self, work: Callable[[], T], pool: PoolName) -> Future[T]:
        return self._pools[pool].submit(work)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False)
