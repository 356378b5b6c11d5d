"""A worker process, as the engine sees it."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any, NamedTuple

from mirada.distributed.activity import ProcessActivity


class WorkerLocation(NamedTuple):
    """Where a worker runs."""

    node: int
    """The number of its machine."""
    address: str
    """Where its peers reach it."""
    interface: str
    """The network interface that has that address."""
    gpu: int | None
    """The index of its card, among those that it sees."""
    workers_on_node: int
    """The engine's workers on its machine, itself included."""


class WorkerHandle(ABC):
    location: WorkerLocation
    ended: Future[str]
    """Gets its result, which says how, once the worker has gone for any reason. That takes under 30 s to notice."""

    @abstractmethod
    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Starts a method of the `Worker`, from any thread, and does not wait. Calls run one at a time, in order.

        The future raises what the method did, or `EngineStoppedError` if the worker has gone.
        """

    @abstractmethod
    def activity(self) -> ProcessActivity | None:
        """Returns None if that cannot be read. It does not ask the worker, and does not wait."""

    @abstractmethod
    def kill(self) -> None:
        """Ends the worker at once. Any thread may call this, any number of times."""
