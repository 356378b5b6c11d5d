"""The thread that schedules and runs steps. Other threads reach its state only through commands."""

import contextlib
import logging
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from mirada.core.errors import EngineStoppedError, MiradaError, RequestError
from mirada.core.media import Encoded
from mirada.core.prompt import Floats
from mirada.core.step import Step, StepResult
from mirada.engine.accounting import charge_encoder
from mirada.engine.completion import Completion
from mirada.engine.metrics import Metric, Recorder, draft_metrics
from mirada.engine.request import Request
from mirada.ops.memory import is_shortage
from mirada.runner.executor import Executor, Launch
from mirada.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

CLOSED = "the engine is closed"
OUT_OF_MEMORY = "memory ran out while this request was computed; lower max_num_batched_tokens or max_num_seqs"

T = TypeVar("T")
E = TypeVar("E", bound=Executor)
Keep = Callable[[bytes, Floats], None]


class StepLoop(ABC, Generic[E]):
    """A subclass says how steps overlap. The thread starts at the end of `__init__`."""

    survives_shortage = False
    """Whether a step that runs out of memory can be taken back. Nothing may then be launched past it."""

    def __init__(self, scheduler: Scheduler, runner: E, keep: Keep | None = None) -> None:
        """`keep` is given each unit's output as it is made."""
        self.scheduler = scheduler
        self._recorder = Recorder()
        self._last_token: dict[int, float] = {}  # when, by sequence
        self._runner, self._keep, self._outputs = runner, keep, runner.outputs
        self._encoding_for: Collection[Request] = ()
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # a finaliser may call stop() at any point
        self._stop_reason: str | None = None
        self._waiters: set[Callable[[MiradaError], None]] = set()  # all who must hear if the loop ends
        self._scheduled: dict[int, tuple[Request, Completion]] = {}
        self._thread = threading.Thread(target=self._run, name="mirada-steps", daemon=True)
        self._thread.start()

    # ---- From any thread

    def check_health(self) -> None:
        if self._stop_reason or not self._thread.is_alive():
            raise EngineStoppedError(
                self._stop_reason or "the engine does not survive a fork; make one in this process"
            )

    def metrics(self) -> list[Metric]:
        scheduler = self.scheduler
        gauges = {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": 1 - scheduler.pool.available / scheduler.pool.total if scheduler.pool.total else 0,
        }
        counts = {"num_preemptions": scheduler.preemptions, "encoder_units": scheduler.encoder.units_encoded}
        return self._recorder.read(gauges, counts) + draft_metrics(scheduler.drafting)

    def output_of(self, key: bytes) -> Encoded | None:
        """Whoever holds the result keeps it alive, whatever the loop evicts later."""
        return self._outputs.get(key) if key in self.scheduler.encoder else None

    def submit(self, requests: Sequence[Request]) -> None:
        """Requests that are submitted together are scheduled together."""
        self._send(lambda: self._add(requests), *(request.listener for request in requests))

    def abort(self, request: Request) -> None:
        """Does nothing if the request has already ended."""
        request.abandoned = True
        self._commands.put(lambda: self._end(request, None))
        if request in (waiting := self._encoding_for) and all(other.abandoned for other in waiting):
            self._interrupt_encoder()

    def call(self, function: Callable[[], T]) -> T:
        """Runs `function` between two launches, and waits for its result."""
        future: Future[T] = Future()

        def command() -> None:
            future.set_result(function())
            self._forget(future.set_exception)

        self._send(command, future.set_exception)
        return future.result()

    def ask_runner(self, function: Callable[[E], T]) -> T:
        return self.call(lambda: function(self._runner))

    def stop(self) -> None:
        self.fail(CLOSED)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def fail(self, reason: str) -> None:
        """Does not wait for the thread to end. The first reason stands."""
        with self._lock:
            self._stop_reason = self._stop_reason or reason
        self._commands.put(lambda: None)
        self._interrupt_encoder()

    def _interrupt_encoder(self) -> None:
        """Gives up the layer under way, if that can be done."""

    def _send(self, command: Callable[[], object], *waiters: Callable[[MiradaError], None]) -> None:
        with self._lock:
            self.check_health()
            self._waiters.update(waiters)
        self._commands.put(command)

    def _forget(self, waiter: Callable[[MiradaError], None]) -> None:
        with self._lock:
            self._waiters.discard(waiter)

    # ---- On the loop's thread

    def _run(self) -> None:
        try:
            self._begin()
            while not self._stop_reason:
                self._obey(wait=not self._turn())
        except EngineStoppedError as error:  # of its workers
            self.fail(str(error))
        except BaseException as error:
            logger.debug("The step loop died", exc_info=True)
            self.fail(f"the engine stopped on {type(error).__name__}: {error}".partition("\n")[0])
        with self._lock:
            waiters, self._waiters = self._waiters, set()
        self._outputs.clear()
        self._release()
        for waiter in waiters:
            with contextlib.suppress(Exception):
                waiter(EngineStoppedError(self._stop_reason))

    def _begin(self) -> None:
        pass

    @abstractmethod
    def _turn(self) -> bool:
        """Launches a step, and takes in any that are due. Returns whether there was work."""

    @abstractmethod
    def _release(self) -> None:
        """Frees the weights and the KV cache."""

    def _obey(self, wait: bool) -> None:
        while (wait or not self._commands.empty()) and not self._stop_reason:
            self._commands.get()()
            wait = False

    def _launch(self, step: Step) -> Launch:
        waiting = {unit: self._requests(step.waiting.get(unit.key, ())) for unit in step.encode}
        self._encoding_for = {request for requests in waiting.values() for request in requests}
        try:
            launch = self._runner.run(step)  # an empty step too: it drops an encoding that nobody wants any more
        except Exception as error:
            for unit in step.encode:  # the scheduler will not hear of them
                self._outputs.pop(unit.key, None)
            return self._survive(error, Launch.of(step))
        if waiting:
            failures = self.scheduler.update_encoder(launch.result)
            charge_encoder(launch.result, waiting)
            if self._keep:
                for key in launch.result.encoded:
                    self._keep(key, self._runner.export(key))
            for request, reason in [(self._scheduled[sequence.id][0], why) for sequence, why in failures]:
                self._end(request, RequestError(f"the media could not be encoded: {reason}"))
        return launch

    def _sample(self, launch: Launch) -> None:
        try:
            self._runner.sample(launch)
        except Exception as error:
            self._survive(error, launch)

    def _take_in(self, launch: Launch) -> None:
        try:
            result = None if launch.short_of_memory else self._runner.wait(launch)
        except Exception as error:
            if not self.scheduler.is_latest(launch.step):
                raise
            result = None
            self._survive(error, launch)
        if result:
            self._hand_out(launch.step, result)
        else:
            self._take_back(launch.step)

    def _take_back(self, step: Step) -> None:
        if sequence := self.scheduler.take_back(step):
            logger.warning("A step ran out of memory, so its largest request fails.")
            self._end(self._scheduled[sequence.id][0], RequestError(OUT_OF_MEMORY))

    def _survive(self, error: Exception, launch: Launch) -> Launch:
        if not (self.survives_shortage and launch.step.chunks and is_shortage(error)):
            raise error
        launch.short_of_memory, launch.to_sample = True, None
        return launch

    def _hand_out(self, step: Step, result: StepResult) -> None:
        self.scheduler.advance(step, result.chunks)
        changed: dict[Request, None] = {}
        ending: dict[Request, None] = {}
        charged: set[Request] = set()
        now = time.perf_counter()
        for chunk, outcome in zip(step.chunks, result.chunks, strict=True):
            if chunk.sequence not in self._scheduled:
                continue  # it ended while the step was in flight
            request, completion = self._scheduled[chunk.sequence]
            if request not in charged and not request.timings.answering:
                charged.add(request)
                request.timings.prefill += result.decoder_seconds
            taken = completion.add(outcome)
            if outcome.token_ids or outcome.embedding is not None:
                changed[request] = None
                last, self._last_token[chunk.sequence] = self._last_token.get(chunk.sequence), now
                self._recorder.tokens(taken, last and now - last)
                if last is None:
                    request.timings.token()
                    if completion is request.completions[0]:
                        self._recorder.prefilled(request)
            if completion.finish_reason:
                self._unschedule(completion)
                ending[request] = None
        # A listener wakes a thread that wants the GIL, so none is called until all outputs are made.
        news = [(request, request.output()) for request in changed if request.streamed and not request.finished]
        for request in ending:
            if request.finished:
                self._end(request, None)
        for request, output in news:
            request.listener(output)

    def _requests(self, sequences: Iterable[int]) -> list[Request]:
        return list(dict.fromkeys(self._scheduled[number][0] for number in sequences))

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            for completion in request.unfinished:
                self._scheduled[completion.sequence.id] = request, completion
                self.scheduler.add(completion.sequence)

    def _end(self, request: Request, error: MiradaError | None) -> None:
        for completion in request.completions:
            if completion.sequence.id in self._scheduled:
                self._unschedule(completion)
                completion.finish("error" if error else "abort")
        if request.listener in self._waiters:
            output = request.output()
            self._recorder.ended(output)
            self._forget(request.listener)
            request.listener(error or output)

    def _unschedule(self, completion: Completion) -> None:
        del self._scheduled[completion.sequence.id]
        self._last_token.pop(completion.sequence.id, None)
        self.scheduler.remove(completion.sequence)
