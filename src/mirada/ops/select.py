"""Chooses the back end for the settings and the machine."""

import logging
import os

import torch

from mirada.core.checks import check_setting
from mirada.core.errors import SettingError
from mirada.core.machine import usable_cores
from mirada.core.settings import Settings
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.interface import Ops
from mirada.ops.reference import ReferenceOps

logger = logging.getLogger(__name__)


def select_ops(settings: Settings) -> Ops:
    device = _device(settings.device)
    named = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if device.type == "cuda":
        return ReferenceOps(device, named or (torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16))
    available = [*instruction_sets(), "reference"]
    kernels = os.environ.get("MIRADA_KERNELS") or available[0]
    check_setting.choice("MIRADA_KERNELS", kernels, available)
    if kernels == "reference":
        if len(available) == 1:
            logger.warning("The native kernels were not built, so Mirada runs slowly. Reinstall with a C++ compiler.")
        if settings.threads:
            torch.set_num_threads(settings.threads)
        return ReferenceOps(device, named or torch.float32)
    if named in (torch.bfloat16, torch.float16):
        logger.warning("dtype=%s runs as 16-bit integers on a CPU, which are faster and more exact.", settings.dtype)
    return CpuOps(kernels, settings.threads or usable_cores(), integer=named != torch.float32)


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise SettingError(f"device is {name!r}, but PyTorch finds {found} CUDA devices; use device='cpu'")
    return device
