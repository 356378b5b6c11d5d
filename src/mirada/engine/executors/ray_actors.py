"""What runs on a Ray cluster's nodes for an engine."""

import os
import socket

import psutil

from mirada.engine.executors.activity import Activity, activity_of
from mirada.engine.executors.callee import Callee
from mirada.engine.executors.ray_session import Surroundings


class WorkerActor(Callee):
    """Takes and gives pickles, since Ray would make arrays read-only and wrap exceptions."""

    def __init__(self, surroundings: Surroundings) -> None:
        surroundings.enter()

    def whereabouts(self) -> tuple[str, str, int | None, int]:
        """Its address, interface, card and process id."""
        import ray

        address, cards = ray.util.get_node_ip_address(), ray.get_gpu_ids()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        card = None if not cards else visible.split(",").index(str(cards[0])) if visible else int(cards[0])
        return address, _interface(address), card, os.getpid()

    def ping(self) -> None:
        pass


class Pulse:
    """Answers for its node, however busy the workers are."""

    def activities(self, pids: list[int]) -> list[Activity | None]:
        return list(map(activity_of, pids))


def _interface(address: str) -> str:
    own = socket.getaddrinfo(address, None)[0][4][0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return str(name)
    if str(own).startswith("127."):
        return "lo"
    raise OSError(f"no network interface has the node's address {address}")
