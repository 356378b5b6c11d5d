"""The results of gpu.py, as a short table."""

import importlib.metadata
import platform
from typing import Any

from card.workloads import READY, WORKLOADS

ENGINES = {"mirada": "Mirada", "transformers": "transformers", "vllm": "vLLM"}
NOTE_WIDTH = 200

Results = dict[str, dict[str, dict[str, Any]]]
"""By engine, then by workload."""


def table(results: Results, names: list[str], notes: list[str]) -> str:
    rows = [["workload", "unit", *ENGINES.values(), "target"]]
    for name in names:
        workload = WORKLOADS.get(name, READY)
        cells = [_cell(results[engine][name]) if engine in results else "-" for engine in ENGINES]
        rows.append([name, workload.unit, *cells, f"{workload.target:,}"])
    lines = [f"{name:<9}{unit:<9}" + "".join(f"{cell:>14}" for cell in cells) for name, unit, *cells in rows]
    remarks = dict.fromkeys([*_remarks(results, names), *notes])
    return "\n".join([*lines, *(" ".join(remark.split())[:NOTE_WIDTH] for remark in remarks)])


def versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for package in ("torch", "triton", "transformers", "torchvision", "vllm"):
        try:
            found.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)


def _cell(result: dict[str, Any]) -> str:
    if result["status"] != "ok":
        return result["status"]
    return f"{result['figure']:,.{1 if result['figure'] < 1000 else 0}f}"


def _remarks(results: Results, names: list[str]) -> list[str]:
    """Why a figure is missing, and where the engines' work differs."""
    remarks = []
    for engine, own in results.items():
        failures: dict[str, list[str]] = {}
        for name in names:
            if "reason" in own[name]:
                failures.setdefault(own[name]["reason"], []).append(name)
        remarks += [f"{ENGINES[engine]}, {' '.join(failed)}: {reason}" for reason, failed in failures.items()]
    for name in names:
        done = {ENGINES[engine]: own[name] for engine, own in results.items() if "prompts" in own[name]}
        sizes = {engine: f"{r['prompts']} x {r['prompt_tokens'] // r['prompts']}" for engine, r in done.items()}
        if len(set(sizes.values())) > 1:
            remarks.append(f"{name}, prompts x tokens: " + ", ".join(map(" ".join, sizes.items())))
    return remarks
