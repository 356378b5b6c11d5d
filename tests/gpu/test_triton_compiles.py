"""Every Triton kernel compiles for sm_80 and sm_90, and fits their shared memory. See triton_checks.py."""

import ast
import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
FILES = sorted(
    path.stem for path in ROOT.glob("tests/gpu/test_*.py") if re.search(r"^def compile_cases\b", path.read_text(), re.M)
)


@functools.cache
def compiled(name):
    command = [sys.executable, "-m", "tests.support.triton_checks", f"tests.gpu.{name}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", FILES)
def test_kernels_compile_and_fit(name):
    assert compiled(name)


def test_every_kernel_has_a_case():
    """A kernel is a Triton function that no other one calls."""
    functions = {
        ".".join([*path.relative_to(ROOT / "src").with_suffix("").parts, node.name]): node
        for path in ROOT.glob("src/mirada/ops/cuda/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(d) for d in node.decorator_list)
    }
    used = {part.id for node in functions.values() for part in ast.walk(node) if isinstance(part, ast.Name)}
    called = {
        ast.unparse(part.func).rpartition(".")[2]
        for node in functions.values()
        for part in ast.walk(node)
        if isinstance(part, ast.Call) and not ast.unparse(part.func).startswith("tl.")
    }
    kernels = {name for name, node in functions.items() if node.name not in called | used}
    assert kernels
    assert kernels <= {kernel for name in FILES for kernel, _, _ in compiled(name)}
