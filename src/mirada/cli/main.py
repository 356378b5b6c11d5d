"""The `mirada` command. The commands import what is heavy only when they run, so that `--help` is quick."""

import gc
import importlib
import logging
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mirada.cli.dotted import undotted
from mirada.cli.signals import exit_on_signals
from mirada.cli.streams import OutputLost, guard_streams
from mirada.cli.terminal import note
from mirada.core.errors import MiradaError

if TYPE_CHECKING:
    from cyclopts import App

COMMANDS = ("ask", "plan", "batch", "convert", "transcribe", "serve", "bench", "verify", "experts")
_DISGUISE = "\0-"  # No real argument has a NUL.


def main() -> None:
    exit_on_signals()
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    guard_streams()
    _log_to_stderr()
    status = run(sys.argv[1:])
    gc.freeze()  # Otherwise the interpreter would search every module for cycles on its way out.
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Gives the exit status."""
    from cyclopts import CycloptsError

    from mirada.cli.help import help_for, overview

    first = next(iter(arguments), None)
    try:
        if not arguments or _asks_for_help(arguments):
            print(help_for(_command(first)) if first in COMMANDS else overview(map(_command, COMMANDS)))
        else:
            _call(first, arguments)
        sys.stdout.flush()
    except CycloptsError as error:
        message = str(error).replace(_DISGUISE, "-")  # The message quotes whole values, however long.
        note(f"mirada: {message}" if len(message) < 400 else f"mirada: {message[:200]}...{message[-200:]}")
        return 2
    except MiradaError as error:
        if isinstance(error, OutputLost) and error.reader_left:
            return 128 + signal.SIGPIPE
        note(f"mirada: {error}")
        return 1
    return 0


def _asks_for_help(arguments: list[str]) -> bool:
    flags = arguments[: arguments.index("--")] if "--" in arguments else arguments
    return "--help" in flags or "-h" in flags


def _call(first: str | None, arguments: list[str]) -> None:
    """cyclopts takes a lone - for a flag, so where it means stdin it goes by in disguise."""
    arguments = undotted(arguments)
    if first in ("ask", "plan"):
        arguments = [_DISGUISE if argument == "-" else argument for argument in arguments]
    command, bound, _ = _app(first).parse_args(arguments, exit_on_error=False, print_error=False)
    command(*map(_undisguised, bound.args), **{name: _undisguised(value) for name, value in bound.kwargs.items()})


def _undisguised(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_undisguised, value))
    return "-" if value == _DISGUISE else value


def _app(first: str | None) -> "App":
    from cyclopts import App

    import mirada

    app = App(name="mirada", version=lambda: str(mirada.__version__))
    for name in [first] if first in COMMANDS else COMMANDS:  # Making a command's flags takes time.
        app.command(_command(name))
    return app


def _command(name: str) -> Callable[..., Any]:
    command: Callable[..., Any] = getattr(importlib.import_module(f"mirada.cli.commands.{name}"), name)
    return command


def _log_to_stderr() -> None:
    logger = logging.getLogger("mirada")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
