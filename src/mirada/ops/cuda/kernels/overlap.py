"""From sm_90 on, a kernel may start while the one before it still runs. NVIDIA calls it programmatic dependent launch.

A decoding step is hundreds of kernels of a few microseconds, so much of it would otherwise go to starting them.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Every program must call this before it writes anything, or reads anything but weights."""
    if OVERLAP == 2:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    elif OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


MODE = 1


def overlap_options(x: Tensor) -> dict[str, bool]:
    """For launching a kernel that calls `await_inputs`, on the device of `x`."""
    return _options(x.device)


@functools.cache
def _options(device: torch.device) -> dict[str, bool]:
    if device.type == "cpu" or torch.cuda.get_device_capability(device) < (9, 0) or not MODE:
        return {"OVERLAP": False}
    return {"OVERLAP": MODE, "launch_pdl": True}
