"""What runs on a Ray cluster's nodes for an engine."""

import os
import socket

import psutil

from mirada.distributed.activity import ProcessActivity, activity_of
from mirada.distributed.ray.session import DriverEnvironment
from mirada.distributed.rpc import WorkerWrapper


class WorkerActor(WorkerWrapper):
    """Takes and gives pickles, since Ray would make arrays read-only and wrap exceptions."""

    def __init__(self, environment: DriverEnvironment) -> None:
        environment.enter()

    def locate(self) -> tuple[str, str, int | None, int]:
        """Returns its address, network interface, GPU and process id."""
        import ray

        address = ray.util.get_node_ip_address()
        return address, _interface(address), _gpu_index(ray.get_gpu_ids()), os.getpid()

    def ping(self) -> None:
        pass


class NodeMonitor:
    """Answers for its node, however busy the workers are."""

    def activities(self, pids: list[int]) -> list[ProcessActivity | None]:
        return list(map(activity_of, pids))


def _gpu_index(assigned: list[int] | list[str]) -> int | None:
    """Ray names a GPU as CUDA_VISIBLE_DEVICES does, whereas PyTorch counts only the visible ones."""
    if not assigned:
        return None
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",").index(str(assigned[0]))
    return int(assigned[0])


def _interface(address: str) -> str:
    own = socket.getaddrinfo(address, None)[0][4][0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return str(name)
    if str(own).startswith("127."):
        return "lo"
    raise OSError(f"no network interface has the node's address {address}")
