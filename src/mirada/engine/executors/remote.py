"""Runs one replica's steps on its workers."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from mirada.core.config.settings import Settings
from mirada.core.errors import EngineStoppedError
from mirada.core.media import Unit
from mirada.core.prompt import Floats
from mirada.core.step import Step, StepResult
from mirada.distributed.group import WorkerGroup, WorkerOutOfMemoryError
from mirada.distributed.lockstep import Lockstep
from mirada.distributed.serialization import pack_step
from mirada.engine.loop import SaveEncoded, StepLoop
from mirada.engine.metrics import Metric, balancing_metrics
from mirada.ops.place import PoolId
from mirada.runner.executor import Executor, Launch
from mirada.scheduler.scheduler import Scheduler


class RemoteExecutor(Executor):
    def __init__(self, group: WorkerGroup, lockstep: Lockstep, replica: int, settings: Settings) -> None:
        self.group = group
        self.outputs = {}
        self._lockstep = lockstep
        self._member = lockstep.join(self._send)
        self._workers = [index for index, rank in enumerate(group.ranks) if rank.replica == replica]
        """Their indices in the group, stage by stage."""
        self._shards = settings.tensor_parallel_size
        self._last_stage = self._workers[-self._shards :]
        self._has_draft_head = bool(settings.speculation and settings.speculation.has_head)
        self._encoding: list[Unit] = []
        """The units that the workers are encoding."""
        self._encoders = 0
        """How many workers have some of those."""
        self._encoded: dict[int, Any] = {}
        """The outcome of each one that has finished its share, by its place in `_workers`."""
        self._sent: deque[Future[Any]] = deque()
        self.balance = dict.fromkeys(self._workers, (0, 0.0)) if settings.enable_eplb else {}
        """For each worker: the experts that it has received, and the imbalance that it last saw."""

    def run(self, step: Step) -> Launch:
        launch = Launch.of(step)
        if not step.chunks:
            self._lockstep.rest(self._member)
        if step.encode or step.evict or self._encoding:
            started = time.perf_counter()
            self._encode(step, launch.result)
            launch.result.encoder_seconds = time.perf_counter() - started
        if self._has_draft_head and any(chunk.num_drafts for chunk in step.chunks):
            drafts, *_ = self.group.results(self._call(self._last_stage, "draft", pack_step(step)))
            for chunk, own in zip(step.chunks, drafts, strict=True):
                chunk.keep_drafts(own)
        return launch

    def sample(self, launch: Launch) -> None:
        """Only now is the step sent."""
        if launch.step.chunks:
            self._sent.append(self._lockstep.step(self._member, launch.step))

    def wait(self, launch: Launch) -> StepResult | None:
        result: StepResult | None = self.group.results([self._sent.popleft()])[0].result
        return result

    def export(self, key: bytes) -> Floats:
        parts: Floats = self._ask(self._workers[:1], "export", key)[0]
        return parts

    def count_experts(self, counting: bool) -> None:
        self._ask(self._workers, "count_experts", counting)

    def take_expert_loads(self) -> dict[PoolId, list[int]]:
        """The shards of a stage have all counted the same."""
        loads: dict[PoolId, list[int]] = {}
        for of_worker in self._ask(self._workers, "take_expert_loads"):
            loads |= of_worker
        return loads

    def _encode(self, step: Step, result: StepResult) -> None:
        """Has the workers go on with their shares of the step's units. A share of None means the one that it has."""
        shares: Sequence[list[Unit] | None] = [None] * len(self._workers)
        if step.encode != self._encoding:
            shares = _divide(step.encode, len(self._workers))
            self._encoding = step.encode
            self._encoders = len([share for share in shares if share])
            self._encoded = {}
        with self.group.call_lock:
            assigned = zip(self._workers, shares, strict=True)
            calls = [self.group.call(worker, "encode", step.evict, share) for worker, share in assigned]
        if not self._encoding:
            return
        for place, outcome in enumerate(self.group.results(calls)):
            if outcome:
                self._encoded[place] = outcome
        if len(self._encoded) >= self._encoders:
            self._share_encoded(result)

    def _share_encoded(self, result: StepResult) -> None:
        """Has each worker broadcast the outputs that it has made."""
        outputs = [(place, output) for place, outcome in self._encoded.items() for output in outcome.outputs]
        self._call(self._workers, "share", outputs)
        result.encoded = {output.key: math.prod(output.shape) * output.dtype.itemsize for _, output in outputs}
        for outcome in self._encoded.values():
            result.failed |= outcome.failed
        self._encoding = []

    def _send(self, step: Step) -> Future[Any]:
        """It runs on the thread of whichever replica completes the round, and returns the call that samples."""
        earlier = self._workers[: -self._shards]
        with self.group.call_lock:
            calls = self._call(earlier, "step", pack_step(step, last_stage=False)) if earlier else []
            calls += self._call(self._last_stage, "step", pack_step(step))
        for index, call in zip(self.balance, calls, strict=False):
            call.add_done_callback(functools.partial(self._note_balance, index))
        return calls[-self._shards]

    def _note_balance(self, index: int, call: Future[Any]) -> None:
        # The group itself hears of a call that fails.
        with contextlib.suppress(Exception):
            self.balance[index] = call.result()[1:]

    def _ask(self, workers: Sequence[int], method: str, *arguments: Any) -> list[Any]:
        return self.group.results(self._call(workers, "ask_runner", method, *arguments))

    def _call(self, workers: Sequence[int], method: str, *arguments: Any) -> list[Future[Any]]:
        with self.group.call_lock:
            return [self.group.call(index, method, *arguments) for index in workers]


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

    def __init__(self, scheduler: Scheduler, runner: RemoteExecutor, save_encoded: SaveEncoded | None) -> None:
        self._in_flight: deque[Launch] = deque()
        super().__init__(scheduler, runner, save_encoded)
        runner.group.failure.add_done_callback(lambda failure: self.fail(str(failure.result())))

    def check_health(self) -> None:
        """The replicas of one group stop at the same moment, so that none is given the requests of another."""
        super().check_health()
        failure = self.runner.group.failure
        if failure.done():
            raise EngineStoppedError(str(failure.result()))

    def metrics(self) -> list[Metric]:
        balance = list(self.runner.balance.values())
        if not balance:
            return super().metrics()
        moved, imbalances = zip(*balance, strict=True)
        return super().metrics() + balancing_metrics(sum(moved), max(imbalances))

    def _step(self) -> bool:
        step = self.scheduler.schedule()
        launch = self._launch(step)
        self.scheduler.restrict(step)
        self.runner.sample(launch)
        if step.chunks:
            self._in_flight.append(launch)
        busy = bool(step or self._in_flight)
        if self._in_flight and (not step.chunks or len(self._in_flight) == self.scheduler.budgets.batches):
            self._collect(self._in_flight.popleft())
        return busy

    def _collect(self, launch: Launch) -> None:
        try:
            super()._collect(launch)
        except WorkerOutOfMemoryError:
            # The step's largest request must fail here, or it would go on to stop the next replica.
            self._take_back(launch.step)
            raise

    def _release(self) -> None:
        self._in_flight.clear()
        self.runner.group.end(EngineStoppedError(self._stop_reason))
