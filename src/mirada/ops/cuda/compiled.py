"""torch.compile on a thread of its own, so that no answer waits for it and no failure of it is fatal."""

import atexit
import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from mirada.ops.activation import Activation
from mirada.ops.cuda import matrices
from mirada.ops.interface import Compilation, Matrix, Ops
from mirada.ops.reference.backend import ACTIVATIONS, ReferenceOps

logger = logging.getLogger(__name__)

# Compiling takes the GIL from the steps, so it waits for a pause in the requests, but not for ever.
QUIET_SECONDS, PATIENCE_SECONDS = 2.0, 120.0
SWITCH_SECONDS = 5e-5  # every launch gives up the GIL, and would wait 5 ms to have it back
TOLERANCE = 0.05
# No worker processes, and no trial runs on the card, whose waits would spoil a capture on another thread.
OPTIONS = {"compile_threads": 1, "shape_padding": False, "triton.autotune_pointwise": False}

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]

_kernels: dict[str, Attend] = {}  # a custom op takes a name, but no function
_one_at_a_time = threading.Lock()
_thread = threading.local()


@torch.library.custom_op("mirada::attention", mutates_args=())
def _attention(queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float, kernel: str) -> Tensor:
    return _kernels[kernel](queries, keys, values, starts, scale).contiguous()


@_attention.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float, kernel: str) -> Tensor:
    return queries.new_empty(queries.shape)


class _TracedOps(ReferenceOps):
    """Plain PyTorch on the card's packed weights, for the compiler to fuse. Attention stays the card's kernel."""

    def __init__(self, ops: Ops, attend: Attend) -> None:
        super().__init__(ops.device, ops.dtype)
        self._kernel = f"{attend.__module__}.{attend.__qualname__}"
        _kernels[self._kernel] = attend

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        packed: Any = matrix
        y, activate = matrices.product(x, packed), ACTIVATIONS[activation]
        half = y.shape[1] // 2
        y = activate(y[:, :half]) * y[:, half:] if packed.gated else activate(y)
        return y if add_to is None else add_to.add_(y)

    def rotary_attention(self, qkv: Sequence[Tensor], table: Tensor | None, starts: Tensor, scale: float) -> Tensor:
        queries, keys, values = qkv
        if table is not None:  # turned in place, they would make the compiler copy all three
            queries, keys = queries.clone(), keys.clone()
            self.rotate(queries, table)
            self.rotate(keys, table)
        return cast(Tensor, torch.ops.mirada.attention(queries, keys, values, starts, scale, self._kernel))


class _BuiltError(Exception):
    """Ends the call that compiles before it runs anything."""


def _generate(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    import torch._inductor

    return torch._inductor.compile(graph, inputs, dict(OPTIONS))


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    generated = _generate(graph, inputs)

    def run(*arguments: Any) -> Any:
        if getattr(_thread, "building", False):
            raise _BuiltError
        _thread.ran = True
        return generated(*arguments)

    return run


class BackgroundCompilation(Compilation):
    def __init__(self, ops: Ops, attend: Attend, function: Callable[..., Tensor], example: Sequence[Any]) -> None:
        self._ops, self._traced, self._function, self._example = ops, _TracedOps(ops, attend), function, example
        self._idle_since: float | None = None
        self._cancelled, self._built = threading.Event(), False
        self._builder = threading.Thread(target=self._build, name="mirada-compile", daemon=True)
        self._builder.start()

    def cancel(self) -> None:
        self._cancelled.set()

    def poll(self, idle: bool) -> Callable[..., Tensor] | None:
        self._idle_since = time.monotonic() if idle else None
        if self._built:
            self._built = False
            with _or_eager():
                return self._checked()
        return None

    def _build(self) -> None:
        if self._wait_for_quiet():
            atexit.register(self._builder.join)  # a thread that is cut off inside PyTorch aborts the process
            with _one_at_a_time, _or_eager():
                if not self._cancelled.is_set():
                    self._compile()
                    self._built = True
            atexit.unregister(self._builder.join)

    def _wait_for_quiet(self) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._cancelled.wait(QUIET_SECONDS / 8):
            now, since = time.monotonic(), self._idle_since
            if now >= deadline or (since is not None and now - since >= QUIET_SECONDS):
                return True
        return False

    def _compile(self) -> None:
        interval, _thread.building = sys.getswitchinterval(), True
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            import torch._dynamo

            self._ops.claim_thread()
            for argument in self._example:
                if isinstance(argument, Tensor):
                    torch._dynamo.mark_dynamic(argument, 0)
            compiled = torch.compile(self._function, backend=_backend, fullgraph=True, dynamic=False)
            with torch.inference_mode(), contextlib.suppress(_BuiltError):
                compiled(self._traced, *self._example)
        finally:
            sys.setswitchinterval(interval)

    def _checked(self) -> Callable[..., Tensor]:
        """Its first run loads and tunes kernels, so that is done here, between steps and outside any capture."""
        # Unlike what torch.compile returns, this never compiles again: inputs that do not suit it run op by op.
        compiled, traced = torch._dynamo.run(self._function), self._traced
        _thread.ran = False
        found, wanted = (
            function(ops, *(a.clone() if isinstance(a, Tensor) else a for a in self._example)).float()
            for function, ops in ((compiled, traced), (self._function, self._ops))
        )
        if not _thread.ran:
            raise RuntimeError("the compiled code does not apply on the steps' thread")
        if not (found - wanted).norm() <= TOLERANCE * wanted.norm():
            raise RuntimeError("the compiled code gives another result")
        return lambda *arguments: compiled(traced, *arguments)


@contextlib.contextmanager
def _or_eager() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        logger.warning("torch.compile failed, so the encoder stays on its own kernels (%s)", reason)
