"""Chooses the back end for the settings and the machine."""

import importlib
import importlib.util
import logging
import os
import shutil
import sys

import torch

from mirada.core.checks import check_setting, show
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.utils.extras import require_extra
from mirada.core.utils.machine import usable_cores
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.cpu.packing import Precision
from mirada.ops.interface import Ops
from mirada.ops.reference import ReferenceOps

logger = logging.getLogger(__name__)

# The spellings of attention_backend and moe_backend that name a back end which exists here.
_BACKENDS = {
    **dict.fromkeys(("auto", "triton", "triton_attn"), "triton"),
    **dict.fromkeys(("flashinfer", "flashinfer_cutlass"), "flashinfer"),
}

OLDEST_CARD = (8, 0)
OLDEST_FP8_CARD = (8, 9)
_PRECISIONS: dict[torch.dtype | None, Precision] = {None: "int12", torch.float32: "float32"}
_SMALLER: dict[str | None, Precision] = {"int8": "int8", "int4": "int4"}


def select_ops(settings: Settings) -> Ops:
    device = _device(settings.device)
    named = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    choose = _gpu_ops if device.type == "cuda" else _cpu_ops
    ops = choose(settings, device, named, os.environ.get("MIRADA_KERNELS", ""))
    if settings.quantization in _SMALLER and (named == torch.float32 or type(ops) is ReferenceOps):
        needs = "the native CPU kernels or the Triton ones, and no dtype=float32"
        raise SettingError(f"quantization={settings.quantization} needs {needs}")
    # How many tokens go to each rank's experts is known only on the host, so no replay can hold their journey.
    ops.eager = settings.enforce_eager or settings.expert_ranks > 1
    return ops


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise SettingError(f"device is {name!r}, but PyTorch finds {found} CUDA devices; use device='cpu'")
    return device


def _cpu_ops(settings: Settings, device: torch.device, named: torch.dtype | None, kernels: str) -> Ops:
    available = [*instruction_sets(), "reference"]
    if not kernels and len(available) == 1:
        logger.warning(
            "The native kernels were not built, so Mirada runs slowly. Install a C++ compiler and Python's "
            "headers, then Mirada again with pip's --force-reinstall --no-deps --no-cache-dir."
        )
    kernels = kernels or available[0]
    check_setting.choice("MIRADA_KERNELS", kernels, ["triton", *available])
    if kernels == "triton":
        check_setting.that(named != torch.bfloat16, "dtype", "float32 or float16 in Triton's interpreter", "bfloat16")
        if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
            raise SettingError("MIRADA_KERNELS=triton on a CPU needs TRITON_INTERPRET=1 before Triton is imported")
        if not importlib.util.find_spec("triton"):
            raise SettingError("MIRADA_KERNELS is 'triton', but Triton is not installed")
        os.environ["TRITON_INTERPRET"] = "1"
        return _triton_ops(settings, device, named or torch.float32)
    _ignore_gpu_settings(settings, "on a CPU")
    if kernels == "reference":
        if settings.threads:
            torch.set_num_threads(settings.threads)
        return ReferenceOps(device, named or torch.float32)
    if named in (torch.bfloat16, torch.float16):
        logger.warning("dtype=%s runs as 16-bit integers on a CPU, which are faster and more exact.", settings.dtype)
    precision = _SMALLER.get(settings.quantization) or _PRECISIONS.get(named, "int16")
    return CpuOps(kernels, settings.threads or usable_cores(), precision)


def _gpu_ops(settings: Settings, device: torch.device, named: torch.dtype | None, kernels: str) -> Ops:
    check_setting.choice("MIRADA_KERNELS", kernels or "triton", ["triton", "reference"])
    capability = torch.cuda.get_device_capability(device)
    dtype = named or (torch.bfloat16 if capability >= OLDEST_CARD else torch.float16)
    if dtype == torch.float32:
        torch.set_float32_matmul_precision("highest")  # no TF32; PyTorch has this only for the whole process
    if kernels != "reference":
        obstacle = _obstacle(capability)
        if not obstacle:
            return _triton_ops(settings, device, dtype)
        if kernels:
            raise SettingError(f"MIRADA_KERNELS is 'triton', but {obstacle}")
        logger.warning("Mirada runs slowly, in plain PyTorch, because %s.", obstacle)
    _ignore_gpu_settings(settings, "in plain PyTorch")
    return ReferenceOps(device, dtype)


def _obstacle(capability: tuple[int, int]) -> str:
    """Why the Triton kernels cannot run on this card and machine, if so."""
    if torch.version.hip:
        return "the kernels are for NVIDIA's cards"
    if capability < OLDEST_CARD:
        return "the kernels need a card of sm_80 or newer, and this is sm_{}{}".format(*capability)
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed (pip install triton)"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler (install gcc, or name one in CC)"
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds a small C module, as launching does
    except Exception as error:
        return f"Triton cannot start; it needs a C compiler, Python's headers and libcuda: {show(error)}"
    return ""


def _triton_ops(settings: Settings, device: torch.device, dtype: torch.dtype) -> Ops:
    attention = _module("attention_backend", settings.attention_backend, "attention")
    experts = _module("moe_backend", settings.moe_backend, "experts")
    cache_dtype = None
    if settings.kv_cache_dtype != "auto":
        cache_dtype = torch.float8_e4m3fn
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < OLDEST_FP8_CARD:
            raise SettingError(f"kv_cache_dtype={settings.kv_cache_dtype} needs a card of sm_89 or newer")
    from mirada.ops.cuda.backend import CudaOps

    modules = importlib.import_module(attention), importlib.import_module(experts)
    return CudaOps(device, dtype, *modules, cache_dtype, _SMALLER.get(settings.quantization))


def _module(setting: str, value: str, name: str) -> str:
    """The module that the setting asks for."""
    backend = _BACKENDS.get(value.lower())
    if backend is None:
        logger.warning("%s=%s has no effect here: the choices are triton, which runs, and flashinfer.", setting, value)
    if backend != "flashinfer":
        return f"mirada.ops.cuda.{name}"
    require_extra("flashinfer", f"{setting}={value}", SettingError)
    return f"mirada.ops.cuda.flashinfer_{name}"


def _ignore_gpu_settings(settings: Settings, where: str) -> None:
    for name in ("kv_cache_dtype", "attention_backend", "moe_backend"):
        if getattr(settings, name) != getattr(Settings, name):
            logger.warning("%s has no effect %s.", name, where)
