"""Times Mirada, transformers and, if it is installed, vLLM on a GPU, with random weights in Qwen3-VL-2B's shape.

A figure is the median of whole `generate` calls after warm-up, and `ready` is the import and a second start. Each
engine has its own process and its share of the time. The exit status is 1 if anything failed or was cut.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from card.checkpoint import write_checkpoint
from card.table import ENGINES, Results, table, versions
from card.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
NAMES = [*WORKLOADS, "ready"]
SHARES = {"tests": 5, "mirada": 5, "transformers": 3, "vllm": 5}  # what a part leaves goes to those after it
READY_SHARE = 0.2
MOST_TEST_PROCESSES = 12
GRACE_SECONDS = 8
CUT = {"status": "cut", "reason": "out of time"}


def run(arguments: list[str], deadline: float) -> int | None:
    """Runs Python. None if it was cut. Nothing that it started outlives it, so the card is free afterwards."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, *arguments]
    child = subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        return child.wait(max(0, deadline - time.time()))
    except subprocess.TimeoutExpired:
        child.send_signal(signal.SIGINT)  # pytest then reports what it has
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
        return None
    finally:
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def find_card() -> str:
    code = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    card = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout.strip()
    if not card:
        sys.exit(f"No GPU: {sys.executable} has no PyTorch that finds a CUDA device. Nothing was run.")
    return card


def run_tests(folder: Path, deadline: float) -> tuple[bool, str]:
    report = folder / "tests.xml"
    options = ["-m", "gpu", "-q", "--tb=short", "-rfE", "--continue-on-collection-errors", f"--junitxml={report}"]
    if importlib.util.find_spec("xdist"):  # Their time goes to compiling kernels, on the host.
        options += ["--numprocesses", str(min(os.cpu_count() or 1, MOST_TEST_PROCESSES))]
    status = run(["-m", "pytest", *options], deadline)
    try:
        cases = [{part.tag for part in case} for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
        failed = sum(bool(tags & {"failure", "error"}) for tags in cases)
        skipped = sum(tags == {"skipped"} for tags in cases)
        tally = f"{len(cases) - failed - skipped} passed, {failed} failed, {skipped} skipped"
    except (OSError, ElementTree.ParseError):
        tally = "no report"
    ending = "; cut, out of time" if status is None else f"; exit status {status}" if status else ""
    return status == 0, f"Tests: {tally}{ending}"


def start_engine(job: dict[str, Any], workloads: list[str], deadline: float, notes: list[str]) -> dict[str, Any]:
    """One process. It has a result for `start`, and for the workloads up to the first that fails."""
    if time.time() >= deadline:
        return {"start": CUT}
    file = Path(job["folder"]) / "results.jsonl"
    file.write_text("")
    job = job | {"workloads": workloads, "deadline": deadline, "results": str(file)}
    status = run(["-m", "card.worker", json.dumps(job)], deadline)
    lines = [json.loads(line) for line in file.read_text().split("\n")[:-1]]
    notes += [f"{ENGINES[job['engine']]}: {line['note']}" for line in lines if "note" in line]
    crashed = {"status": "failed", "reason": f"the process ended with status {status}"}
    found = {line.pop("name"): line for line in lines if "name" in line}
    unfinished = CUT if status is None or (status == 1 and found) else crashed  # 1 is from the worker's own timer
    results = {name: unfinished if result["status"] == "running" else result for name, result in found.items()}
    results = {"start": unfinished} | results
    for name, result in results.items():
        print(job["engine"], name, json.dumps(result), flush=True)
    return results


def time_engine(job: dict[str, Any], names: list[str], deadline: float, notes: list[str]) -> dict[str, Any]:
    """A failure may leave the engine or CUDA broken, so the workloads after it get a new process."""
    results: dict[str, Any] = {}
    left = [name for name in names if name != "ready"]
    until = deadline - READY_SHARE * (deadline - time.time()) * ("ready" in names)
    while True:
        found = start_engine(job, left, until, notes)
        if found["start"]["status"] != "ok" or (left and left[0] not in found):
            results |= dict.fromkeys(left, CUT if found["start"]["status"] == "ok" else found["start"])
        results |= {name: found[name] for name in left if name in found}
        if not (left := [name for name in left if name not in results]):
            break
    if "ready" in names:
        results["ready"] = start_engine(job, [], deadline, notes)["start"]
    return results


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=NAMES, default=NAMES)
    add("--engines", nargs="+", choices=list(ENGINES))
    add("--settings", type=json.loads, default={}, help='for LLM(), in JSON, such as {"enforce_eager": true}')
    add("--profile", action="store_true", help="print where the host's time goes in each workload")
    add("--tests", action="store_true", help="run `pytest -m gpu` first")
    add("--seconds", type=float, default=560, help="for the whole run (default: %(default)s)")
    add("--tiny", action="store_true", help="check this benchmark on a CPU, with a tiny model and tiny workloads")
    arguments = parser.parse_args()
    if not isinstance(arguments.settings, dict):
        parser.error("--settings must be a JSON object")
    return arguments


def main() -> int:
    arguments, began = parse(), time.time()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # children would inherit a background job's deafness
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that they are stopped too
    card = "CPU, tiny model: the figures mean nothing" if arguments.tiny else find_card()
    with_vllm = not arguments.tiny and importlib.util.find_spec("vllm")
    engines = arguments.engines or [engine for engine in ENGINES if engine != "vllm" or with_vllm]
    parts = ["tests"] * arguments.tests + engines
    results: Results = {}
    notes, passed, tally = [], True, "Tests: not run"
    with tempfile.TemporaryDirectory(prefix="mirada-gpu-") as folder:
        write_checkpoint(Path(folder), arguments.tiny)
        job = {"folder": folder} | {key: getattr(arguments, key) for key in ("tiny", "settings", "profile")}
        for index, part in enumerate(parts):
            share = SHARES[part] / sum(SHARES[later] for later in parts[index:])
            deadline = time.time() + share * (began + arguments.seconds - time.time())
            if part == "tests":
                passed, tally = run_tests(Path(folder), deadline)
            else:
                results[part] = time_engine(job | {"engine": part}, arguments.workloads, deadline, notes)
    notes += [f"Settings: {json.dumps(arguments.settings)}"] if arguments.settings else []
    notes += [f"{card}; {time.time() - began:.0f} s in all", versions(), tally]
    print(f"\n{table(results, arguments.workloads, notes)}")
    return int(not passed or any(result["status"] != "ok" for own in results.values() for result in own.values()))


if __name__ == "__main__":
    sys.exit(main())
