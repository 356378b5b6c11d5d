"""The benchmark of `make gpu`, in its tiny form."""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
WORKLOADS = ["photo", "again", "prefill", "decode", "batch", "gallery", "video"]


def benchmark(*options):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True, env=environment)


def rows(output):
    lines = output.strip().rpartition("\n\n")[2].splitlines()
    assert lines[0].split() == ["workload", "unit", "Mirada", "transformers", "vLLM", "target"]
    return {line.split()[0]: line.split()[1:] for line in lines[1:]}


def test_both_engines_do_the_same_work_and_fill_the_table():
    done = benchmark("--tiny")
    assert done.returncode == 0, done.stdout + done.stderr

    chat = len("user\n\nassistant\n") + 3  # a token for each byte, and three markers
    asked, asked_again = chat + len("Describe what you see."), chat + len("Which colour is the most common?")
    expected = {  # prompts, their tokens, and new tokens; a picture has a token for 32 x 32 pixels, and two markers
        "photo": (1, asked + 8 * 4 + 2, 1),
        "again": (1, asked_again + 8 * 4 + 2, 1),
        "prefill": (1, 96, 1),
        "decode": (1, 32, 4),
        "batch": (3, 3 * 32, 3 * 4),
        "gallery": (3, 3 * (asked + 4 * 3 + 2), 3 * 4),
        "video": (1, asked + 2 * (len("<0.2 seconds>") + 4 * 2 + 2), 1),
    }
    for engine in ("mirada", "transformers"):
        lines = [line.split(" ", 2) for line in done.stdout.splitlines() if line.startswith(f"{engine} ")]
        results = {name: json.loads(values) for _, name, values in lines if name != "start"}
        assert {n: (r["prompts"], r["prompt_tokens"], r["new_tokens"]) for n, r in results.items()} == expected

    table = rows(done.stdout)
    for name in [*WORKLOADS, "ready"]:
        _, mirada, transformers, vllm, target = table[name]
        assert all(float(cell.replace(",", "")) > 0 for cell in (mirada, transformers, target))
        assert vllm == "-"


def test_a_failing_workload_is_shown_and_the_next_is_still_timed_and_profiled():
    options = "--tiny --engines mirada --workloads prefill decode --profile --settings"
    done = benchmark(*options.split(), '{"max_model_len": 64}')
    table = rows(done.stdout)
    assert done.returncode == 1
    assert table["prefill"][1] == "failed"
    assert "Mirada, prefill: " in done.stdout
    assert float(table["decode"][1].replace(",", "")) > 0
    assert "Host profile of decode" in done.stdout


def test_parts_without_time_are_shown_as_cut():
    done = benchmark("--tiny", "--tests", "--seconds", "0")
    assert done.returncode == 1
    assert {cell for name in WORKLOADS for cell in rows(done.stdout)[name][1:3]} == {"cut"}
    assert done.stdout.endswith("cut, out of time\n")


def test_without_a_gpu_nothing_runs():
    done = benchmark("--tests")
    assert (done.returncode, done.stdout) == (1, "")
    assert "No GPU" in done.stderr
