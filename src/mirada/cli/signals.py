"""Ctrl-C and SIGTERM end the process at once.

An exception would not do: on its way out it waits for download threads, the step loop and open connections.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator

_last_acts: list[Callable[[], object]] = []


def exit_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _exit)


@contextlib.contextmanager
def before_exit(act: Callable[[], object]) -> Iterator[None]:
    """For what must not outlive the process, since a signal runs no `finally`."""
    _last_acts.append(act)
    try:
        yield
    finally:
        _last_acts.remove(act)


def _exit(number: int, _: object) -> None:
    try:
        for act in _last_acts:
            act()
    finally:
        os._exit(128 + number)
