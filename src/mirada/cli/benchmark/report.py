"""Samples as medians, ranges and ratios."""

import json
from statistics import median, median_low
from typing import Any

from mirada.cli.benchmark.workloads import RATES, Sample, Samples, unit_of
from mirada.cli.terminal import harmless

Json = dict[str, Any]


def summarise(models: dict[str, str], samples: Samples, peak_memory: int | None) -> Json:
    """`models` has each server's model. Ratios say how many times faster the first server is."""
    results = []
    for workload, by_server in samples.items():
        rows = [_row(workload, server, own) for server, own in by_server.items()]
        for row in rows[1:]:
            ratio = rows[0]["median"] / row["median"]
            row["ratio"] = ratio if workload in RATES else 1 / ratio
        results += rows
    return {"servers": models, "results": results, "peak_memory_bytes": peak_memory}


def as_json(summary: Json) -> str:
    return json.dumps(summary, indent=2)


def as_table(summary: Json) -> str:
    rows = [("workload", "server", "median", "range", "prompt tokens", "cached", "ratio")]
    rows += map(_cells, summary["results"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += ["", *(f"{server} runs {model}." for server, model in summary["servers"].items())]
    if len(summary["servers"]) > 1:
        lines.append(f"A ratio says how many times faster {next(iter(summary['servers']))} is, by the medians.")
    if summary["peak_memory_bytes"]:
        lines.append(f"Peak memory of mirada: {summary['peak_memory_bytes'] / 1e9:.2f} GB.")
    return harmless("\n".join(lines))


def _row(workload: str, server: str, samples: list[Sample]) -> Json:
    values = [sample.value for sample in samples]
    return {
        "workload": workload,
        "server": server,
        "unit": unit_of(workload),
        "median": median(values),
        "samples": values,
        "prompt_tokens": median_low(sample.prompt_tokens for sample in samples),
        "cached_tokens": median_low(sample.cached_tokens for sample in samples),
        "ratio": None,
    }


def _cells(row: Json) -> tuple[str, str, str, str, str, str, str]:
    form = ".1f" if row["workload"] in RATES else ".3f"
    counted = bool(row["prompt_tokens"])
    return (
        row["workload"],
        row["server"],
        f"{row['median']:{form}} {row['unit']}",
        f"{min(row['samples']):{form}} to {max(row['samples']):{form}}",
        str(row["prompt_tokens"]) if counted else "",
        str(row["cached_tokens"]) if counted else "",
        f"{row['ratio']:.2f}x" if row["ratio"] else "",
    )
