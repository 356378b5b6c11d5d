"""Runs one replica's steps on its workers."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from mirada.core.errors import EngineStoppedError
from mirada.core.media import Unit
from mirada.core.prompt import Floats
from mirada.core.settings import Settings
from mirada.core.step import Step, StepResult
from mirada.engine.executors.crew import Crew, WorkerOutOfMemoryError
from mirada.engine.executors.lockstep import Lockstep
from mirada.engine.executors.travel import pack
from mirada.engine.loop import Keep, StepLoop
from mirada.engine.metrics import Metric, balancing_metrics
from mirada.ops.place import PoolId
from mirada.runner.executor import Executor, Launch
from mirada.scheduler.scheduler import Scheduler


class RemoteExecutor(Executor):
    def __init__(self, crew: Crew, lockstep: Lockstep, replica: int, settings: Settings) -> None:
        self.crew, self.outputs, self._lockstep, self._member = crew, {}, lockstep, lockstep.join(self._send)
        self._workers = [index for index, rank in enumerate(crew.ranks) if rank.replica == replica]
        self._shards, self._last_stage = settings.tensor_parallel_size, self._workers[-settings.tensor_parallel_size :]
        self._has_head = bool(settings.speculation and settings.speculation.model)
        self._units: list[Unit] = []
        self._encoders = 0  # workers that have some of those
        self._finished: dict[int, Any] = {}  # by place in `_workers`
        self._sent: deque[Future[Any]] = deque()
        self.balance = dict.fromkeys(self._workers, (0, 0.0)) if settings.enable_eplb else {}
        """For each worker: the experts that it has received, and the imbalance that it last saw."""

    def run(self, step: Step) -> Launch:
        launch = Launch.of(step)
        if not step.chunks:
            self._lockstep.rest(self._member)
        pause = not (step or self._sent)  # in which a tower may start compiling
        if step.encode or step.evict or self._units or pause:
            started = time.perf_counter()
            self._encode(step, launch.result)
            launch.result.encoder_seconds = time.perf_counter() - started
        if self._has_head and any(chunk.later for chunk in step.chunks):
            drafts, *_ = self.crew.results(self._call(self._last_stage, "draft", pack(step)))
            for chunk, own in zip(step.chunks, drafts, strict=True):
                chunk.keep_drafts(own)
        return launch

    def sample(self, launch: Launch) -> None:
        """Only now is the step sent."""
        if launch.step.chunks:
            self._sent.append(self._lockstep.step(self._member, launch.step))

    def wait(self, launch: Launch) -> StepResult | None:
        result: StepResult | None = self.crew.results([self._sent.popleft()])[0].result
        return result

    def export(self, key: bytes) -> Floats:
        parts: Floats = self._ask(self._workers[:1], "export", key)[0]
        return parts

    def count_experts(self, counting: bool) -> None:
        self._ask(self._workers, "count_experts", counting)

    def take_expert_loads(self) -> dict[PoolId, list[int]]:
        """The shards of a stage have all counted the same."""
        return {pool: load for loads in self._ask(self._workers, "take_expert_loads") for pool, load in loads.items()}

    def _encode(self, step: Step, result: StepResult) -> None:
        shares: Sequence[list[Unit] | None] = [None] * len(self._workers)
        if step.encode != self._units:
            self._units, shares = step.encode, _divide(step.encode, len(self._workers))
            self._encoders, self._finished = sum(map(bool, shares)), {}
        with self.crew.order:
            calls = [self.crew.call(i, "encode", step.evict, own) for i, own in zip(self._workers, shares, strict=True)]
        if not self._units:
            return
        self._finished |= {place: outcome for place, outcome in enumerate(self.crew.results(calls)) if outcome}
        if len(self._finished) < self._encoders:
            return
        outputs = [(place, output) for place, outcome in self._finished.items() for output in outcome.outputs]
        self._call(self._workers, "share", outputs)
        result.encoded = {output.key: math.prod(output.shape) * output.dtype.itemsize for _, output in outputs}
        result.failed = {key: why for outcome in self._finished.values() for key, why in outcome.failed.items()}
        self._units = []

    def _send(self, step: Step) -> Future[Any]:
        """On the thread of whichever replica completes the round."""
        earlier = self._workers[: -self._shards]
        with self.crew.order:
            calls = self._call(earlier, "step", pack(step, last_stage=False)) if earlier else []
            calls += self._call(self._last_stage, "step", pack(step))
        for index, call in zip(self.balance, calls, strict=False):
            call.add_done_callback(functools.partial(self._note_balance, index))
        return calls[-self._shards]

    def _note_balance(self, index: int, call: Future[Any]) -> None:
        with contextlib.suppress(Exception):  # the crew hears of it
            self.balance[index] = call.result()[1:]

    def _ask(self, workers: Sequence[int], method: str, *arguments: Any) -> list[Any]:
        return self.crew.results(self._call(workers, "ask_runner", method, *arguments))

    def _call(self, workers: Sequence[int], method: str, *arguments: Any) -> list[Future[Any]]:
        with self.crew.order:
            return [self.crew.call(index, method, *arguments) for index in workers]


def _divide(units: Sequence[Unit], workers: int) -> list[list[Unit]]:
    """The largest first, each to the worker that has the fewest tokens."""
    shares: list[list[Unit]] = [[] for _ in range(workers)]
    tokens = [0] * workers
    for unit in sorted(units, key=lambda unit: -unit.tokens):
        least = tokens.index(min(tokens))
        shares[least].append(unit)
        tokens[least] += unit.tokens
    return shares


class RemoteLoop(StepLoop[RemoteExecutor]):
    """It keeps a step in flight for each stage of the pipeline."""

    def __init__(self, scheduler: Scheduler, runner: RemoteExecutor, keep: Keep | None) -> None:
        self._in_flight: deque[Launch] = deque()
        super().__init__(scheduler, runner, keep)
        runner.crew.failure.add_done_callback(lambda failure: self.fail(str(failure.result())))

    def check_health(self) -> None:
        """The replicas of one crew stop at the same moment, so that none is given the requests of another."""
        super().check_health()
        if (failure := self._runner.crew.failure).done():
            raise EngineStoppedError(str(failure.result()))

    def metrics(self) -> list[Metric]:
        if not (balance := list(self._runner.balance.values())):
            return super().metrics()
        moved, imbalances = zip(*balance, strict=True)
        return super().metrics() + balancing_metrics(sum(moved), max(imbalances))

    def _turn(self) -> bool:
        step = self.scheduler.schedule()
        launch = self._launch(step)
        self.scheduler.restrict(step)
        self._runner.sample(launch)
        if step.chunks:
            self._in_flight.append(launch)
        busy = bool(step or self._in_flight)
        if self._in_flight and (not step.chunks or len(self._in_flight) == self.scheduler.budgets.batches):
            self._take_in(self._in_flight.popleft())
        return busy

    def _take_in(self, launch: Launch) -> None:
        try:
            super()._take_in(launch)
        except WorkerOutOfMemoryError:
            self._take_back(launch.step)  # or its largest request would go on to stop the next replica
            raise

    def _release(self) -> None:
        self._in_flight.clear()
        self._runner.crew.end(EngineStoppedError(self._stop_reason))
