"""Joins workers into torch.distributed's process groups."""

import datetime
import os
import socket
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from mirada.core.config.scale import Rank
from mirada.parallel.group import Group

# A worker that dies is noticed at once, by other means. This is for peers that load their weights slowly.
TIMEOUT = datetime.timedelta(minutes=30)


class World(NamedTuple):
    """The groups that a worker belongs to."""

    shards: Group
    """The workers that divide its layers."""
    stages: Group
    """The same shard in all stages of its replica."""
    replica: Group
    experts: Group
    """The same stage in all replicas."""


def listen(address: str) -> socket.socket:
    """For the first worker's store, which would otherwise listen on every address."""
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def prepare(address: str, interface: str, overlaps: bool) -> None:
    """Sets what Gloo and NCCL read from the environment. On one machine, nothing moves them off loopback."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if address == "127.0.0.1" or name not in os.environ:
            os.environ[name] = interface
    if overlaps:
        # One half of a step sums among the shards while the other's tokens travel. Unordered, that can deadlock.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def join(
    ranks: Sequence[Rank], index: int, meeting: tuple[str, int], listener: socket.socket | None, device: torch.device
) -> World:
    """All of `ranks` call it. The first has the `listener` at `meeting`."""
    descriptor = listener.detach() if listener else None
    store = dist.TCPStore(*meeting, len(ranks), index == 0, TIMEOUT, master_listen_fd=descriptor)  # type: ignore[attr-defined]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=index, world_size=len(ranks), timeout=TIMEOUT)

    def group(shared: Callable[[Rank], Hashable]) -> Group:
        """The workers that agree with this one in `shared`. Every worker must take part in making every group."""
        members: dict[Hashable, list[int]] = {}
        for number, rank in enumerate(ranks):
            members.setdefault(shared(rank), []).append(number)
        handles = {key: dist.new_group(some, TIMEOUT) for key, some in members.items() if len(some) > 1}
        own = shared(ranks[index])
        return Group(members[own], handles.get(own))

    return World(
        shards=group(lambda rank: (rank.replica, rank.stage)),
        stages=group(lambda rank: (rank.replica, rank.shard)),
        replica=group(lambda rank: rank.replica),
        experts=group(lambda rank: rank.stage),
    )
