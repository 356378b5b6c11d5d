"""This process's link to a Ray cluster, which engines and batch jobs share. Importing this does not import Ray."""

import contextlib
import importlib.util
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from mirada.core.checks import show
from mirada.core.errors import SettingError
from mirada.core.utils.extras import missing_extra
from mirada.distributed.ray.local import killing_if_we_die, start_local_ray

_HUB_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT")

_lock = threading.Lock()
_users = 0
_own_connection = contextlib.ExitStack()


class DriverEnvironment(NamedTuple):
    """What an actor takes over from the process that starts it. Keys stay behind, since Ray records variables."""

    folder: str
    variables: dict[str, str]

    @classmethod
    def here(cls) -> Self:
        names = [name for name in os.environ if name.startswith("MIRADA_") or name in _HUB_VARIABLES]
        return cls(str(Path.cwd()), {name: os.environ[name] for name in names if name != "MIRADA_API_KEY"})

    def enter(self) -> None:
        """Makes a relative path mean the same as in the driver, on a node that shares the folder."""
        with contextlib.suppress(OSError):
            os.chdir(self.folder)


@contextlib.contextmanager
def ray_session(*needed_modules: str) -> Iterator[None]:
    """A connection that the user made is left as it is. One that is made here ends with its last user."""
    global _users
    if not all(map(importlib.util.find_spec, ("ray", *needed_modules))):
        raise SettingError(missing_extra("ray", "distributed_executor_backend ray"))
    import ray

    with _lock:
        if not ray.is_initialized():
            _own_connection.enter_context(_connection())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _own_connection.close()


def cluster_address() -> str | None:
    """The address of a running cluster, or None if none is named. Ray itself would try a dead one for many minutes."""
    variable = os.environ.get("RAY_ADDRESS", "")
    if variable == "local":
        return None
    address = _address_of_last_start() if variable in ("", "auto") else variable
    if not variable and not address:
        return None
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it must be the head's HOST:PORT" if address else "`ray start` has not run here")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        source = "RAY_ADDRESS" if variable else "the last `ray start`"
        raise SettingError(f"no Ray cluster at {show(address or variable)}, which {source} names: {error}") from None
    return address


def _address_of_last_start() -> str:
    """Reads the file that the documentation of `ray.init` names. The address is empty if there is no such file."""
    temporary = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    try:
        return Path(os.environ.get("RAY_TMPDIR", temporary), "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return ""


@contextlib.contextmanager
def _connection() -> Iterator[None]:
    import ray

    address = cluster_address()
    local_agents = Future[list[int]]()
    closed = threading.Event()

    def connect_and_stay() -> None:
        """Linux ends a local Ray's processes with the thread that started them, so that thread has to stay."""
        try:
            if address:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
                local_agents.set_result([])
            else:
                local_agents.set_result(start_local_ray())
        except Exception as error:
            action = f"join {address}" if address else "start"
            cause = " ".join(str(error).split())
            local_agents.set_exception(SettingError(f"Ray cannot {action}: {cause}"))
        else:
            closed.wait()

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    threading.Thread(target=connect_and_stay, name="mirada-ray", daemon=True).start()
    try:
        agents = local_agents.result()
        if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
            # Ray has installed a handler of its own, which prints a native stack.
            signal.signal(signal.SIGTERM, sigterm_handler)
        with killing_if_we_die(agents) if agents else contextlib.nullcontext():
            yield
    finally:
        ray.shutdown()
        closed.set()
