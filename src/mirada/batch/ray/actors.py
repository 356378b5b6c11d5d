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

from mirada.batch.job import Answerer, item_error
from mirada.batch.output.fingerprints import Fingerprints
from mirada.batch.records import Item, JobError, Row
from mirada.core.checks import show
from mirada.core.config.limits import DEFAULT_LIMITS
from mirada.core.errors import EngineStoppedError, MiradaError
from mirada.distributed.ray.session import DriverEnvironment

SHARED_TRIES = 2
FAILED_STARTS_PER_ENGINE = 3

Opener = Callable[[], AbstractAsyncContextManager[Answerer]]


class WorkItem(NamedTuple):
    number: int
    item: Item
    sizes: list[int | None]
    """The sizes of the item's files, as the driver sees them."""


class EngineCrash(NamedTuple):
    """Stands in place of a row, for an item that ends its engine."""

    cause: str


class DispatcherState(NamedTuple):
    nodes: set[str]
    """The nodes on which an engine has started."""
    problem: MiradaError | None


class Dispatcher:
    """An actor on the driver's node. It feeds the dataset, and remembers which items a dead engine had begun."""

    def __init__(self, engines: int) -> None:
        self._waiting = collections.deque[bytes]()
        self._arrived = asyncio.Event()
        self._feeder = 0
        self._tries = collections.Counter[int]()
        self._causes: dict[int, str] = {}
        self._nodes: set[str] = set()
        self._starts = 0
        self._most_starts = FAILED_STARTS_PER_ENGINE * engines
        self._problem: MiradaError | None = None

    async def put(self, work_item: bytes) -> None:
        self._waiting.append(work_item)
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

    async def set_crash_cause(self, number: int, cause: str) -> None:
        self._causes[number] = cause

    async def starting(self, node: str) -> None:
        self._nodes.add(node)
        self._starts += 1
        if self._starts > self._most_starts:
            self._problem = JobError("the engines keep dying as they load, perhaps for lack of memory: see Ray's logs")

    async def started(self, problem: MiradaError | None) -> None:
        self._starts = 0
        self._problem = self._problem or problem

    async def wait_for_ever(self) -> None:
        """A call to this ends only when the dispatcher does."""
        await asyncio.Event().wait()

    async def state(self, done: list[int]) -> DispatcherState:
        for number in done:
            self._tries.pop(number, None)
            self._causes.pop(number, None)
        return DispatcherState(self._nodes, self._problem)


class EngineActor:
    """Ray Data calls it from a thread for each item. If it dies, Ray starts it again and repeats those calls."""

    def __init__(self, opener: Opener, dispatcher: Any, environment: DriverEnvironment) -> None:
        import ray

        environment.enter()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        ray.get(dispatcher.starting.remote(ray.get_runtime_context().get_node_id()))
        # A dataset that has failed leaves its actors to the garbage collector, and the next one needs their room.
        own = ray.get_runtime_context().current_actor
        gone = dispatcher.wait_for_ever.remote()

        def end_with_dispatcher() -> None:
            ray.wait([gone])
            ray.kill(own)

        threading.Thread(target=end_with_dispatcher, daemon=True).start()
        try:
            self._runner = asyncio.run_coroutine_threadsafe(self._open(opener, dispatcher), self._loop).result()
        except Exception as error:
            cause = error if isinstance(error, MiradaError) else f"{type(error).__name__}: {error}"
            ray.get(dispatcher.started.remote(JobError(f"on {socket.gethostname()}: {cause}")))
            raise
        ray.get(dispatcher.started.remote(None))

    async def _open(self, opener: Opener, dispatcher: Any) -> "ItemRunner":
        self._opened = opener()  # It is never closed, since it ends with the process.
        return ItemRunner(await self._opened.__aenter__(), dispatcher)

    def __call__(self, block: dict[str, Any]) -> dict[str, list[bytes]]:
        running = {}
        for work_item in map(pickle.loads, block["work_item"]):
            running[work_item.number] = asyncio.run_coroutine_threadsafe(self._runner.outcome(work_item), self._loop)
        return {"outcome": [pickle.dumps((number, future.result())) for number, future in running.items()]}


class ItemRunner:
    """An item whose engine has died twice gets the next one to itself. If that dies too, the item is to blame."""

    def __init__(self, answerer: Answerer, dispatcher: Any) -> None:
        self._answerer = answerer
        self._dispatcher = dispatcher
        self._fingerprints = Fingerprints(DEFAULT_LIMITS)
        self._line = asyncio.Lock()
        self._places = asyncio.Semaphore(answerer.max_in_flight)

    async def outcome(self, work_item: WorkItem) -> Row | EngineCrash | MiradaError:
        item = work_item.item
        changed = await asyncio.to_thread(self._fingerprints.changed, item, item.fingerprint) if item.sources else []
        for source, size in zip(item.sources, work_item.sizes, strict=True):
            if source in changed or (size is not None and size != file_size(source)):
                where = f"{show(source)} is missing or different on {socket.gethostname()}"
                return JobError(f"{where}: on Ray, every node needs the files at the same paths, or give URLs")
        tries, cause = await self._dispatcher.begin.remote(work_item.number)
        if cause:
            return EngineCrash(cause)
        alone = tries > SHARED_TRIES
        async with self._holding(self._answerer.max_in_flight if alone else 1):
            if alone:
                await self._dispatcher.set_crash_cause.remote(work_item.number, "its process ended")
            try:
                outcome = await self._answer(work_item.item)
            except EngineStoppedError as error:
                if alone:
                    await self._dispatcher.set_crash_cause.remote(work_item.number, str(error))
                os._exit(1)
            if alone:
                await self._dispatcher.set_crash_cause.remote(work_item.number, "")
            return outcome

    async def _answer(self, item: Item) -> Row | MiradaError:
        try:
            return await self._answerer.answer(item)
        except EngineStoppedError:
            raise
        except Exception as error:
            try:
                return Row(error=item_error(error))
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


def feed(_: object, dispatcher: Any) -> Iterator[dict[str, list[bytes]]]:
    """Ends when the dispatcher is killed."""
    import ray

    while True:
        for work_item in ray.get(dispatcher.take.remote(os.getpid())):
            yield {"work_item": [work_item]}


def file_size(source: str) -> int | None:
    """Returns None for a URL, or a file that is not there."""
    try:
        return Path(source).stat().st_size
    except (OSError, ValueError):
        return None
