"""The `mirada` command. The commands import what is heavy only when they run, so that `--help` is quick."""

import gc
import importlib
import io
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING

from mirada.cli.signals import exit_on_signals
from mirada.cli.terminal import note
from mirada.core.errors import MiradaError

if TYPE_CHECKING:
    from cyclopts import App

COMMANDS = ("ask", "plan", "transcribe", "serve", "bench", "verify")


def main() -> None:
    exit_on_signals()
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    _log_to_stderr()
    status = run(sys.argv[1:])
    gc.freeze()  # or the interpreter would search every module for cycles on its way out
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Gives the exit status."""
    from cyclopts import CycloptsError

    try:
        _app(next(iter(arguments), None))(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        note(f"mirada: {error}")
        return 2
    except MiradaError as error:
        note(f"mirada: {error}")
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        return 128 + signal.SIGPIPE
    return 0


def _app(first: str | None) -> "App":
    from cyclopts import App

    import mirada

    app = App(
        name="mirada",
        help=mirada.__doc__,
        help_format="plaintext",
        version=lambda: str(mirada.__version__),
        result_action="return_value",
    )
    for name in [first] if first in COMMANDS else COMMANDS:  # making a command's flags takes time
        app.command(getattr(importlib.import_module(f"mirada.cli.{name}"), name))
    return app


def _log_to_stderr() -> None:
    logger = logging.getLogger("mirada")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
