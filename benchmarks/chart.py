"""Turns the lines that race.py prints into a Markdown table on stdout, and a chart."""

import argparse
import html
import json
from pathlib import Path
from typing import Any

from mirada.cli.benchmark.workloads import RATES, unit_of

CHARTED = ("photo", "prefill", "decode", "batch")  # the others measure caches, and would dwarf these
COLOURS = ("#1f6fb2", "#e08214", "#7fb3dc", "#f3c08a")
LEFT, UNIT, BAR, TOP = 70, 130, 15, 15

Row = dict[str, Any]


def compare(rows: list[Row]) -> list[float]:
    """Adds each row's ratio and share. A limit is the best reading in all of them, since noise only lowers it."""
    limits = [max(readings) for readings in zip(*(row["limits"] for row in rows), strict=True)]
    for row in rows:
        ours, theirs = (1 / row[name] if row["workload"] in RATES else row[name] for name in ("mirada", "peer"))
        wide, narrow, reading = (amount / limit for amount, limit in zip(row["work"], limits, strict=True))
        row |= {"ratio": theirs / ours, "share": max(wide + narrow, reading) / ours}
    return limits


def table(rows: list[Row]) -> str:
    lines = ["| Model and precision | Workload | Mirada | Peer | Ratio | Share of the limit |", "|---" * 6 + "|"]
    for row, before in zip(rows, [{}, *rows], strict=False):
        label = row["label"] * (row["label"] != before.get("label"))
        cells = [label, f"{row['workload']}, {unit_of(row['workload'])}", f"{row['mirada']:.3g}", f"{row['peer']:.3g}"]
        cells += [f"**{row['ratio']:.2f}\N{MULTIPLICATION SIGN}**", f"{row['share']:.0%}" if row["share"] else ""]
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
    parts.append(f'<text x="{LEFT + UNIT}" y="{y + 4}" text-anchor="middle">the peer\'s speed</text>')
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
    parser.add_argument("--svg", type=Path, required=True)
    arguments = parser.parse_args()
    rows = [json.loads(line) for path in arguments.results for line in path.read_text().splitlines()]
    limits = compare(rows)
    arguments.svg.write_text(chart(rows))
    print(table(rows))
    print("\nLimits: {:.0f} GOP/s in 16 bits, {:.0f} in 8, and {:.0f} GB/s.".format(*(x / 1e9 for x in limits)))


if __name__ == "__main__":
    main()
