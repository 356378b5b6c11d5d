"""Answers from a pool of engines on a Ray cluster: a dataset that is fed as rows come out of it."""

import asyncio
import contextlib
import functools
import itertools
import logging
import pickle
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any

from mirada.batch.job import Answerer
from mirada.batch.ray.actors import Dispatcher, EngineActor, EngineCrash, WorkItem, feed, file_size
from mirada.batch.ray.pool import PoolPlan, plan_pool
from mirada.batch.records import Item, JobError, Json, Row
from mirada.core.errors import MiradaError
from mirada.distributed.ray import resources
from mirada.distributed.ray.internals import lift_block_limit
from mirada.distributed.ray.session import DriverEnvironment, ray_session

POLL_SECONDS = 1
CRASHES_IN_A_ROW = 8  # Any more items than this that crash their engines are the engines' fault.
FAILURES_IN_A_ROW = 2  # The job stops once its dataset has failed more often than this.
ROUND_ITEMS = 100_000  # A dataset keeps about 3 kB of statistics for each item, so a new one starts after so many.

logger = logging.getLogger("mirada.batch")

Outcome = Row | EngineCrash | MiradaError
Opener = Callable[[Json, int | None], AbstractAsyncContextManager[Answerer]]
"""Runs in each actor, with an engine's settings and the user's bound on its items."""


class RayAnswerer:
    def __init__(self, opener: Opener, settings: Json, concurrency: int | None) -> None:
        self._opener = opener
        self._settings = settings
        self._concurrency = concurrency
        self._pool = plan_pool(settings, concurrency, list(resources.live_nodes().values()))
        self.max_in_flight = concurrency or self._pool.engines * self._pool.max_in_flight
        self._open: dict[int, tuple[bytes, asyncio.Future[Outcome]]] = {}
        self._done: list[int] = []
        self._numbers = itertools.count()
        self._crashes = 0
        self._failures = 0
        self._dispatcher: Any = None
        self.running = asyncio.create_task(self._run())

    async def answer(self, item: Item) -> Row:
        number = next(self._numbers)
        reply = asyncio.Future[Outcome]()
        work_item = pickle.dumps(WorkItem(number, item, list(map(file_size, item.sources))))
        self._open[number] = work_item, reply
        if self.running.done():
            self._stop(self.running.result())
        elif self._dispatcher is not None:
            self._dispatcher.put.remote(work_item)
        try:
            outcome = await reply
        finally:
            del self._open[number]
        if isinstance(outcome, MiradaError):
            raise outcome
        self._crashes = self._crashes + 1 if isinstance(outcome, EngineCrash) else 0
        if isinstance(outcome, Row):
            return outcome
        if self._crashes > CRASHES_IN_A_ROW:
            raise JobError(f"every item ends its engine: {outcome.cause}")
        return Row(error=f"it ended its engine again and again, the last time alone: {outcome.cause}")

    async def _run(self) -> MiradaError:
        """Runs until it is cancelled, or returns the error that stops the job."""
        try:
            while True:
                try:
                    await self._round()
                except MiradaError:
                    raise
                except Exception as error:
                    self._failures += 1
                    if self._failures > FAILURES_IN_A_ROW:
                        raise
                    logger.warning("Ray has failed, and the engines start again: %s", _cause(error))
                cluster = list(resources.live_nodes().values())
                self._pool = plan_pool(self._settings, self._concurrency, cluster, shrink=True)
        except Exception as error:
            problem = JobError(str(error) if isinstance(error, MiradaError) else f"Ray has failed: {_cause(error)}")
            self._stop(problem)
            return problem

    async def _round(self) -> None:
        """Runs one dataset. It ends early if an engine's node is lost: Ray would hold its items for another node."""
        import ray

        pool = self._pool
        loop = asyncio.get_running_loop()
        ended = Future[None]()
        await _room_for_one(pool)
        logger.info("Engines on Ray: %d, with %d %s each.", pool.engines, pool.each, pool.kind)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        dispatcher = (
            ray.remote(Dispatcher)
            .options(num_cpus=0, label_selector=here, max_concurrency=1 << 20)
            .remote(pool.engines)
        )
        opener = functools.partial(self._opener, pool.settings, self._concurrency and pool.max_in_flight)

        def collect() -> None:
            try:
                for block in _dataset(pool, opener, dispatcher, here).iter_batches(batch_size=None, prefetch_batches=0):
                    for outcome in block["outcome"]:
                        loop.call_soon_threadsafe(self._settle, *pickle.loads(outcome))
                raise ConnectionError("the dataset has ended early")  # It does so when its feeding task dies.
            except Exception as error:
                ended.set_exception(error)

        collector = threading.Thread(target=collect, name="mirada-rows", daemon=True)
        collector.start()
        try:
            self._dispatcher = dispatcher
            for work_item, _ in self._open.values():
                dispatcher.put.remote(work_item)
            await self._watch(ended)
        finally:
            self._dispatcher = None
            ray.kill(dispatcher)  # This fails the dataset, which ends the engines.
            collector.join(resources.PLACING_SECONDS)

    async def _watch(self, ended: Future[None]) -> None:
        began = time.monotonic()
        nodes = set(resources.live_nodes())
        answered = 0
        while answered < ROUND_ITEMS:
            await asyncio.sleep(POLL_SECONDS)
            failure = ended.done() and ended.exception()
            done = self._done
            self._done = []
            state = await self._dispatcher.state.remote(done)
            answered += len(done)
            if state.problem:
                raise state.problem
            if (state.nodes or nodes) - resources.live_nodes().keys():
                logger.warning("A node is lost. The job goes on without it.")
                return
            if failure:
                raise failure
            if not state.nodes and time.monotonic() - began > resources.STARTING_SECONDS:
                raise resources.busy_error(self._pool.kind, self._pool.each)

    def _settle(self, number: int, outcome: Outcome) -> None:
        """An item may be answered twice, in two rounds."""
        self._done.append(number)
        self._failures = 0
        if number in self._open:
            _, reply = self._open[number]
            if not reply.done():
                reply.set_result(outcome)

    def _stop(self, problem: MiradaError) -> None:
        for number in self._open:
            self._settle(number, problem)


