"""What runs on a Ray cluster's nodes for an engine."""

import os
import pickle
import socket
import traceback
from typing import Any

from mirada.engine.executors.ray_session import Surroundings


class WorkerActor:
    """Takes and gives pickles, since Ray would make arrays read-only and wrap exceptions."""

    def __init__(self, surroundings: Surroundings) -> None:
        surroundings.enter()
        self._worker: Any = None

    def whereabouts(self) -> tuple[str, str, int | None]:
        """Its address, interface and card."""
        import ray

        address, cards = ray.util.get_node_ip_address(), ray.get_gpu_ids()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        card = None if not cards else visible.split(",").index(str(cards[0])) if visible else int(cards[0])
        return address, _interface(address), card

    def run(self, call: bytes) -> bytes:
        try:
            if self._worker is None:
                from mirada.engine.executors.worker import Worker

                self._worker = Worker()
            method, arguments = pickle.loads(call)
            return pickle.dumps((getattr(self._worker, method)(*arguments), None), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            try:
                pickle.loads(failure := pickle.dumps((None, error)))
            except Exception:
                return pickle.dumps((None, RuntimeError(f"{type(error).__name__}: {error}")))
            return failure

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
