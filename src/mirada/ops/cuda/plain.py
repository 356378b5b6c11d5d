"""The reference operations, on weights and caches as the GPU's kernels keep them."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mirada.ops.activation import Activation
from mirada.ops.cuda.attention import KeysAndValues
from mirada.ops.cuda.matrices import Packed, plain_product
from mirada.ops.interface import Batch, Cache, Experts, Matrix, Routing
from mirada.ops.reference.backend import ACTIVATIONS, ReferenceOps

# cuDNN's attention is left out, since it makes a slow plan for every new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PlainOps(ReferenceOps):
    """The kernels are compared with these, and one that fails is replaced by them. Rows of padding give zeros."""

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        packed = cast(Packed, matrix)
        y = plain_product(x, packed)
        if packed.gated:
            gate, up = y.chunk(2, dim=1)
            y = ACTIVATIONS[activation](gate) * up
        else:
            y = ACTIVATIONS[activation](y)
        return y if add_to is None else add_to.add_(y)

    def experts(self, x: Tensor, experts: Experts, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
        return super().experts(x, Experts(_Unpacked(experts, self.dtype)), activation, routing, add_to)

    def store_kv(self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None:
        real = batch.slots >= 0
        for stored, new in zip(cast(KeysAndValues, cache), (keys, values), strict=True):
            largest = torch.finfo(stored.dtype).max  # FP8 has no infinity, so the kernel saturates.
            rounded = new[real].clamp(-largest, largest).to(stored.dtype)
            stored.view(torch.uint8)[batch.slots[real]] = rounded.view(torch.uint8)

    def read_cache(self, cache: Cache, slots: Tensor) -> Tensor:
        parts = [stored.view(torch.uint8)[slots].view(stored.dtype) for stored in cast(KeysAndValues, cache)]
        return torch.stack([part.to(self.dtype) for part in parts])

    def paged_attention(
        self, queries: Tensor, cache: Cache, batch: Batch, scale: float, window: int = 0, ahead: Tensor | None = None
    ) -> Tensor:
        with sdpa_kernel(_ATTENTION):
            return super().paged_attention(queries, cache, batch, scale, window, ahead)

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, scale: float) -> Tensor:
        with sdpa_kernel(_ATTENTION):
            attended = super().attention(queries, keys, values, starts.unique_consecutive(), scale)
        return F.pad(attended, (0, 0, 0, 0, 0, len(queries) - len(attended)))


class _Unpacked:
    """A layer's experts as the reference takes them, each made only when it is asked for."""

    def __init__(self, experts: Any, dtype: torch.dtype) -> None:
        self._experts = experts
        self._dtype = dtype

    def __len__(self) -> int:
        return len(self._experts.tensors()[0])

    def __getitem__(self, index: int) -> tuple[Packed, Packed]:
        gate, up, down = self._experts.weights_of(index, self._dtype)
        return Packed(torch.cat([gate, up]), gated=True), Packed(down)
