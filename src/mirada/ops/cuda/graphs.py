"""Keeps the host out of the card's way: CUDA graphs, and copies that neither side waits for."""

import contextlib
import functools
import gc
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mirada.ops.interface import Capture, Ops

logger = logging.getLogger(__name__)

_thread = threading.local()


def is_for_graph() -> bool:
    """Whether this thread captures a step, or warms one up: that must launch the very kernels that the capture will."""
    return getattr(_thread, "for_graph", False)


class QueuedOps(Ops):
    """All that follows from work being queued on a card. Without one, it keeps to the same rules, for tests."""

    most_captured_rows = 512
    captures_any_work = True
    steps_ahead = 1

    def capture(self, step: Callable[[], Any]) -> Callable[[], Any]:
        return self._capture(step)

    @functools.cached_property
    def _capture(self) -> Capture:
        return self.separate_capture()

    def separate_capture(self) -> Capture:
        return _Graphs(self.device) if self.device.type == "cuda" else _Imitations()

    def upload(self, values: Tensor, into: Tensor | None = None) -> Tensor:
        into = torch.empty(values.shape, dtype=values.dtype, device=self.device) if into is None else into
        if values.is_cuda or not into.is_cuda:
            return into.copy_(values)
        # PyTorch hands a pinned block out again only when the copies from it have ended.
        pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        return into.copy_(pinned.copy_(values), non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        on_card = self.device.type == "cuda"
        copies = [torch.empty(t.shape, dtype=t.dtype, pin_memory=on_card).copy_(t, non_blocking=True) for t in tensors]
        event = torch.cuda.current_stream(self.device).record_event() if on_card else None

        def wait() -> Sequence[Tensor]:
            if event is not None:
                event.synchronize()
            return copies

        return wait


class _Graphs:
    """Graphs that share their memory, so that any of them may overwrite the result of another."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # Failed and outdated ones too: dropping a graph frees the cuBLAS workspace that all of its stream's use.
        self._kept: list[torch.cuda.CUDAGraph] = []
        self._failed = False

    @torch.inference_mode()  # always, since all captures update tensors that the first one made
    def __call__(self, step: Callable[[], Any]) -> Callable[[], Any]:
        if self._failed:
            return step
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream), _for_graph():
            try:
                step()  # Triton compiles and cuBLAS sets itself up, which a capture forbids
            finally:
                self._stream.synchronize()
            try:
                with contextlib.suppress(torch.OutOfMemoryError):
                    return self._record(step)
                torch.cuda.empty_cache()  # which the allocator cannot do for itself during a capture
                return self._record(step)
            except RuntimeError as error:
                self._failed, reason = True, str(error.__context__ or error).partition("\n")[0]
        logger.warning("A CUDA graph could not be captured, so such steps run slowly, op by op: %s", reason)
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=self._device)  # the next launch may report that error once more
        return step

    def _record(self, step: Callable[[], Any]) -> Callable[[], Any]:
        # Not `torch.cuda.graph`, which empties the allocator's cache each time, in the middle of serving.
        graph = torch.cuda.CUDAGraph()
        self._kept.append(graph)
        with _no_collection():
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()

        def replay(alive: object = step) -> Any:  # the graph points into the buffers that `step` holds
            graph.replay()
            return result

        return replay


@contextlib.contextmanager
def _for_graph() -> Iterator[None]:
    _thread.for_graph = True
    try:
        yield
    finally:
        _thread.for_graph = False


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing a closed engine's graphs would spoil the capture under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Imitations:
    """Like graphs, these warm up, give the same tensors every time, and spoil each other's results."""

    def __init__(self) -> None:
        self._latest: list[Tensor] = []

    def __call__(self, step: Callable[[], Any]) -> Callable[[], Any]:
        result = step()
        outputs = _tensors(result)

        def replay() -> Any:
            for tensor in () if self._latest is outputs else self._latest:  # its own may be its input too
                tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
            for output, fresh in zip(outputs, _tensors(step()), strict=True):
                output.copy_(fresh)
            self._latest = outputs
            return result

        return replay


def _tensors(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
