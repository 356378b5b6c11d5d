"""What runs on a Ray cluster's nodes for a job. Items and rows travel as pickles, one in each block."""

import asyncio
import collections
import contextlib
import os
import pickle
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, NamedTuple

from mirada.batch.fingerprints import Fingerprints
from mirada.batch.job import Answerer, blame
from mirada.batch.records import Item, JobError, Row
from mirada.core.checks import show
from mirada.core.errors import EngineStoppedError, MiradaError
from mirada.core.limits import DEFAULT_LIMITS
from mirada.engine.executors.ray_session import Surroundings

TRIES_IN_COMPANY = 2
STARTS_IN_VAIN = 3  # for each engine

Opener = Callable[[], AbstractAsyncContextManager[Answerer]]


class Ticket(NamedTuple):
    number: int
    item: Item
    sizes: list[int | None]
    """Of its files, as the driver sees them."""


class Fatal(NamedTuple):
    """In place of a row, for an item that ends its engine."""

    cause: str


class State(NamedTuple):
    nodes: set[str]
    """Those on which an engine has started."""
    problem: MiradaError | None


class Desk:
    """Beside the driver. It feeds the dataset, and remembers what a dead engine cannot: the items that it had begun."""

    def __init__(self, engines: int) -> None:
        self._waiting = collections.deque[bytes]()
        self._arrived, self._feeder = asyncio.Event(), 0
        self._tries = collections.Counter[int]()
        self._causes: dict[int, str] = {}
        self._nodes: set[str] = set()
        self._starts, self._most_starts = 0, STARTS_IN_VAIN * engines
        self._problem: MiradaError | None = None

    async def put(self, ticket: bytes) -> None:
        self._waiting.append(ticket)
        self._arrived.set()

    async def take(self, feeder: int) -> list[bytes]:
        self._feeder = self._feeder or feeder
        if feeder != self._feeder:  # Ray would take the new one's first items for repeats, and drop them
            raise ConnectionError("the task that feeds the engines has died")
        while not self._waiting:
            self._arrived.clear()
            await self._arrived.wait()
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    async def begin(self, number: int) -> tuple[int, str]:
        """Which try this is, and how the item ended an engine that it had to itself."""
        self._tries[number] += 1
        return self._tries[number], self._causes.get(number, "")

    async def accuse(self, number: int, cause: str) -> None:
        self._causes[number] = cause

    async def starting(self, node: str) -> None:
        self._nodes.add(node)
        self._starts += 1
        if self._starts > self._most_starts:
            self._problem = JobError("the engines keep dying as they load, perhaps for lack of memory: see Ray's logs")

    async def started(self, problem: MiradaError | None) -> None:
        self._starts, self._problem = 0, self._problem or problem

    async def stay(self) -> None:
        await asyncio.Event().wait()

    async def state(self, done: list[int]) -> State:
        for number in done:
            self._tries.pop(number, None)
            self._causes.pop(number, None)
        return State(self._nodes, self._problem)


class Engine:
    """Ray Data calls it from a thread for each item. If it dies, Ray starts it again and repeats those calls."""

    def __init__(self, opener: Opener, desk: Any, surroundings: Surroundings) -> None:
        import ray

        surroundings.enter()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        ray.get(desk.starting.remote(ray.get_runtime_context().get_node_id()))
        # A dataset that has failed leaves its actors to the garbage collector, and the next one needs their room.
        own, gone = ray.get_runtime_context().current_actor, desk.stay.remote()
        threading.Thread(target=lambda: (ray.wait([gone]), ray.kill(own)), daemon=True).start()
        try:
            self._clerk = asyncio.run_coroutine_threadsafe(self._open(opener, desk), self._loop).result()
        except Exception as error:
            cause = error if isinstance(error, MiradaError) else f"{type(error).__name__}: {error}"
            ray.get(desk.started.remote(JobError(f"on {socket.gethostname()}: {cause}")))
            raise
        ray.get(desk.started.remote(None))

    async def _open(self, opener: Opener, desk: Any) -> "Clerk":
        self._opened = opener()  # ends with the process
        return Clerk(await self._opened.__aenter__(), desk)

    def __call__(self, block: dict[str, Any]) -> dict[str, list[bytes]]:
        tickets = map(pickle.loads, block["ticket"])
        begun = {t.number: asyncio.run_coroutine_threadsafe(self._clerk.outcome(t), self._loop) for t in tickets}
        return {"outcome": [pickle.dumps((number, work.result())) for number, work in begun.items()]}


class Clerk:
    """An item whose engine has died twice gets the next one to itself. If that dies too, the item is to blame."""

    def __init__(self, answerer: Answerer, desk: Any) -> None:
        self._answerer, self._desk = answerer, desk
        self._fingerprints = Fingerprints(DEFAULT_LIMITS)
        self._line, self._places = asyncio.Lock(), asyncio.Semaphore(answerer.width)

    async def outcome(self, ticket: Ticket) -> Row | Fatal | MiradaError:
        item = ticket.item
        changed = await asyncio.to_thread(self._fingerprints.changed, item, item.fingerprint) if item.sources else []
        for source, size in zip(item.sources, ticket.sizes, strict=True):
            if source in changed or (size is not None and size != size_of(source)):
                where = f"{show(source)} is missing or different on {socket.gethostname()}"
                return JobError(f"{where}: on Ray, every node needs the files at the same paths, or give URLs")
        tries, cause = await self._desk.begin.remote(ticket.number)
        if cause:
            return Fatal(cause)
        alone = tries > TRIES_IN_COMPANY
        async with self._holding(self._answerer.width if alone else 1):
            if alone:
                await self._desk.accuse.remote(ticket.number, "its process ended")
            try:
                outcome = await self._answer(ticket.item)
            except EngineStoppedError as error:
                if alone:
                    await self._desk.accuse.remote(ticket.number, str(error))
                os._exit(1)
            if alone:
                await self._desk.accuse.remote(ticket.number, "")
            return outcome

    async def _answer(self, item: Item) -> Row | MiradaError:
        try:
            return await self._answerer.answer(item)
        except EngineStoppedError:
            raise
        except Exception as error:
            try:
                return Row(error=blame(error))
            except MiradaError as stop:
                return stop

    @contextlib.asynccontextmanager
    async def _holding(self, places: int) -> AsyncIterator[None]:
        async with self._line:
            for _ in range(places):
                await self._places.acquire()
        try:
            yield
        finally:
            for _ in range(places):
                self._places.release()


def feed(_: object, desk: Any) -> Iterator[dict[str, list[bytes]]]:
    """Ends when the desk is killed."""
    import ray

    while True:
        for ticket in ray.get(desk.take.remote(os.getpid())):
            yield {"ticket": [ticket]}


def size_of(source: str) -> int | None:
    """None for a URL, or a file that is not there."""
    try:
        return Path(source).stat().st_size
    except (OSError, ValueError):
        return None
