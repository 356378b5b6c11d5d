"""The worker's end of a `Handle`. Calls and their outcomes travel as pickles."""

import pickle
import traceback
from typing import Any


class Callee:
    _worker: Any = None

    def run(self, call: bytes) -> bytes:
        """Takes a method's name and arguments. Gives its value and None, or None and what it raised."""
        try:
            if self._worker is None:
                from mirada.engine.executors.worker import Worker  # only now, since it takes seconds

                self._worker = Worker()
            method, arguments = pickle.loads(call)
            return pickle.dumps((getattr(self._worker, method)(*arguments), None), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            try:
                pickle.loads(failure := pickle.dumps((None, error)))
            except Exception:
                return pickle.dumps((None, RuntimeError(f"{type(error).__name__}: {error}")))
            return failure
