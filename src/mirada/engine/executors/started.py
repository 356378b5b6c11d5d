"""What starting a model gives the engine, wherever it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mirada.engine.loop import StepLoop
from mirada.runner.setup import Facts


class Started(NamedTuple):
    loops: Sequence[StepLoop[Any]]
    """One for each replica."""
    facts: Facts
    stop: Callable[[], None]
