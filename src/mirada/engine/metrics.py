"""What the engine counts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    value: float
