"""A Ray of this process's own, for when there is no cluster to join."""

import contextlib
import logging
import os
import re
import subprocess
from collections.abc import Iterator

import psutil

from mirada.distributed.ray.internals import confined_to_this_machine

_VARIABLES = {
    # Despite its name, this means "listen on loopback only" on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # At Ray's default niceness, any other busy process starves the workers.
    "RAY_worker_niceness": "0",
}
_AGENT_COMMAND = re.compile(r"^ray::\w+Agent\b|^\S+( -u)? \S+agent(/main)?\.py ")


def start_local_ray() -> list[int]:
    """Returns the process ids of Ray's agents."""
    import ray

    this_process = psutil.Process()
    earlier_children = set(this_process.children())
    with _with_variables(), confined_to_this_machine():
        ray.init("local", logging_level=logging.ERROR, log_to_driver=False)
    agents = []
    for child in set(this_process.children()) - earlier_children:
        with contextlib.suppress(psutil.Error):
            if child.name() == "raylet":
                agents += [process.pid for process in child.children() if _is_agent(process)]
    return agents


@contextlib.contextmanager
def killing_if_we_die(pids: list[int]) -> Iterator[None]:
    """If this process is killed, Ray's agents would otherwise spend a minute trying to report it."""
    # The shell's input ends when this process does.
    command = ["sh", "-c", 'read _; kill -9 "$@"', "sh", *map(str, pids)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as shell:
        try:
            yield
        finally:
            shell.kill()


def _is_agent(process: psutil.Process) -> bool:
    try:
        return bool(_AGENT_COMMAND.search(" ".join(process.cmdline())))
    except psutil.Error:
        return False


@contextlib.contextmanager
def _with_variables() -> Iterator[None]:
    before = {name: os.environ.get(name) for name in _VARIABLES}
    os.environ.update(_VARIABLES)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
