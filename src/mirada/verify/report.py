"""The table that `mirada verify` prints."""

from collections.abc import Sequence
from dataclasses import dataclass

from mirada.verify.comparison import Comparison

_HEADINGS = ("prompt", "tokens", "ids", "positions", "logprobs", "resizing", "result")


def table(rows: Sequence[Sequence[str]], mismatches: Sequence[str], notes: Sequence[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", *(f"Mismatch in {text}." for text in mismatches), *notes])


@dataclass(frozen=True)
class Report:
    comparisons: dict[str, Comparison | None]
    """The comparisons by prompt, with None for one that the reference cannot run."""
    tolerance: float
    notes: list[str]

    @property
    def mismatches(self) -> list[str]:
        return [
            f"{name}, {what}: {fault}"
            for name, comparison in self.comparisons.items()
            if comparison
            for what, fault in comparison.mismatches(self.tolerance).items()
        ]

    def __str__(self) -> str:
        rows = [_HEADINGS, *((name, *self._cells(comparison)) for name, comparison in self.comparisons.items())]
        return table(rows, self.mismatches, self.notes)

    def _cells(self, comparison: Comparison | None) -> tuple[str, ...]:
        if comparison is None:
            return ("-", "-", "-", "-", "-", "not compared")
        faults = comparison.mismatches(self.tolerance)
        scores = comparison.scores
        levels = comparison.resizing_error
        positions = "equal" if comparison.has_positions else "not compared"
        resizing = "-" if levels is None else f"{levels:.0f}/255"
        return (
            str(comparison.tokens),
            "differ" if "ids" in faults else "equal",
            "differ" if "positions" in faults else positions,
            f"{scores.largest_error:.1e}" if scores else "not compared",
            "differs" if "resizing" in faults else resizing,
            "MISMATCH" if faults else "ok",
        )
