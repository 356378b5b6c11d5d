"""Runs the encoder a slice of time at a time, and keeps its output for as long as the scheduler says."""

import logging
import time

from mirada.core.media import Unit
from mirada.core.step import Step, StepResult
from mirada.layers.model import Encoded, Encoding, Model

logger = logging.getLogger(__name__)

SLICE_SECONDS = 0.02  # after this, the encoder gives way to the streams at the end of its current layer


class EncoderRunner:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._units: list[Unit] = []
        self._job: Encoding | None = None
        self.outputs: dict[bytes, Encoded] = {}

    def run(self, step: Step, result: StepResult) -> None:
        for key in step.evict:
            del self.outputs[key]
        if step.encode != self._units:
            self._units, self._job = step.encode, None
        if not self._units:
            return
        deadline = time.monotonic() + SLICE_SECONDS
        try:
            self._job = self._job or self._model.encode(self._units)
            next(self._job)
            while time.monotonic() < deadline:
                next(self._job)
            return
        except StopIteration as finished:
            start = 0
            for unit in self._units:
                self.outputs[unit.key] = finished.value.rows(start, start + unit.tokens)
                result.encoded[unit.key] = self.outputs[unit.key].nbytes
                start += unit.tokens
        except Exception as error:  # the encoder keeps no state, so only the requests with these units are lost
            logger.debug("The encoder failed", exc_info=True)
            result.failed = {unit.key: f"{type(error).__name__}: {error}".partition("\n")[0] for unit in self._units}
        self._units, self._job = [], None
