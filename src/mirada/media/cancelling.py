"""How long work on media learns that its request has been aborted."""

from collections.abc import Callable

CheckCancelled = Callable[[], None]
"""Called between pieces of work. It raises once nobody wants the result any more."""


def never_cancelled() -> None:
    """The check of a caller that always waits for the result."""