@contextlib.asynccontextmanager
async def on_ray(opener: Opener, settings: Json, concurrency: int | None) -> AsyncIterator[Answerer]:
    with ray_session("pandas", "pyarrow"):
        answerer = RayAnswerer(opener, settings, concurrency)
        try:
            yield answerer
        finally:
            answerer.running.cancel()
            await asyncio.wait([answerer.running])


async def _room_for_one(pool: PoolPlan) -> None:
    """The other engines start as room is freed."""
    import ray

    for _ in range(resources.PLACING_SECONDS):
        if ray.available_resources().get(pool.kind, 0) >= pool.each:
            return
        await asyncio.sleep(1)
    raise resources.busy_error(pool.kind, pool.each)


def _dataset(pool: PoolPlan, opener: Callable[[], Any], dispatcher: Any, here: Json) -> Any:
    from ray import data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    start = data.from_items([0])
    environment = DriverEnvironment.here()
    context = start.context
    context.target_max_block_size = 1  # Otherwise an item would wait for others to fill its block.
    # The job bounds what is under way. Ray's own brakes are made for large blocks, and let by ten items a second.
    lift_block_limit(context)
    context.set_config("backpressure_policies.enabled", [])
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1
    context.max_consecutive_actor_init_deaths = -1  # The dispatcher counts them.
    work_items = start.map_batches(feed, fn_args=[dispatcher], num_cpus=0, label_selector=here)
    return work_items.map_batches(
        EngineActor,
        fn_constructor_args=[opener, dispatcher, environment],
        compute=data.ActorPoolStrategy(
            size=pool.engines,
            max_concurrent_calls_per_actor=pool.max_in_flight,
            max_tasks_in_flight_per_actor=pool.max_in_flight,
            enable_true_multi_threading=True,
        ),
        runtime_env={"env_vars": environment.variables},
        **{"num_cpus": 0, f"num_{pool.kind.lower()}s": pool.each},
    )


def _cause(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
