"""This process's link to a Ray cluster, which engines and batch jobs share. Importing this does not import Ray."""

import contextlib
import importlib.util
import logging
import os
import re
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

from mirada.core.checks import check_setting as check
from mirada.core.checks import show
from mirada.core.errors import SettingError
from mirada.core.extras import missing_extra

PLACING_SECONDS = 30
"""How long to wait for resources that the cluster has, but that other work holds."""
STARTING_SECONDS = 300
_HUB = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT")
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # means loopback only, on any system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # by default, any other busy process starves the workers
}

_lock = threading.Lock()
_users = 0
_own = contextlib.ExitStack()

Resources = Mapping[str, float]


class Surroundings(NamedTuple):
    """What an actor takes over from the process that starts it. Keys stay behind, since Ray records variables."""

    folder: str
    variables: dict[str, str]

    @classmethod
    def here(cls) -> "Surroundings":
        names = [name for name in os.environ if name.startswith("MIRADA_") or name in _HUB]
        return cls(str(Path.cwd()), {name: os.environ[name] for name in names if name != "MIRADA_API_KEY"})

    def enter(self) -> None:
        """So that a relative path means the same, on a node that shares the folder."""
        with contextlib.suppress(OSError):
            os.chdir(self.folder)


@contextlib.contextmanager
def joined(*modules: str) -> Iterator[None]:
    """A link that the caller made is left as it is. One that is made here ends with its last user."""
    global _users
    if not all(map(importlib.util.find_spec, ("ray", *modules))):
        raise SettingError(missing_extra("ray", "distributed_executor_backend ray"))
    import ray

    with _lock:
        if not ray.is_initialized():
            _own.enter_context(_connected())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _own.close()


def nodes() -> dict[str, Resources]:
    """The living ones, by id."""
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def uses_gpus(device: str, cluster: Sequence[Resources]) -> bool:
    check.that(":" not in device, "device", "auto, cpu or cuda on Ray, which chooses the cards", device)
    return device == "cuda" or (device == "auto" and any(node.get("GPU") for node in cluster))


def room(cluster: Sequence[Resources], kind: str, each: int) -> int:
    """For actors that need `each` of a kind of resource."""
    return sum(int(node.get(kind, 0)) // each for node in cluster)


def check_room(cluster: Sequence[Resources], kind: str, each: int, count: int, what: str) -> None:
    if (most := room(cluster, kind, each)) < count:
        total = sum(node.get(kind, 0) for node in cluster)
        raise SettingError(
            f"the Ray cluster has room for {most} of {count} {what} with {each} {kind} each:"
            f" it has {total:g} {kind} on {len(cluster)} node{'s' * (len(cluster) != 1)}"
        )


def busy(kind: str, wanted: int) -> SettingError:
    import ray

    free, total = ray.available_resources().get(kind, 0), ray.cluster_resources().get(kind, 0)
    return SettingError(f"Ray found no place for {wanted} {kind}: {free:g} of the cluster's {total:g} are free")


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    import ray

    address, ready, over = _address(), Future[None](), threading.Event()

    def keep() -> None:
        """Linux ends a private Ray's processes with the thread that started them, so that thread has to stay."""
        try:
            with contextlib.nullcontext() if address else _privately():
                ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            cause = " ".join(str(error).split())
            ready.set_exception(SettingError(f"Ray cannot {f'join {address}' if address else 'start'}: {cause}"))
        else:
            ready.set_result(None)
            over.wait()

    handler = signal.getsignal(signal.SIGTERM)
    threading.Thread(target=keep, name="mirada-ray", daemon=True).start()
    try:
        ready.result()
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray has put its own, which prints a native stack
        with contextlib.nullcontext() if address else _minding_agents():
            yield
    finally:
        ray.shutdown()
        over.set()


def _address() -> str | None:
    """Of a running cluster. Ray itself would try a dead one for many minutes."""
    from ray._private.utils import read_ray_address

    given = os.environ.get("RAY_ADDRESS", "")
    address: str | None = read_ray_address() if given in ("", "auto") else given
    if given == "local" or not (given or address):
        return None
    source = "RAY_ADDRESS" if given else "the last `ray start`"
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it must be the head's HOST:PORT" if address else "`ray start` has not run here")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise SettingError(f"no Ray cluster at {show(address or given)}, which {source} names: {error}") from None
    return address


@contextlib.contextmanager
def _privately() -> Iterator[None]:
    """Ray has no options for this. Its API server asks cloud metadata services, even with all reporting off."""
    from ray._private import node, ray_constants

    def no_api_server(self: Any, **_: Any) -> None:
        self._webui_url = ""

    before = {name: os.environ.get(name) for name in _PRIVATE}
    os.environ.update(_PRIVATE)
    try:
        with (
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(node.Node, "start_api_server", no_api_server),
        ):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _minding_agents() -> Iterator[None]:
    """If this process is killed, a private Ray's two agents would spend a minute trying to report it."""
    import psutil
    from ray._private import worker

    raylet, agents = psutil.Process(worker._global_node.all_processes["raylet"][0].process.pid), []
    for child in raylet.children():
        with contextlib.suppress(psutil.Error):
            if re.search(r"^ray::\w+Agent\b|^\S+( -u)? \S+agent(/main)?\.py ", " ".join(child.cmdline())):
                agents.append(str(child.pid))
    command = ["sh", "-c", 'read _; kill -9 "$@"', "sh", *agents]  # its input ends when this process does
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as minder:
        try:
            yield
        finally:
            minder.kill()
