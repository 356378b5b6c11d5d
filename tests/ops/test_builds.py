"""The kernels in builds that this machine would not otherwise run: with sanitizers, and for other chips.

SIMDe 0.8 or newer restates Arm's intrinsics in portable code; SIMDE_INCLUDE names its folder if that is not
/usr/include. The run on emulated Arm needs Debian's qemu-user and g++-aarch64-linux-gnu.
"""

import math
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
import pytest

from mirada.ops.cpu import instruction_sets
from tests.ops.test_kernels import STEP
from tests.ops.test_small_weights import FORMATS, WHOLE_BYTES_ERROR

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
SOURCES = sorted((ROOT / "csrc").rglob("*.cpp"))
SIMDE = Path(os.environ.get("SIMDE_INCLUDE", "/usr/include"))
KERNEL_TESTS = [f"tests/ops/test_{name}.py" for name in ("kernels", "small_weights", "codes", "experts")]
AVX512 = ["-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-mfma"]
FLAGS = {"avx512_zen": AVX512, "avx512": AVX512, "avx2": ["-mavx2", "-mfma"], "generic": []}


def build(output, isa, sources, *flags, compiler="g++", header=None):
    header = header or f"isa/{isa}.h"
    names = [f"-DMIRADA_ISA={isa}", f'-DMIRADA_ISA_HEADER="{header}"', f"-DMIRADA_MODULE_NAME=_kernels_{isa}"]
    command = [compiler, "-std=c++17", "-ffp-contract=off", "-pthread", "-w", f"-I{ROOT / 'csrc'}", *names, *flags]
    objects = [output.with_name(f"{source.stem}.o") for source in sources]
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda source, to: subprocess.run([*command, "-c", source, "-o", to], check=True), sources, objects
            )
        )
    subprocess.run([*command, *objects, "-o", output], check=True)
    return output


def run_kernel_tests(folder, isa, *flags, header=None, **environment):
    bindings = Path(nanobind.source_dir())
    folders = nanobind.include_dir(), bindings.parent / "ext/robin_map/include", sysconfig.get_path("include")
    flags = (
        "-O1",
        *flags,
        "-fPIC",
        "-shared",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",
        *(f"-I{f}" for f in folders),
    )
    module = build(folder / f"_kernels_{isa}.so", isa, [*SOURCES, bindings / "nb_combined.cpp"], *flags, header=header)
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "tests.builds", *KERNEL_TESTS]
    command += ["-k", "not engine and not back_end and not unknown_kernels"]  # those choose the installed module
    subprocess.run(command, cwd=ROOT, env=os.environ | environment | {"KERNELS_UNDER_TEST": str(module)}, check=True)


def run_under_the_sanitizers(folder, isa, *flags, header=None):
    # Python is not C++, so the library that throws has to be loaded before the sanitizer looks for it.
    libraries = (["g++", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    preload = " ".join(subprocess.check_output(command, text=True).strip() for command in libraries)
    flags = (*flags, "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    run_kernel_tests(folder, isa, *flags, header=header, LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0")


def test_under_the_sanitizers(tmp_path):
    isa = next(name for name in instruction_sets() if name in FLAGS)
    run_under_the_sanitizers(tmp_path, isa, *FLAGS[isa])


@pytest.mark.skipif("avx512" not in instruction_sets(), reason="the model of AMX runs beside AVX-512")
def test_amx_on_a_model_of_its_instructions(tmp_path):
    run_under_the_sanitizers(tmp_path, "amx", *AVX512, header=ROOT / "tests/builds/amx_model.h")


@pytest.mark.skipif(not (SIMDE / "simde/arm/neon/cvtn.h").exists(), reason="needs SIMDe 0.8")
def test_neon_on_simde(tmp_path):
    (tmp_path / "arm_neon.h").write_text("#include <simde/arm/neon.h>\n")
    run_kernel_tests(tmp_path, "neon", "-DSIMDE_ENABLE_NATIVE_ALIASES", f"-I{tmp_path}", f"-I{SIMDE}")


@pytest.mark.skipif(not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-g++"])), reason="needs Arm's tools")
def test_neon_on_an_emulated_chip(tmp_path):
    sources = [ROOT / "tests/builds/driver.cpp", *(source for source in SOURCES if source.stem != "bindings")]
    flags = ["-O3", "-static", "-march=armv8.2-a+dotprod"]
    driver = build(tmp_path / "driver", "neon", sources, *flags, compiler="aarch64-linux-gnu-g++")
    lines = map(str.split, subprocess.check_output(["qemu-aarch64", "-cpu", "max", driver], text=True).splitlines())
    found = {name: (float(error), same) for name, error, same in lines}
    bounds = {name: 1.1 * math.hypot(error, STEP * (203 / 12) ** 0.5) for name, (_, _, error) in FORMATS.items()}
    bounds |= {
        "bytes": 1.1 * WHOLE_BYTES_ERROR,
        "codes8": 1.1 * FORMATS["int8"][2],
        "float32": 1e-6,
        "int16": STEP * (203 / 6) ** 0.5,
        "float32-attention": 1e-6,
        "int16-attention": 1 / 1023,
    }
    assert {name: (error <= bounds[name], same) for name, (error, same) in found.items()} == dict.fromkeys(
        bounds, (True, "1")
    ), found
