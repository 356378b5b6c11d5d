"""Starts a model, in this process or in workers."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mirada.core.config.settings import Settings
from mirada.engine.loop import SaveEncoded, StepLoop
from mirada.families.registry import FALLBACK
from mirada.prompt.frontend import Frontend
from mirada.runner.setup import ModelSummary


class RunningModel(NamedTuple):
    loops: Sequence[StepLoop[Any]]
    """One for each replica."""
    summary: ModelSummary
    stop: Callable[[], None]


def start_model(frontend: Frontend, settings: Settings, save_encoded: SaveEncoded | None) -> RunningModel:
    """The module is imported by name, so that a model on one device loads none of the code for several."""
    module = "workers" if settings.has_workers else "local"
    if frontend.family is FALLBACK:
        module = "fallback"
    start = pkgutil.resolve_name(f"mirada.engine.executors.{module}:start")
    running: RunningModel = start(frontend, settings, save_encoded)
    return running
