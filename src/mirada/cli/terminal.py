"""Progress, and text that came from a model, a file's name or a server."""

import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterator

from mirada.cli.signals import before_exit

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    """Without the characters that a terminal would obey, apart from tab and newline, and those that are not text."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def print_file(text: str) -> None:
    """Prints a file's text, or a piece of it. Where stdout is redirected it is UTF-8, which holds every letter."""
    if sys.stdout.isatty():
        text = harmless(text)
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    print(text, end="", flush=True)


def note(message: str) -> None:
    """One line on stderr."""
    print(harmless(" ".join(message.splitlines())), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(unit: str) -> Iterator[Callable[[str, float, float | None], None]]:
    """Gives a function of the activity, the amount done and the total. Only a terminal on stderr shows anything."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), "{task.fields[count]}", TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False)
    with before_exit(bar.stop), bar:  # The bar hides the cursor, so it must be stopped even on a signal.
        task = bar.add_task("", total=None, count="")

        def show(activity: str, done: float, total: float | None) -> None:
            count = f"{done:.0f}/{total:.0f} {unit}" if total else ""
            bar.update(task, description=activity, completed=done, total=total, count=count)

        yield show
