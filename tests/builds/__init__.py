"""A pytest plug-in, `-p tests.builds`: the kernel tests then run on the one module that KERNELS_UNDER_TEST names."""

import importlib.util
import os
import sys
from pathlib import Path


def pytest_configure():
    from mirada.ops import cpu

    path = Path(os.environ["KERNELS_UNDER_TEST"])
    spec = importlib.util.spec_from_file_location(f"mirada.ops.cpu.{path.stem}", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    tested, installed = [path.stem.removeprefix("_kernels_")], cpu.instruction_sets()
    cpu.instruction_sets = lambda: tested
    cpu.backend.instruction_sets = lambda: tested + installed
