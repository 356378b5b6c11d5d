"""A worker that is a Ray actor, as the engine sees it."""

import contextlib
import pickle
import queue
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from mirada.core.errors import EngineStoppedError
from mirada.distributed.activity import ProcessActivity
from mirada.distributed.handle import WorkerHandle, WorkerLocation
from mirada.distributed.rpc import encode_call, settle

PING_SECONDS = 1


class ActorHandle(WorkerHandle):
    def __init__(self, actor: Any, location: WorkerLocation, pid: int) -> None:
        self.location = location
        self.ended = Future()
        self.pid = pid
        self.last_activity: ProcessActivity | None = None
        self._actor = actor
        self._lock = threading.Lock()
        self._end_reason = ""
        self._calls = queue.SimpleQueue[tuple[Future[bytes], Future[Any]] | None]()
        """Ray's reply and the caller's future, for each open call. None ends the thread that reads them."""
        threading.Thread(target=self._receive, name="mirada-actor", daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        message = encode_call(method, arguments)
        result = Future[Any]()
        result.set_running_or_notify_cancel()
        with self._lock:
            if self._end_reason:
                result.set_exception(self._stopped_error())
            else:
                self._calls.put((call_remote(self._actor.run, message), result))
        return result

    def activity(self) -> ProcessActivity | None:
        return self.last_activity

    def kill(self) -> None:
        self.end("it was killed")

    def end(self, reason: str) -> None:
        with self._lock:
            if self._end_reason:
                return
            self._end_reason = reason
            self._calls.put(None)
            _kill(self._actor)
        self.ended.set_result(reason)

    def _stopped_error(self) -> EngineStoppedError:
        return EngineStoppedError(f"the worker has gone: {self._end_reason}")

    def _receive(self) -> None:
        """The futures' callbacks run on this thread, since on Ray's own they could block it."""
        while True:
            try:
                call = self._calls.get(timeout=PING_SECONDS)
            except queue.Empty:
                # The death of an idle actor shows only when it is called.
                with self._lock:
                    if self._end_reason:
                        return
                    ping = call_remote(self._actor.ping)
                self._wait_for(ping)
                continue
            if call is None:
                return
            reply, result = call
            settle(result, *self._outcome_of(reply))

    def _outcome_of(self, reply: Future[bytes]) -> tuple[Any, Exception | None]:
        try:
            if not self._wait_for(reply):
                return None, self._stopped_error()
            value, error = pickle.loads(reply.result())
        except Exception as unreadable:
            return None, unreadable
        return value, error

    def _wait_for(self, reply: Future[Any]) -> bool:
        """Returns whether the reply has arrived. If not, the worker has ended."""
        wait([reply, self.ended], return_when=FIRST_COMPLETED)
        if not reply.done():
            return False
        if error := reply.exception():
            self.end(f"it died on {self.location.address} ({type(error).__name__})")
        return error is None


def call_remote(method: Any, *arguments: Any) -> Future[Any]:
    """Calls an actor's method. Any failure is the future's."""
    import ray

    try:
        if not ray.is_initialized():
            # After the user's `ray.shutdown()`, a call would start another Ray.
            raise ConnectionError("Ray was shut down")
        reply: Future[Any] = method.remote(*arguments).future()
    except Exception as error:
        reply = Future()
        reply.set_exception(error)
    return reply


def _kill(actor: Any) -> None:
    import ray

    if ray.is_initialized():
        # This fails for an actor of an earlier connection, which is gone already.
        with contextlib.suppress(Exception):
            ray.kill(actor)
