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
from mirada.batch.ray_actors import Desk, Engine, Fatal, Ticket, feed, size_of
from mirada.batch.ray_pool import Pool, plan_pool
from mirada.batch.records import Item, JobError, Json, Row
from mirada.core.errors import MiradaError
from mirada.engine.executors import ray_session

LOOK_SECONDS = 1
FATAL_IN_A_ROW = 8  # items; more than that is the engines' fault
FAILURES_IN_A_ROW = 2  # of the dataset
ROUND_ITEMS = 100_000  # a dataset keeps about 3 kB of statistics for each

log = logging.getLogger("mirada.batch")

Outcome = Row | Fatal | MiradaError
Opener = Callable[[Json, int | None], AbstractAsyncContextManager[Answerer]]
"""Runs in each actor, with an engine's settings and the user's bound on its items."""


class RayAnswerer:
    def __init__(self, opener: Opener, settings: Json, concurrency: int | None) -> None:
        self._opener, self._settings, self._concurrency = opener, settings, concurrency
        self._pool = plan_pool(settings, concurrency, list(ray_session.nodes().values()))
        self.width = concurrency or self._pool.engines * self._pool.width
        self._open: dict[int, tuple[bytes, asyncio.Future[Outcome]]] = {}
        self._done: list[int] = []
        self._numbers, self._fatal, self._failures = itertools.count(), 0, 0
        self._desk: Any = None
        self.running = asyncio.create_task(self._run())

    async def answer(self, item: Item) -> Row:
        number, reply = next(self._numbers), asyncio.Future[Outcome]()
        ticket = pickle.dumps(Ticket(number, item, list(map(size_of, item.sources))))
        self._open[number] = ticket, reply
        if self.running.done():
            self._stop(self.running.result())
        elif self._desk is not None:
            self._desk.put.remote(ticket)
        try:
            outcome = await reply
        finally:
            del self._open[number]
        if isinstance(outcome, MiradaError):
            raise outcome
        self._fatal = self._fatal + 1 if isinstance(outcome, Fatal) else 0
        if isinstance(outcome, Row):
            return outcome
        if self._fatal > FATAL_IN_A_ROW:
            raise JobError(f"every item ends its engine: {outcome.cause}")
        return Row(error=f"it ended its engine again and again, the last time alone: {outcome.cause}")

    async def _run(self) -> MiradaError:
        """Until it is cancelled, or has the error that stops the job."""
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
                    log.warning("Ray has failed, and the engines start again: %s", _cause(error))
                cluster = list(ray_session.nodes().values())
                self._pool = plan_pool(self._settings, self._concurrency, cluster, shrink=True)
        except Exception as error:
            problem = JobError(str(error) if isinstance(error, MiradaError) else f"Ray has failed: {_cause(error)}")
            self._stop(problem)
            return problem

    async def _round(self) -> None:
        """One dataset's life. It ends early if an engine's node is lost: Ray would hold its items for another node."""
        import ray

        pool, loop, ended = self._pool, asyncio.get_running_loop(), Future[None]()
        await _room_for_one(pool)
        log.info("Engines on Ray: %d, with %d %s each.", pool.engines, pool.each, pool.kind)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        desk = ray.remote(Desk).options(num_cpus=0, label_selector=here, max_concurrency=1 << 20).remote(pool.engines)
        opener = functools.partial(self._opener, pool.settings, self._concurrency and pool.width)

        def collect() -> None:
            try:
                for block in _dataset(pool, opener, desk, here).iter_batches(batch_size=None, prefetch_batches=0):
                    for outcome in block["outcome"]:
                        loop.call_soon_threadsafe(self._settle, *pickle.loads(outcome))
                raise ConnectionError("the dataset has ended early")  # as it does when its feeding task dies
            except Exception as error:
                ended.set_exception(error)

        collector = threading.Thread(target=collect, name="mirada-rows", daemon=True)
        collector.start()
        try:
            self._desk = desk
            for ticket, _ in self._open.values():
                desk.put.remote(ticket)
            await self._watch(ended)
        finally:
            self._desk = None
            ray.kill(desk)  # which fails the dataset, and that ends the engines
            collector.join(ray_session.PLACING_SECONDS)

    async def _watch(self, ended: Future[None]) -> None:
        began, nodes, answered = time.monotonic(), set(ray_session.nodes()), 0
        while answered < ROUND_ITEMS:
            await asyncio.sleep(LOOK_SECONDS)
            failure, done, self._done = ended.done() and ended.exception(), self._done, []
            state = await self._desk.state.remote(done)
            answered += len(done)
            if state.problem:
                raise state.problem
            if (state.nodes or nodes) - ray_session.nodes().keys():
                log.warning("A node is lost. The job goes on without it.")
                return
            if failure:
                raise failure
            if not state.nodes and time.monotonic() - began > ray_session.STARTING_SECONDS:
                raise ray_session.busy(self._pool.kind, self._pool.each)

    def _settle(self, number: int, outcome: Outcome) -> None:
        """An item may be answered twice, in two rounds."""
        self._done.append(number)
        self._failures = 0
        if number in self._open and not (reply := self._open[number][1]).done():
            reply.set_result(outcome)

    def _stop(self, problem: MiradaError) -> None:
        for number in self._open:
            self._settle(number, problem)


@contextlib.asynccontextmanager
async def on_ray(opener: Opener, settings: Json, concurrency: int | None) -> AsyncIterator[Answerer]:
    with ray_session.joined("pandas", "pyarrow"):
        answerer = RayAnswerer(opener, settings, concurrency)
        try:
            yield answerer
        finally:
            answerer.running.cancel()
            await asyncio.wait([answerer.running])


async def _room_for_one(pool: Pool) -> None:
    """The other engines start as room is freed."""
    import ray

    for _ in range(ray_session.PLACING_SECONDS):
        if ray.available_resources().get(pool.kind, 0) >= pool.each:
            return
        await asyncio.sleep(1)
    raise ray_session.busy(pool.kind, pool.each)


def _dataset(pool: Pool, opener: Callable[[], Any], desk: Any, here: Json) -> Any:
    from ray import data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    start, surroundings = data.from_items([0]), ray_session.Surroundings.here()
    context = start.context
    context.target_max_block_size = 1  # or an item would wait for others to fill its block
    # The job bounds what is under way. Ray's own brakes are made for large blocks, and let by ten items a second.
    context._max_num_blocks_in_streaming_gen_buffer = None
    context.set_config("backpressure_policies.enabled", [])
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1
    context.max_consecutive_actor_init_deaths = -1  # the desk counts them
    tickets = start.map_batches(feed, fn_args=[desk], num_cpus=0, label_selector=here)
    return tickets.map_batches(
        Engine,
        fn_constructor_args=[opener, desk, surroundings],
        compute=data.ActorPoolStrategy(
            size=pool.engines,
            max_concurrent_calls_per_actor=pool.width,
            max_tasks_in_flight_per_actor=pool.width,
            enable_true_multi_threading=True,
        ),
        runtime_env={"env_vars": surroundings.variables},
        **{"num_cpus": 0, f"num_{pool.kind.lower()}s": pool.each},
    )


def _cause(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
