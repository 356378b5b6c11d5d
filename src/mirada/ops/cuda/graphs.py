"""CUDA graphs: which sizes get one, how they are captured, and the check that each gives the plain result."""

import contextlib
import gc
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from mirada.ops.cuda.comparing import check_alike
from mirada.ops.replay import Computation

logger = logging.getLogger(__name__)

# Small steps wait for memory, so padding is free there. Above 64 rows it adds at most a half, and then a quarter.
DECODER_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, *range(384, 1024, 128), *range(1024, 4097, 256))
# The last holds a full step of Qwen's tokens. Without a graph, each launch competes with media threads for the GIL.
TOWER_SIZES = (*range(256, 2048, 256), *range(2048, 4096, 512), *range(4096, 8192, 1024), *range(8192, 16385, 2048))

_thread = threading.local()


def decoder_sizes(step_rows: int) -> list[int]:
    """Up to the first that holds the largest step."""
    smaller = [size for size in DECODER_SIZES if size < step_rows]
    return list(DECODER_SIZES[: len(smaller) + 1])


def is_for_graph() -> bool:
    """Whether this thread captures a step, or tries one out: that must launch the very kernels that the graph will."""
    return getattr(_thread, "for_graph", False)


class Recorder(ABC):
    """Makes replays, and keeps one only if it gives what the computation gives by itself.

    Whatever fails, a computation runs exactly twice here. It may exchange tensors with other ranks, which would wait
    for ever if this one ran it less often than they do.
    """

    def __init__(self, allowed: Callable[[], bool]) -> None:
        """`allowed` says whether the back end's operations can be captured at present."""
        self._allowed = allowed
        self._failed = False

    @torch.inference_mode()  # All captures update tensors that the first one made, so all need the same mode.
    def __call__(self, computation: Computation, overwrites: Sequence[Tensor]) -> Computation:
        inputs = [tensor.clone() for tensor in overwrites]

        def run_once(run: Computation) -> list[Tensor]:
            outputs = _tensors(run())
            results = [tensor.clone() for tensor in outputs]
            for tensor in outputs:
                tensor.zero_()  # Otherwise a graph that never writes a lasting buffer would pass on this result.
            for tensor, values in zip(overwrites, inputs, strict=True):
                tensor.copy_(values)
            return results

        # The first run also lets Triton compile and cuBLAS set itself up, which a capture forbids.
        with self._capturing():
            expected = run_once(computation)
            replay = self._captured(computation)
        found = run_once(replay)
        try:
            check_alike(found, expected)
        except ArithmeticError:
            self._give_up("A CUDA graph gave a wrong result")
            return computation
        return replay

    def _captured(self, computation: Computation) -> Computation:
        if self._failed or not self._allowed():
            return computation
        try:
            return self._capture(computation)
        except RuntimeError:
            self._give_up("A CUDA graph could not be captured")
            return computation

    def _give_up(self, cause: str) -> None:
        self._failed = True
        logger.warning("%s, so such steps run slowly, operation by operation.", cause, exc_info=True)

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        _thread.for_graph = True
        try:
            yield
        finally:
            _thread.for_graph = False

    @abstractmethod
    def _capture(self, computation: Computation) -> Computation:
        """Runs nothing."""


class Graphs(Recorder):
    """Graphs that share their memory, so that any of them may overwrite the result of another."""

    def __init__(self, device: torch.device, allowed: Callable[[], bool]) -> None:
        super().__init__(allowed)
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # Failed ones are kept too: dropping a graph frees the cuBLAS workspace that all of its stream's graphs use.
        self._kept: list[torch.cuda.CUDAGraph] = []

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.cuda.stream(self._stream), super()._capturing():
                yield
        finally:
            self._stream.synchronize()

    def _capture(self, computation: Computation) -> Computation:
        self._stream.synchronize()
        try:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._graph_of(computation)
            torch.cuda.empty_cache()  # The allocator cannot do this for itself during a capture.
            return self._graph_of(computation)
        except RuntimeError:
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=self._device)  # The next launch may report that error once more.
            raise

    def _graph_of(self, computation: Computation) -> Computation:
        # `torch.cuda.graph` would empty the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        self._kept.append(graph)
        with _no_collection():
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                result = computation()
            finally:
                graph.capture_end()

        def replay(alive: object = computation) -> object:  # The graph points into the tensors that this holds.
            graph.replay()
            return result

        return replay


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


class ImitatedGraphs(Recorder):
    """For Triton's interpreter. Like graphs, these give the same tensors every time, and spoil each other's results."""

    def __init__(self, allowed: Callable[[], bool]) -> None:
        super().__init__(allowed)
        self._latest: list[Tensor] = []

    def _capture(self, computation: Computation) -> Computation:
        outputs: list[Tensor] = []

        def replay() -> object:
            if self._latest is not outputs:
                for tensor in self._latest:
                    tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
            fresh = computation()
            if not outputs:
                outputs.extend(tensor.clone() for tensor in _tensors(fresh))
            for output, values in zip(outputs, _tensors(fresh), strict=True):
                output.copy_(values)
            self._latest = outputs
            return outputs[0] if isinstance(fresh, Tensor) else outputs

        return replay


def _tensors(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
