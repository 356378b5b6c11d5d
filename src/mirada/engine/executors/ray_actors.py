"""What runs on a Ray cluster's nodes for an engine."""

import os
import socket

from mirada.engine.executors.callee import Callee
from mirada.engine.executors.ray_session import Surroundings


class WorkerActor(Callee):
    """Takes and gives pickles, since Ray would make arrays read-only and wrap exceptions."""

    def __init__(self, surroundings: Surroundings) -> None:
        surroundings.enter()

    def whereabouts(self) -> tuple[str, str, int | None]:
        """Its address, interface and card."""
        import ray

        address, cards = ray.util.get_node_ip_address(), ray.get_gpu_ids()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        card = None if not cards else visible.split(",").index(str(cards[0])) if visible else int(cards[0])
        return address, _interface(address), card

    def ping(self) -> None:
        pass


class Pulse:
    """Answers for its node, however busy the workers are."""

    def ping(self) -> None:
        pass


def _interface(address: str) -> str:
    import psutil

    own = socket.getaddrinfo(address, None)[0][4][0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return str(name)
    if str(own).startswith("127."):
        return "lo"
    raise OSError(f"no network interface has the node's address {address}")
