"""Runs the encoder a slice of time at a time, and keeps its output for as long as the scheduler says."""

import logging
import time
from collections.abc import Generator

from mirada.core.media import Encoded, Unit
from mirada.core.step import Step, StepResult
from mirada.layers.model import Model

logger = logging.getLogger(__name__)

SLICE_SECONDS = 0.02  # after this, the encoder gives way to the streams at the end of its current layer

_Job = Generator[None, None, dict[bytes, Encoded | str]]
"""Ends with each unit's output, or the reason why it has none."""


class EncoderRunner:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._units: list[Unit] = []
        self._job: _Job | None = None
        self.outputs: dict[bytes, Encoded] = {}

    def run(self, step: Step, result: StepResult) -> None:
        for key in step.evict:
            del self.outputs[key]
        if step.encode != self._units:
            self._units, self._job = step.encode, None
        if not self._units:
            return
        deadline = time.monotonic() + SLICE_SECONDS
        self._job = self._job or self._encode(self._units)
        try:
            next(self._job)
            while time.monotonic() < deadline:
                next(self._job)
        except StopIteration as finished:
            self._units, self._job = [], None
            for key, outcome in finished.value.items():
                if isinstance(outcome, str):
                    result.failed[key] = outcome
                else:
                    self.outputs[key], result.encoded[key] = outcome, outcome.nbytes

    def _encode(self, units: list[Unit]) -> _Job:
        outcomes: dict[bytes, Encoded | str] = {}
        try:
            encoded, start = (yield from self._model.encode(units)), 0
            for unit in units:
                # Copies, so that one unit's output can be freed without the others'.
                first, *rest = (part[start : start + unit.tokens].clone() for part in encoded.parts)
                outcomes[unit.key] = Encoded(first, tuple(rest))
                start += unit.tokens
            return outcomes
        except Exception as error:  # the encoder keeps no state, so it can go on
            logger.debug("The encoder failed", exc_info=True)
            if len(units) == 1:
                return {units[0].key: f"{type(error).__name__}: {error}".partition("\n")[0]}
        for unit in units:  # they may belong to different requests, so find the one at fault
            outcomes |= yield from self._encode([unit])
        return outcomes
