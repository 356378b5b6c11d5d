"""Runs the encoder a slice of time at a time, and keeps its output for as long as the scheduler says."""

import logging
import math
import threading
import time
from collections.abc import Generator

import torch

from mirada.core.media import Encoded, Unit
from mirada.core.step import Step, StepResult
from mirada.layers.model import Model, towers_of
from mirada.ops.interface import Ops
from mirada.ops.memory import is_shortage

logger = logging.getLogger(__name__)

SLICE_SECONDS = 0.02  # after this, the encoder gives way to the streams at the end of its current layer

_Outcomes = dict[bytes, Encoded | str]
"""Each unit's output, or the reason why it has none."""
_Job = Generator[None, None, _Outcomes]


class EncoderRunner:
    def __init__(self, ops: Ops, model: Model) -> None:
        self._ops, self._model, self._towers = ops, model, towers_of(model)
        self._lock = threading.RLock()  # a finaliser may interrupt at any point
        self._running = self._interrupted = False
        self._units: list[Unit] = []
        self._job: _Job | None = None
        self.outputs: dict[bytes, Encoded] = {}

    def between_steps(self, idle: bool) -> None:
        for tower in self._towers:
            tower.between_steps(idle)

    def run(self, step: Step, result: StepResult) -> None:
        self.between_steps(idle=not step)
        for key in step.evict:
            del self.outputs[key]
        if step.encode != self._units:
            self._units, self._job = step.encode, None
        if not self._units:
            return
        self._job = self._job or self._encode(self._units)
        with self._lock:
            self._running = True
        try:
            outcomes = self._slice(self._job)
        finally:
            with self._lock:
                spoilt, self._running, self._interrupted = self._interrupted, False, False
                self._ops.set_skipping(False)
        if spoilt or outcomes is not None:
            self._units, self._job = [], None
        for key, outcome in (outcomes or {}).items() if not spoilt else ():
            if isinstance(outcome, str):
                result.failed[key] = outcome
            else:
                self.outputs[key], result.encoded[key] = outcome, outcome.nbytes

    def interrupt(self) -> None:
        """From any thread: gives up the layer under way, which can take minutes. Units still wanted start again."""
        with self._lock:
            if self._running:
                self._interrupted = True
                self._ops.set_skipping(True)

    def _slice(self, job: _Job) -> _Outcomes | None:
        # Where work is only queued, the clock says nothing of how long the streams will wait.
        deadline = math.inf if self._ops.steps_ahead else time.monotonic() + SLICE_SECONDS
        try:
            next(job)
            while time.monotonic() < deadline:
                next(job)
        except StopIteration as finished:
            outcomes: _Outcomes = finished.value
            return outcomes
        return None

    def _encode(self, units: list[Unit]) -> _Job:
        try:
            encoded = yield from self._model.encode(units)
            checked = () if self._ops.steps_ahead else encoded.parts  # on a GPU, looking would mean waiting
            if not all(part.isfinite().all() for part in checked):
                raise FloatingPointError("the encoder's output is not finite")
            return _split(encoded, units, self._model)
        except Exception as error:  # the encoder keeps no state, so it can go on
            logger.debug("The encoder failed", exc_info=True)
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            out_of_memory = is_shortage(error)
        if out_of_memory:
            if card := self._ops.memory:  # only now has the traceback let go of the tensors
                card.release()
            place = "the GPU" if card else "this machine"
            reason = f"{units[0].tokens} tokens at once do not fit the free memory of {place}; send a smaller size"
        if len(units) == 1:
            return {units[0].key: reason}
        outcomes: _Outcomes = {}
        for unit in units:  # they may belong to different requests, so find the one at fault
            outcomes |= yield from self._encode([unit])
        return outcomes


def _split(encoded: Encoded, units: list[Unit], model: Model) -> _Outcomes:
    """Copies, so that one unit's output can be freed without the others'."""
    outcomes: _Outcomes = {}
    start = 0
    for unit in units:
        end = start + model.rows_of(unit)
        first, *rest = torch.stack([part[start:end] for part in encoded.parts])
        outcomes[unit.key] = Encoded(first, tuple(rest))
        start = end
    return outcomes
