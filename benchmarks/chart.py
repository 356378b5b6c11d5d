"""Turns the lines that race.py prints into a Markdown table on stdout, and a chart."""

import argparse
import html
import json
from pathlib import Path
from statistics import median
from typing import Any

from mirada.cli.benchmark.workloads import RATES, unit_of

CHARTED = ("photo", "prefill", "decode", "batch")  # the others measure caches, and would dwarf these
COLOURS = ("#1f6fb2", "#e08214", "#7fb3dc", "#f3c08a")
LEFT, UNIT, BAR, TOP = 70, 130, 15, 15

Row = dict[str, Any]


def compare(row: Row) -> Row:
    """Adds the medians of Mirada and of the fastest peer, and their ratio."""
    medians = {name: median(samples) for name, samples in row["samples"].items()}
    ours, is_rate = medians.pop("Mirada"), row["workload"] in RATES
    peer = (max if is_rate else min)(medians, key=medians.__getitem__)
    theirs = medians[peer]
    return row | {"ours": ours, "peer": peer, "theirs": theirs, "ratio": ours / theirs if is_rate else theirs / ours}


def table(rows: list[Row]) -> str:
    lines = ["| Model and precision | Workload | Mirada | Fastest peer | Its figure | Ratio |", "|---" * 6 + "|"]
    for row, before in zip(rows, [{}, *rows], strict=False):
        label = row["label"] * (row["label"] != before.get("label"))
        ours, theirs = (f"{float(f'{row[side]:.3g}'):,g}" for side in ("ours", "theirs"))
        ratio = f"**{row['ratio']:.2f}\N{MULTIPLICATION SIGN}**"
        cells = [label, f"{row['workload']}, {unit_of(row['workload'])}", ours, row["peer"], theirs, ratio]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rows: list[Row]) -> str:
    colours = dict(zip(dict.fromkeys(row["label"] for row in rows), COLOURS, strict=False))
    parts, y = [], TOP
    for workload in CHARTED:
        parts.append(f'<text x="8" y="{y + 12}" font-weight="bold">{workload}</text>')
        for row in (row for row in rows if row["workload"] == workload):
            width = round(UNIT * row["ratio"])
            parts.append(
                f'<rect x="{LEFT}" y="{y}" width="{width}" height="{BAR - 2}" fill="{colours[row["label"]]}"/>'
            )
            parts.append(f'<text x="{LEFT + width + 5}" y="{y + 11}">{row["ratio"]:.2f}&#215;</text>')
            y += BAR
        y += BAR
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{y - 8}" stroke="#222" stroke-dasharray="4 3"/>')
    parts.append(f'<text x="{LEFT + UNIT}" y="{y + 4}" text-anchor="middle">the fastest peer</text>')
    for label, colour in colours.items():
        y += BAR + 3
        parts.append(f'<rect x="{LEFT}" y="{y}" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{LEFT + 18}" y="{y + 11}">{html.escape(label)}</text>')
    width = LEFT + 60 + round(UNIT * max(2, *(row["ratio"] for row in rows if row["workload"] in CHARTED)))
    size = f'width="{width}" height="{y + 25}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--svg", type=Path)
    arguments = parser.parse_args()
    rows = [compare(json.loads(line)) for path in arguments.results for line in path.read_text().splitlines()]
    if arguments.svg:
        arguments.svg.write_text(chart(rows))
    print(table(rows))


if __name__ == "__main__":
    main()
