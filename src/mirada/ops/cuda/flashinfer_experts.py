"""Experts on FlashInfer's fused CUTLASS kernel, for 16-bit weights and SiLU."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mirada.core.errors import SettingError
from mirada.ops.activation import Activation
from mirada.ops.cuda import experts as own
from mirada.ops.cuda.kernels.routing import route
from mirada.ops.interface import Expert, Routing

__all__ = ["experts", "pack_experts", "route"]


class FusedExperts(NamedTuple):
    up_gate: Tensor
    """[experts, 2 * hidden, width], the gate last."""
    down: Tensor
    kernel: Callable[..., Any]

    def tensors(self) -> list[Tensor]:
        return [self.up_gate, self.down]

    def weights_of(self, index: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """One expert's gate, up and down."""
        up, gate = self.up_gate[index].chunk(2)
        return gate, up, self.down[index]


def pack_experts(experts: Iterable[Expert], dtype: torch.dtype, device: torch.device) -> FusedExperts:
    if dtype == torch.float32:
        raise SettingError("FlashInfer's experts need dtype bfloat16 or float16")
    try:
        kernel = importlib.import_module("flashinfer.fused_moe").cutlass_fused_moe
    except ImportError as error:
        raise SettingError(f"FlashInfer cannot be imported ({error}): pip install flashinfer-python") from None
    up_gate, down = own.pack_experts(experts, dtype, device, alternating=False)
    if up_gate.scales is not None or down.scales is not None:
        raise SettingError("FlashInfer's experts are not supported for FP8 checkpoints")
    if not (isinstance(up_gate.weight, Tensor) and isinstance(down.weight, Tensor)):
        raise SettingError("FlashInfer's experts are not supported for weights of 4 to 8 bits")
    if any(size % 8 for size in down.weight.shape[1:]):
        raise SettingError(f"FlashInfer's experts need sizes divisible by 8, not {list(down.weight.shape[1:])}")
    return FusedExperts(up_gate.weight, down.weight, kernel)


def experts(x: Tensor, experts: FusedExperts, activation: Activation, routing: Routing, add_to: Tensor) -> Tensor:
    if activation != "silu":
        raise SettingError(f"FlashInfer's experts are supported with the activation silu, not {activation}")
    if not len(x):
        return add_to
    out = x.new_empty(x.shape)
    # Its fused final sum uses atomics, and so differs from run to run.
    experts.kernel(
        x.contiguous(), *routing, experts.up_gate, experts.down, x.dtype, [], output=out, use_fused_finalize=False
    )
    return add_to.add_(out)
