"""Loads transformers' model with one copy of its weights, and puts the native products under its linear layers.

Its matrices first stay as they are stored, mapped from their files, and are widened one at a time when they are used.
That is enough for the proof. Each is then packed for the kernels or goes to Mirada's decoder, and the files are let go.
"""

import contextlib
import functools
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weight_files import weight_files
from mirada.fallback.checkpoint import refusal, refusing
from mirada.fallback.layout import FallbackLayout
from mirada.ops.cpu import CpuOps
from mirada.ops.interface import Matrix, Ops, Projection, Role

logger = logging.getLogger(__name__)

_DESCRIBING = {"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "is_meta", "is_nested", "layout"}
_DESCRIBING |= {"size", "dim", "numel", "is_floating_point", "element_size", "__len__", "__hash__"}
_NARROW_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


class Weight(Tensor):
    """It stands in a module for a matrix, or for a stack of experts' matrices, and has no values of its own.

    A product or a look-up goes to wherever the values are. For any other use they are unpacked, so no module's own
    way with its weight can go wrong.
    """

    stored: Tensor | None
    bias: Tensor | None
    """That of its module, which is packed with it."""
    read_rows: Callable[[Tensor], Tensor]
    """[rows] int32 -> [rows, inputs], once it is no longer `stored`."""
    is_read_directly: bool
    """Whether it was ever unpacked."""
    _product: Callable[[Tensor], Tensor] | None
    _experts: list["Weight"]

    @classmethod
    def of(cls, stored: Tensor, ops: Ops, bias: Tensor | None = None) -> "Weight":
        # Should anything get past `__torch_function__`, it finds NaN.
        weight = torch.full((), torch.nan, dtype=ops.dtype, device=ops.device).expand(stored.shape).as_subclass(cls)
        weight.stored = stored
        weight.bias = bias
        weight.is_read_directly = False
        weight._product = None
        weight._experts = [cls.of(matrix, ops) for matrix in stored] if stored.ndim == 3 else []
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIBING:
                return func(*args, **kwargs)
            if func is F.linear and len(args) > 1 and isinstance(args[1], Weight):
                return args[1]._linear(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
            if func is F.embedding and isinstance(args[1], Weight) and kwargs.get("max_norm") is None:
                return args[1]._look_up(args[0])
            if name == "__getitem__" and isinstance(args[0], Weight) and args[0]._experts and _is_number(args[1]):
                return args[0]._experts[int(args[1])]
            args, kwargs = tree_map_only(Weight, Weight._read_directly, (args, kwargs))
            return func(*args, **kwargs)

    @property
    def packs(self) -> bool:
        return not any(weight.is_read_directly for weight in (self, *self._experts))

    def pack(self, ops: Ops, role: Role | None) -> None:
        for expert in self._experts:
            expert.pack(ops, role)
        if self.stored is not None and not self._experts:
            matrix: Matrix = ops.pack([Projection(self.stored, self.bias, role=role)])
            self._product = functools.partial(ops.linear, matrix=matrix)
            self.read_rows = functools.partial(ops.embed, matrix)
        self.stored = None

    def unpacked(self) -> Tensor:
        if self.stored is not None:
            return self.stored.to(self.device, self.dtype)
        if self._experts:
            return torch.stack([expert.unpacked() for expert in self._experts])
        return self._look_up(torch.arange(len(self), device=self.device))

    def _read_directly(self) -> Tensor:
        self.is_read_directly = True
        return self.unpacked()

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not self.bias:
            self.is_read_directly = True
        if self._product is None or bias is not self.bias or not x.numel():
            return F.linear(x, self.unpacked(), bias)
        rows = x.reshape(-1, x.shape[-1]).to(self.dtype).contiguous()
        return self._product(rows).view(*x.shape[:-1], -1)

    def _look_up(self, ids: Tensor) -> Tensor:
        if self.stored is not None:
            return F.embedding(ids.cpu(), self.stored).to(self.device, self.dtype)
        if not ids.numel():
            return torch.empty(*ids.shape, self.shape[1], dtype=self.dtype, device=self.device)
        if ids.min() < 0 or ids.max() >= len(self):
            raise IndexError(f"a token id is outside the {len(self)} embeddings")
        return self.read_rows(ids.flatten().int().contiguous()).view(*ids.shape, -1)


def _is_number(index: Any) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)


def load_pretrained(layout: FallbackLayout, ops: Ops) -> Any:
    """transformers' model, in which each large matrix is a `Weight` that is not yet packed."""
    checkpoint = layout.checkpoint
    files = weight_files(checkpoint)
    # One product for each expert suits the CPU kernels.
    experts = {"experts_implementation": "eager"} if ops.device.type == "cpu" else {}
    with refusing(checkpoint, "its weights cannot be loaded"), _matrices_made_in(_stored_type(files, ops.dtype)):
        model, report = layout.model_class.from_pretrained(
            checkpoint.folder,
            config=layout.config,
            dtype=ops.dtype,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **experts,
        )
    _check_report(checkpoint, model, report)
    replaced: dict[int, Tensor] = {}  # By identity, so that tied weights stay tied.
    originals = list(model.parameters())  # While these live, no other tensor can take their identities.
    for module in model.modules():
        own: dict[str, Any] = module._parameters
        for name in sorted(own):  # A bias comes before its weight.
            stored = own[name]
            if stored is None:
                continue
            if id(stored) not in replaced:
                replaced[id(stored)] = _replacement(module, name, stored.data, ops)
            own[name] = replaced[id(stored)]
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else buffer.to(ops.device, copy=True)
    del originals
    return model.eval()


def pack_weights(
    modules: Iterable[tuple[str, nn.Module]], ops: Ops, role_of: Callable[[str, Weight], Role | None]
) -> None:
    """Without the native kernels, and for a matrix that its module reads directly, a plain tensor takes its place."""
    plain: dict[Weight, Tensor] = {}
    for path, module in modules:
        own: dict[str, Any] = module._parameters
        for name, weight in own.items():
            if not isinstance(weight, Weight) or weight.stored is None:
                continue
            if isinstance(ops, CpuOps) and weight.packs:
                weight.pack(ops, role_of(path, weight))
                continue
            if weight not in plain:
                plain[weight] = weight.stored.to(ops.device, ops.dtype, copy=True)
            own[name] = plain[weight]


def _replacement(module: nn.Module, name: str, stored: Tensor, ops: Ops) -> Tensor:
    if _is_matrix(module, name, stored):
        return Weight.of(stored, ops, getattr(module, "bias", None) if isinstance(module, nn.Linear) else None)
    # A copy lets go of the file. What transformers keeps in float32 stays so.
    return stored.to(ops.device, copy=True)


def _is_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    if not parameter.is_floating_point():
        return False
    if isinstance(module, nn.Linear | nn.Embedding):
        return name == "weight" and parameter.ndim == 2
    return parameter.ndim == 3 and len(parameter) == getattr(module, "num_experts", None)


def _stored_type(files: Sequence[Path], otherwise: torch.dtype) -> torch.dtype:
    """The 16-bit type that holds all the stored matrices exactly, if there is one."""
    types = set()
    for path in files:
        if path.suffix != ".safetensors":
            return otherwise
        with safetensors.safe_open(path, "pt") as file:
            tensors = (file.get_slice(name) for name in file.keys())  # noqa: SIM118
            types |= {tensor.get_dtype() for tensor in tensors if len(tensor.get_shape()) == 2}
    floats = [name for name in types if name.startswith(("F", "BF"))]
    return _NARROW_TYPES.get(floats[0], otherwise) if len(floats) == 1 else otherwise


@contextlib.contextmanager
def _matrices_made_in(dtype: torch.dtype) -> Iterator[None]:
    """transformers builds a model without values, and then converts each stored tensor to the type that it finds."""
    thread = threading.get_ident()

    def narrow(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() == thread and parameter.is_meta and _is_matrix(module, name, parameter):
            parameter.data = parameter.data.to(dtype)

    with nn.modules.module.register_module_parameter_registration_hook(narrow):
        yield


def _check_report(checkpoint: Checkpoint, model: nn.Module, report: dict[str, Any]) -> None:
    """transformers would go on with random values for a missing tensor, and without layers that it has no use for."""
    if missing := report["missing_keys"]:
        raise refusal(checkpoint, f"it lacks tensor {min(missing)}, of {len(missing)} that are missing")
    if mismatched := report["mismatched_keys"]:
        name, stored, wanted = min(mismatched)
        raise refusal(checkpoint, f"tensor {name} is {list(stored)}, but its config calls for {list(wanted)}")
    numbers = re.compile(r"\.\d+\.")
    kinds = {numbers.sub(".", name) for name in model.state_dict(keep_vars=True)}
    unused = sorted(report["unexpected_keys"])
    for name in unused:
        if numbers.sub(".", name) in kinds:
            raise refusal(checkpoint, f"it has tensor {name}, but its config has no use for it")
    if unused:
        logger.warning(
            "transformers has no use for %d of the checkpoint's tensors, such as %s.", len(unused), unused[0]
        )
