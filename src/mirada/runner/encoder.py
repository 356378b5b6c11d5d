"""Runs the encoder a slice of time at a time, and keeps its output for as long as the scheduler says."""

import logging
import threading
import time
from collections.abc import Generator

import torch

from mirada.core.media import Encoded, Unit
from mirada.core.step import Step, StepResult
from mirada.layers.model import Model
from mirada.ops.interface import Ops
from mirada.ops.memory import is_shortage
from mirada.runner.sampler import not_finite

logger = logging.getLogger(__name__)

SLICE_SECONDS = 0.02  # After this, the encoder gives way to the streams at the end of its current layer.

_Outcomes = dict[bytes, Encoded | str]
"""Each unit's output, or the reason why it has none."""
_Job = Generator[bool | None, None, _Outcomes]
"""Yields between layers. It yields True when all its work is queued, and only waiting for the device is left."""


class EncoderRunner:
    def __init__(self, ops: Ops, model: Model) -> None:
        self._ops = ops
        self._model = model
        self._lock = threading.RLock()  # A finaliser may interrupt at any point.
        self._running = False
        self._interrupted = False
        self._units: list[Unit] = []
        self._job: _Job | None = None
        self.outputs: dict[bytes, Encoded] = {}

    def run(self, step: Step, result: StepResult) -> None:
        for key in step.evict:
            del self.outputs[key]
        if step.encode != self._units:
            self._units = step.encode
            self._job = None
        if not self._units:
            return
        self._job = self._job or self._encode(self._units)
        with self._lock:
            self._running = True
        try:
            outcomes = self._slice(self._job)
        finally:
            with self._lock:
                spoilt = self._interrupted
                self._running = self._interrupted = False
                self._ops.set_skipping(False)
        if spoilt or outcomes is not None:
            self._units = []
            self._job = None
        if outcomes and not spoilt:
            self._report(outcomes, result)

    def interrupt(self) -> None:
        """From any thread: gives up the layer under way, which can take minutes. Units still wanted start again."""
        with self._lock:
            if self._running:
                self._interrupted = True
                self._ops.set_skipping(True)

    def _report(self, outcomes: _Outcomes, result: StepResult) -> None:
        for key, outcome in outcomes.items():
            if isinstance(outcome, str):
                result.failed[key] = outcome
            else:
                self.outputs[key] = outcome
                result.encoded[key] = outcome.nbytes

    def _slice(self, job: _Job) -> _Outcomes | None:
        """The outcomes, if the job ends within the slice."""
        deadline = time.monotonic() + SLICE_SECONDS
        try:
            while not next(job):
                self._ops.keep_pace()
                if time.monotonic() >= deadline:
                    break
        except StopIteration as finished:
            outcomes: _Outcomes = finished.value
            return outcomes
        return None

    def _encode(self, units: list[Unit]) -> _Job:
        try:
            return (yield from self._encode_together(units))
        except Exception as error:  # The encoder keeps no state, so it can go on.
            logger.debug("The encoder failed", exc_info=True)
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            out_of_memory = is_shortage(error)
        if out_of_memory:
            if card := self._ops.memory:  # Only now has the traceback let go of the tensors.
                card.release()
            place = "the GPU" if card else "this machine"
            reason = f"{units[0].tokens} tokens at once do not fit the free memory of {place}; send a smaller size"
        if len(units) == 1:
            return {units[0].key: reason}
        outcomes: _Outcomes = {}
        for unit in units:  # They may belong to different requests, so the one at fault must be found.
            outcomes |= yield from self._encode([unit])
        return outcomes

    def _encode_together(self, units: list[Unit]) -> _Job:
        encoding = self._model.encode(units)
        if adapters := self._model.encoder_adapters:  # The scheduler sends only units with one adapter together.
            encoding = adapters.serving_in_turns(adapters.hold(units[0].adapter), encoding)
        encoded = yield from encoding
        parts = torch.stack(encoded.parts)
        extremes = self._ops.download(parts.aminmax())
        outcomes: _Outcomes = {}
        for unit, own in zip(units, parts.split([self._model.rows_of(unit) for unit in units], dim=1), strict=True):
            embeddings, *additions = own.clone()  # A copy can be freed without the others.
            outcomes[unit.key] = Encoded(embeddings, tuple(additions))
        if self._ops.steps_ahead:
            yield True  # A step of the decoder is launched meanwhile, so the device does not run dry.
        if not all(value.isfinite() for value in extremes()):
            raise FloatingPointError(not_finite("the encoder's output", self._ops.dtype))
        return outcomes
