"""Ctrl-C and SIGTERM end the process at once, unless a command asks for time.

An exception would not do: on its way out it waits for download threads, the step loop and open connections.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_last_acts: list[Callable[[], object]] = []


def exit_on_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, _exit)


@contextlib.contextmanager
def before_exit(act: Callable[[], object]) -> Iterator[None]:
    """Runs `act` on a signal, for what must not outlive the process, since a signal runs no `finally`."""
    _last_acts.append(act)
    try:
        yield
    finally:
        _last_acts.remove(act)


@contextlib.contextmanager
def winding_down(stop: Callable[[], object], seconds: float) -> Iterator[None]:
    """The first signal calls `stop`. A second one ends the process, and so does the end of `seconds`."""

    def first(number: int, _: object) -> None:
        exit_on_signals()
        backstop = threading.Timer(seconds, _exit, (number, None))
        backstop.daemon = True
        backstop.start()
        stop()

    before = {number: signal.signal(number, first) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _exit(number: int, _: object) -> None:
    try:
        for act in _last_acts:
            act()
    finally:
        os._exit(128 + number)
