"""How a call reaches a worker. Calls and their outcomes are pickles, whether they go over a pipe or through Ray."""

import pickle
import traceback
from concurrent.futures import Future
from typing import Any


def encode_call(method: str, arguments: tuple[Any, ...]) -> bytes:
    return pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)


def settle(future: Future[Any], value: Any, error: BaseException | None) -> None:
    """Gives a call's future the outcome that `WorkerWrapper.run` sent."""
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)


class WorkerWrapper:
    """The worker's end of a `WorkerHandle`."""

    _worker: Any = None

    def run(self, call: bytes) -> bytes:
        """Runs an encoded call. The outcome is the pair (value, None), or (None, error) if the method raised."""
        try:
            if self._worker is None:
                # The import takes seconds, so it waits until the process is listening for calls.
                from mirada.distributed.worker import Worker

                self._worker = Worker()
            method, arguments = pickle.loads(call)
            value = getattr(self._worker, method)(*arguments)
            return pickle.dumps((value, None), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            return _encode_error(error)


def _encode_error(error: Exception) -> bytes:
    """An exception that does not survive pickling is sent as a RuntimeError with its text."""
    try:
        outcome = pickle.dumps((None, error))
        pickle.loads(outcome)
    except Exception:
        return pickle.dumps((None, RuntimeError(f"{type(error).__name__}: {error}")))
    return outcome
