"""The `mirada` command. The commands import what is heavy only when they run, so that `--help` is quick."""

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


def main() -> None:
    exit_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    _log_to_stderr()
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Gives the exit status."""
    from cyclopts import CycloptsError

    try:
        _app()(arguments, exit_on_error=False, print_error=False)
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


def _app() -> "App":
    from cyclopts import App

    import mirada
    from mirada.cli.ask import ask
    from mirada.cli.bench import bench
    from mirada.cli.plan import plan
    from mirada.cli.serve import serve
    from mirada.cli.verify import verify

    app = App(
        name="mirada",
        help=mirada.__doc__,
        help_format="plaintext",
        version=lambda: str(mirada.__version__),
        result_action="return_value",
    )
    for command in (ask, plan, serve, bench, verify):
        app.command(command)
    return app


def _log_to_stderr() -> None:
    logger = logging.getLogger("mirada")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
