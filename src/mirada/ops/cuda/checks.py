"""Compares each kernel with the reference operation on this card, and replaces one that fails.

A kernel is compiled anew for other shapes, so it is checked once for each. The passes are remembered on disk.
"""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import triton
from torch import Tensor

from mirada.ops.cuda.attention import KeysAndValues
from mirada.ops.cuda.comparing import TOLERANCE, check_alike
from mirada.ops.cuda.plain import PlainOps
from mirada.ops.interface import Batch, Router, Routing

logger = logging.getLogger(__name__)

WRITING_CACHE = ("store_kv", "prepare_attention")
CHANGING_STATES = ("gated_delta_net",)
MOST_ROWS = 8192  # Larger calls run the same kernels, and the copies that a comparison needs might not fit.
FP8_TOLERANCE = 0.2  # Activations are rounded to three bits too, and the reference keeps them whole.
TIE = 1e-5  # Experts whose scores are closer than this may be chosen in either order.


Operation = TypeVar("Operation", bound=Callable[..., Any])


def checked(kernel: Operation) -> Operation:
    """For the methods of a back end that has `checks`. They are compared with those of the same name in `PlainOps`."""

    @functools.wraps(kernel)
    def call(ops: Any, *args: Any, **named: Any) -> Any:
        if ops.checks.idle:
            return kernel(ops, *args, **named)
        return ops.checks.call(kernel.__name__, functools.partial(kernel, ops), args, named)

    return cast(Operation, call)


class KernelChecks:
    def __init__(self, kernels: str, plain: PlainOps) -> None:
        """`kernels` names the card and the choice of kernels."""
        self._kernels = kernels
        self._plain = plain
        self._watching = False
        self._replaced: set[str] = set()
        self._seen: set[Hashable] = set()
        self._passed: set[str] = set()

    @property
    def idle(self) -> bool:
        return not (self._watching or self._replaced)

    def all_kernels_stand(self) -> bool:
        return not self._replaced

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile calls are checked. Replacements stay in force afterwards."""
        file = self._file()
        with contextlib.suppress(OSError):
            self._passed.update(file.read_text(errors="replace").split())
        known = set(self._passed)
        self._watching = True
        try:
            yield
        finally:
            self._watching = False
        with contextlib.suppress(OSError):  # Without the file, the next start only checks again.
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("a") as stream:
                stream.write("".join(f"{digest}\n" for digest in self._passed - known))

    def call(self, name: str, kernel: Callable[..., Any], args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if name not in self._replaced:
            if not self._watching or _capturing(self._plain.device):
                return kernel(*args, **named)
            try:
                self._check_once(name, kernel, args, named)
                return kernel(*args, **named)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                self._replaced.add(name)
                message = "The GPU's kernel for %s failed its check. PyTorch does that work, slowly and without graphs."
                logger.warning(message, name, exc_info=True)
        return getattr(self._plain, name)(*args, **named)

    def _file(self) -> Path:
        digest = hashlib.sha256(f"{self._kernels} {torch.__version__} {triton.__version__}".encode())
        for source in sorted(Path(__file__).parent.rglob("*.py")):
            digest.update(source.read_bytes())
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        return Path(caches) / "mirada" / "checked-kernels" / digest.hexdigest()[:32]

    def _check_once(self, name: str, kernel: Callable[..., Any], args: tuple[Any, ...], named: dict[str, Any]) -> None:
        shaped = args
        if name in CHANGING_STATES:  # The number of slots varies with the free memory.
            shaped = (*args[:-2], args[-2][:1], args[-1])
        call = name, _described((*shaped, *named.items()))
        if call in self._seen:
            return
        self._seen.add(call)
        digest = hashlib.sha256(repr(call).encode()).hexdigest()[:16]
        first = args[0] if isinstance(args[0], Tensor) else args[0][0]
        if digest in self._passed or len(first) > MOST_ROWS:
            return
        with contextlib.suppress(torch.OutOfMemoryError):
            expected = _outcome(name, getattr(self._plain, name), self._plain, args, named)
            found = _outcome(name, kernel, self._plain, args, named)
            check_alike(found, expected, FP8_TOLERANCE if "float8" in repr(call) else TOLERANCE)
            if not self._replaced:  # Otherwise a fused kernel may have passed on a replacement's work.
                self._passed.add(digest)


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _outcome(
    name: str, operation: Callable[..., Any], plain: PlainOps, args: tuple[Any, ...], named: dict[str, Any]
) -> list[Tensor]:
    """All that the operation gives or changes. It runs on copies, so its arguments stay as they are."""
    if name in CHANGING_STATES:
        args = (*args[:-2], *_used_states(*args[-2:]))
    args = tuple(map(_copied, args))
    named = {key: _copied(value) for key, value in named.items()}
    if name in WRITING_CACHE:
        cache, batch = args[-2:]
        slots = batch.slots[batch.slots >= 0]
        for stored in cache:
            stored.view(torch.uint8)[slots] = 0
    result = operation(*args, **named)
    if isinstance(result, Routing):
        clear = _clear_choices(args[0], args[1])
        return [result.chosen[clear].sort().values, result.weights[clear].sort().values]
    if name == "sample":
        # The kernel and the reference differ on logits that have overflowed, and the runner rejects either's token.
        return [result[args[0].amax(dim=1).isfinite()]]
    tensors = [value for value in (result, *args, *named.values()) if isinstance(value, Tensor)]
    if name in WRITING_CACHE:
        tensors += plain.read_cache(cache, slots)
    return tensors


def _clear_choices(logits: Tensor, router: Router) -> Tensor:
    """[rows, experts] -> [rows] bool: where rounding cannot swap the last chosen expert and the next best."""
    scores = logits.float().sigmoid() if router.sigmoid else logits.float().softmax(dim=1)
    if router.bias is not None:
        scores = scores + router.bias
    ranked = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).topk(router.picks + 1).values
    last = ranked[:, -2]
    return last - ranked[:, -1] > TIE * last.abs().clamp(min=1)


def _used_states(states: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
    """Those of [slots, state size] that the batch names, and the batch with their new numbers. All might not fit."""
    used = torch.cat([batch.blocks[:, 0], batch.slots]).clamp(0, len(states) - 1).unique()

    def renumbered(slots: Tensor) -> Tensor:
        return torch.searchsorted(used, slots.contiguous(), out_int32=True).where(slots >= 0, -1)

    return states[used], dataclasses.replace(batch, blocks=renumbered(batch.blocks), slots=renumbered(batch.slots))


def _copied(value: Any) -> Any:
    """With the same strides, since a kernel is compiled for them. Weights, caches and batches are not copied."""
    if isinstance(value, Tensor):
        return value.new_empty_strided(value.shape, value.stride()).copy_(value)
    if type(value) in (list, tuple):
        return tuple(map(_copied, value))
    return value


def _described(value: Any) -> Hashable:
    """What the choice and the compilation of a kernel depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, KeysAndValues):  # Its length varies with the free memory.
        return value.keys.shape[1:], value.keys.dtype
    if isinstance(value, Batch):
        return value.lengths.shape, value.block_size, value.causal
    if dataclasses.is_dataclass(value):
        return _described(tuple(vars(value).values()))
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return None if callable(value) else value
