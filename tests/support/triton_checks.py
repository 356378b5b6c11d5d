"""Runs Triton kernels with or without a GPU, and compiles them for cards that are not here.

A test file for kernels sets `pytestmark = pytest.mark.gpu` and puts its tensors on `DEVICE`: the GPU if there is one,
else the CPU, where conftest.py has turned on Triton's interpreter. It may import only what the engine and its
reference need. `DTYPES` leaves out bfloat16 for the interpreter, which rounds it wrongly and cannot multiply it.

The file also defines `compile_cases`, which calls the wrappers on `meta` tensors of real models' shapes:

    def compile_cases(capability):  # (8, 0), then (9, 0)
        norms.norm(meta(4096, 2048), meta(2048), None, 1e-6)

test_triton_compiles.py finds it and runs it in a process of its own, where a launch compiles its kernel and does no
more, and where `torch.cuda.get_device_capability` and `get_device_properties` describe the card. To try one file:

    python -m tests.support.triton_checks tests.gpu.test_triton_layers
"""

import importlib
import json
import os
import sys
from types import SimpleNamespace

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE.type == "cuda")]
# The most shared memory for one program. What is built for sm_80 must also fit sm_86 and sm_89, which have less.
SHARED_BYTES = {(8, 0): 99 * 1024, (9, 0): 227 * 1024}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def _compile(cases, capability):
    """The name and the shared memory of each kernel that `cases` launches."""
    import triton
    from triton.backends.compiler import GPUTarget

    major, minor = capability
    card = SimpleNamespace(name="pretended", major=major, minor=minor, multi_processor_count=132, total_memory=80 << 30)
    torch.cuda.get_device_capability = lambda device=None: capability
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.get_device_name = lambda device=None: card.name
    driver = SimpleNamespace(
        get_current_device=lambda: major,  # compiled kernels are kept by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled = {}

    def launcher(kernel, grid):
        def launch(*args, **kwargs):
            binary = kernel.run(*args, grid=grid, warmup=True, **kwargs)
            compiled[binary.hash] = (f"{kernel.fn.__module__}.{kernel.fn.__name__}", binary.metadata.shared)

        return launch

    triton.JITFunction.__getitem__ = launcher
    cases(capability)
    return list(compiled.values())


if __name__ == "__main__":
    os.environ.pop("TRITON_INTERPRET", None)
    module = importlib.import_module(sys.argv[1])
    found = [[*kernel, card] for card in SHARED_BYTES for kernel in _compile(module.compile_cases, card)]
    print(json.dumps(found))
    large = [(name, shared, card) for name, shared, card in found if shared > SHARED_BYTES[card]]
    sys.exit(f"Too much shared memory: {large}" if large else 0)
