"""The thread that schedules and runs steps. Other threads reach its state only through commands."""

import contextlib
import logging
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from mirada.core.errors import EngineStoppedError, MiradaError, RequestError
from mirada.core.media import Encoded, Unit
from mirada.core.prompt import Floats
from mirada.core.step import Step, StepResult
from mirada.engine.metrics import Metric
from mirada.engine.recorder import MetricsRecorder
from mirada.engine.request import Request
from mirada.ops.memory import is_shortage
from mirada.output.answer import AnswerBuilder
from mirada.runner.executor import Executor, Launch
from mirada.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

CLOSED = "the engine is closed"
FORKED = "the engine does not survive a fork; make one in this process"
OUT_OF_MEMORY = "memory ran out while this request was computed; lower max_num_batched_tokens or max_num_seqs"

T = TypeVar("T")
ExecutorT = TypeVar("ExecutorT", bound=Executor)

SaveEncoded = Callable[[bytes, Floats], None]
"""Takes a unit's key and its encoder output, as [parts, tokens, width], for the disk cache."""


@dataclass(slots=True)
class _Scheduled:
    """What the loop knows of a sequence that the scheduler holds."""

    request: Request[Any]
    answer: AnswerBuilder
    last_token_time: float | None = None


class StepLoop(ABC, Generic[ExecutorT]):
    """A step is launched, sampled and collected, and a subclass says how those stages of different steps overlap.

    The thread starts at the end of `__init__`.
    """

    survives_shortage = False
    """Whether a step that runs out of memory can be taken back. Nothing may then be launched past it."""

    def __init__(self, scheduler: Scheduler, runner: ExecutorT, save_encoded: SaveEncoded | None = None) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.open_requests: set[Request[Any]] = set()
        """Those that were submitted, and whose listeners have yet to hear of their end."""
        self._open_calls: set[Future[Any]] = set()
        self._stop_reason: str | None = None
        # The lock guards those three. It is re-entrant because a finaliser may call `stop` at any point.
        self._lock = threading.RLock()
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._scheduled: dict[int, _Scheduled] = {}
        """By the sequence's id."""
        self._encoding_for: Collection[Request[Any]] = ()
        self._encoder_outputs = runner.outputs
        self._save_encoded = save_encoded
        self._recorder = MetricsRecorder(scheduler)
        self.thread = threading.Thread(target=self._run, name="mirada-steps", daemon=True)
        self.thread.start()

    # ---- From any thread

    def check_health(self) -> None:
        if self._stop_reason or not self.thread.is_alive():
            raise EngineStoppedError(self._stop_reason or FORKED)

    def metrics(self) -> list[Metric]:
        return self._recorder.read()

    def output_of(self, key: bytes) -> Encoded | None:
        """A unit's cached encoder output. Whoever holds it keeps it alive, whatever the loop evicts later."""
        return self._encoder_outputs.get(key) if key in self.scheduler.encoder else None

    def submit(self, requests: Sequence[Request[Any]]) -> None:
        """Requests that are submitted together are scheduled together."""
        with self._lock:
            self.check_health()
            self.open_requests.update(requests)
        self.post(lambda: self._add(requests))

    def abort(self, request: Request[Any]) -> None:
        """Does nothing if the request has already ended."""
        request.aborted = True
        self.post(lambda: self._end(request))
        encoding_for = self._encoding_for
        if request in encoding_for and all(other.aborted for other in encoding_for):
            self._interrupt_encoder()

    def post(self, command: Callable[[], object]) -> None:
        """Has the loop's thread run `command` between two launches, after all that were posted before it."""
        self._commands.put(command)

    def call(self, function: Callable[[], T]) -> T:
        """As `post`, but it waits for the result."""
        future: Future[T] = Future()

        def command() -> None:
            future.set_result(function())
            with self._lock:
                self._open_calls.discard(future)

        with self._lock:
            self.check_health()
            self._open_calls.add(future)
        self.post(command)
        return future.result()

    def ask_runner(self, function: Callable[[ExecutorT], T]) -> T:
        return self.call(lambda: function(self.runner))

    def stop(self) -> None:
        self.fail(CLOSED)
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def fail(self, reason: str) -> None:
        """Tells the thread to end, without waiting for it. The first reason stands."""
        with self._lock:
            self._stop_reason = self._stop_reason or reason
        # An idle loop sleeps until a command comes.
        self.post(lambda: None)
        self._interrupt_encoder()

    # ---- What a subclass supplies

    def _start(self) -> None:
        """Runs on the loop's thread before the first step."""

    @abstractmethod
    def _step(self) -> bool:
        """Launches a step, and collects any that are due. Returns whether there was work."""

    @abstractmethod
    def _release(self) -> None:
        """Frees the weights and the KV cache."""

    def _interrupt_encoder(self) -> None:
        """Gives up the encoder's layer that is under way, if that can be done. Any thread may call it."""

    # ---- The thread

    def _run(self) -> None:
        try:
            self._start()
            while not self._stop_reason:
                had_work = self._step()
                self._run_commands(wait=not had_work)
        except EngineStoppedError as error:
            # A worker has failed, and its error already says why.
            self.fail(str(error))
        except BaseException as error:
            logger.debug("The step loop died", exc_info=True)
            self.fail(f"the engine stopped on {type(error).__name__}: {error}".partition("\n")[0])
        self._encoder_outputs.clear()
        self._release()
        self._fail_all_open()

    def _run_commands(self, wait: bool) -> None:
        """Runs those that have come. With `wait`, it first sleeps until there is one."""
        while (wait or not self._commands.empty()) and not self._stop_reason:
            self._commands.get()()
            wait = False

    def _fail_all_open(self) -> None:
        with self._lock:
            waiters = [request.listener for request in self.open_requests]
            waiters += [future.set_exception for future in self._open_calls]
            self.open_requests.clear()
            self._open_calls.clear()
        for waiter in waiters:
            with contextlib.suppress(Exception):
                waiter(EngineStoppedError(self._stop_reason))

    # ---- The stages of a step

    def _launch(self, step: Step) -> Launch:
        waiting = {unit: self._requests_of(step.waiting.get(unit.key, ())) for unit in step.encode}
        self._encoding_for = {request for requests in waiting.values() for request in requests}
        try:
            # An empty step is run too, since it drops an encoding that nobody wants any more.
            launch = self.runner.run(step)
        except Exception as error:
            # The scheduler will not hear of these outputs, so it would never evict them.
            for unit in step.encode:
                self._encoder_outputs.pop(unit.key, None)
            launch = Launch.of(step)
            self._note_shortage(error, launch)
            return launch
        if waiting:
            self._collect_encoded(launch.result, waiting)
        return launch

    def _collect_encoded(self, result: StepResult, waiting: dict[Unit, list[Request[Any]]]) -> None:
        failures = self.scheduler.update_encoder(result)
        _charge_encoder(result, waiting)
        if self._save_encoded:
            for key in result.encoded:
                self._save_encoded(key, self.runner.export(key))
        # Ending a request removes all its sequences, so the requests are looked up first.
        failed = [(self._scheduled[sequence.id].request, reason) for sequence, reason in failures]
        for request, reason in failed:
            self._end(request, RequestError(f"the media could not be encoded: {reason}"))

    def _sample(self, launch: Launch) -> None:
        try:
            self.runner.sample(launch)
        except Exception as error:
            self._note_shortage(error, launch)

    def _collect(self, launch: Launch) -> None:
        """Waits for a step's tokens, and hands them out."""
        result = None
        try:
            if not launch.short_of_memory:
                result = self.runner.wait(launch)
        except Exception as error:
            if not self.scheduler.is_latest(launch.step):
                raise
            self._note_shortage(error, launch)
        if result:
            self._hand_out(launch.step, result)
        else:
            self._take_back(launch.step)

    def _note_shortage(self, error: Exception, launch: Launch) -> None:
        """Marks a step that ran out of memory, to be taken back. Any other error is raised, and stops the loop."""
        if not (self.survives_shortage and launch.step.chunks and is_shortage(error)):
            raise error
        launch.short_of_memory = True
        launch.to_sample = None

    def _take_back(self, step: Step) -> None:
        largest = self.scheduler.take_back(step)
        if largest:
            logger.warning("A step ran out of memory, so its largest request fails.")
            self._end(self._scheduled[largest.id].request, RequestError(OUT_OF_MEMORY))

    def _hand_out(self, step: Step, result: StepResult) -> None:
        """Passes a step's tokens to their answers. The body of its loop runs for every token of every stream."""
        if result.broken:
            self._end_broken(result.broken)
        self.scheduler.advance(step, result.chunks)
        # Those two are dicts so that they keep the order of the chunks.
        streaming: dict[Request[Any], None] = {}
        ending: dict[Request[Any], None] = {}
        charged: set[Request[Any]] = set()
        generated = 0
        token_gaps = []
        now = time.perf_counter()
        for chunk, outcome in zip(step.chunks, result.chunks, strict=True):
            scheduled = self._scheduled.get(chunk.sequence)
            if scheduled is None:
                # The sequence ended while the step was in flight.
                continue
            request = scheduled.request
            answer = scheduled.answer
            previous = scheduled.last_token_time
            if previous is None and not request.timings.answering and request not in charged:
                charged.add(request)
                request.timings.prefill += result.decoder_seconds
            generated += answer.add(outcome)
            if outcome.token_ids or outcome.embedding is not None:
                scheduled.last_token_time = now
                if previous is None:
                    self._note_first_token(request, answer)
                else:
                    token_gaps.append(now - previous)
                if request.streamed:
                    streaming[request] = None
            if answer.finish_reason:
                self._unschedule(answer)
                ending[request] = None
        self._recorder.record_tokens(generated, token_gaps)
        self._notify(streaming, [request for request in ending if request.finished])

    def _end_broken(self, reasons: dict[int, str]) -> None:
        for sequence_id, reason in reasons.items():
            if scheduled := self._scheduled.get(sequence_id):
                self._end(scheduled.request, RequestError(reason))
        # NaN spreads to the tokens before it in its step, whose blocks others might reuse.
        self.scheduler.forget_prefixes()

    def _note_first_token(self, request: Request[Any], answer: AnswerBuilder) -> None:
        request.timings.token()
        if answer is request.answers[0]:
            self._recorder.record_prefill(request)

    def _notify(self, streaming: Iterable[Request[Any]], finished: Sequence[Request[Any]]) -> None:
        # A listener wakes a thread that wants the GIL, so none is called until the streams' outputs are made.
        ended = set(finished)
        outputs = [(request, request.task.output(request)) for request in streaming if request not in ended]
        for request in finished:
            self._end(request)
        for request, output in outputs:
            request.listener(output)

    # ---- Requests

    def _is_before_first_token(self, sequence_id: int) -> bool:
        scheduled = self._scheduled.get(sequence_id)
        return scheduled is not None and scheduled.last_token_time is None

    def _requests_of(self, sequence_ids: Iterable[int]) -> list[Request[Any]]:
        """Each request once, in order."""
        return list(dict.fromkeys(self._scheduled[sequence_id].request for sequence_id in sequence_ids))

    def _add(self, requests: Sequence[Request[Any]]) -> None:
        for request in requests:
            for answer in request.unfinished:
                self._scheduled[answer.sequence.id] = _Scheduled(request, answer)
                self.scheduler.add(answer.sequence)

    def _end(self, request: Request[Any], error: MiradaError | None = None) -> None:
        """Cuts short the answers that are still running, and calls the listener for the last time."""
        for answer in request.answers:
            if answer.sequence.id in self._scheduled:
                self._unschedule(answer)
                answer.finish("error" if error else "abort")
        if request not in self.open_requests:
            return
        outcome = error or request.task.output(request)
        self._recorder.record_end(request)
        with self._lock:
            self.open_requests.discard(request)
        request.listener(outcome)

    def _unschedule(self, answer: AnswerBuilder) -> None:
        del self._scheduled[answer.sequence.id]
        self.scheduler.remove(answer.sequence)


def _charge_encoder(result: StepResult, waiting: dict[Unit, list[Request[Any]]]) -> None:
    """Shares out an encoder call's time by tokens, and each unit's part among the requests that wait for it."""
    served: set[Request[Any]] = set()
    tokens = sum(unit.tokens for unit in waiting)
    for unit, requests in waiting.items():
        for request in requests:
            request.timings.encoder += result.encoder_seconds * unit.tokens / tokens / len(requests)
        if requests and unit.key in result.encoded:
            served.update(requests)
            # The others get the unit for nothing, as from a cache.
            first = requests[0]
            first.units_encoded[first.prompt.item_of[unit.key]] += 1
    for request in served:
        request.timings.encoder_calls += 1
