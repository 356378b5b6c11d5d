"""The model on several devices, each in a worker process."""

import itertools
import logging
import pkgutil
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, as_completed, wait
from typing import Any

from mirada.core.errors import EngineStoppedError, MiradaError
from mirada.core.expert_record import ExpertRecord
from mirada.core.settings import Settings
from mirada.engine.executors.crew import Crew
from mirada.engine.executors.division import check_division
from mirada.engine.executors.handle import Handle
from mirada.engine.executors.lockstep import Lockstep
from mirada.engine.executors.remote import RemoteExecutor, RemoteLoop
from mirada.engine.executors.started import Started
from mirada.engine.executors.watchdog import Watchdog
from mirada.engine.executors.worker import Assignment
from mirada.engine.loop import CLOSED, Keep
from mirada.prompt.frontend import Frontend
from mirada.runner.setup import Facts, scheduler_for
from mirada.runner.sizing import common_budgets

logger = logging.getLogger(__name__)


def start(front: Frontend, settings: Settings, keep: Keep | None) -> Started:
    record, sizes = check_division(front, settings), settings.sizes
    on_ray = settings.distributed_executor_backend == "ray"
    if not on_ray and settings.load_format != "dummy":
        front.checkpoint.weight_files()  # downloaded once, for all
    launch = pkgutil.resolve_name(f"mirada.engine.executors.{'cluster' if on_ray else 'processes'}:start")
    handles: list[Handle] = launch(sizes, settings)
    ranks, size = sizes.ranks(), sizes.workers if settings.expert_ranks > 1 else sizes.stages * sizes.shards
    crews = [Crew(ranks[at : at + size], handles[at : at + size]) for at in range(0, sizes.workers, size)]
    loops: list[RemoteLoop] = []

    def stop() -> None:
        for crew in crews:
            crew.end(EngineStoppedError(CLOSED))
        if threading.current_thread().name.startswith("mirada-"):
            return  # a finaliser may run on a thread that the others wait for
        for loop in loops:
            loop.stop()
        wait([handle.ended for handle in handles], timeout=30)

    try:
        facts = _load(crews, front.checkpoint.name, settings, record)
        executors = []
        for crew in crews:
            lockstep, replicas = Lockstep(crew, settings), sorted({rank.replica for rank in crew.ranks})
            executors += [RemoteExecutor(crew, lockstep, replica, settings) for replica in replicas]
        loops += [RemoteLoop(scheduler_for(front, settings, facts), executor, keep) for executor in executors]
    except BaseException:
        stop()
        raise
    for crew in crews:
        crew.failure.add_done_callback(_report)
        threading.Thread(target=Watchdog(crew).run, name="mirada-watchdog", daemon=True).start()
    return Started(loops, facts, stop)


def _load(crews: Sequence[Crew], model: str, settings: Settings, record: ExpertRecord | None) -> Facts:
    meetings = [crew.call(0, "listen", crew.handles[0].seat.address) for crew in crews if len(crew.ranks) > 1]
    ports = _results(crews, meetings) or itertools.repeat(0)
    loading = []
    for crew, port in zip(crews, ports, strict=False):
        given = Assignment(model, settings, record, crew.ranks, [handle.seat for handle in crew.handles], port)
        loading += [crew.call(index, "load", given, index) for index in range(len(crew.ranks))]
    _, stages, shards = settings.sizes
    # A step with drafts must end before the next is planned.
    batches = 1 if settings.speculation else stages
    budgets = common_budgets([facts.budgets for facts in _results(crews, loading)], stages * shards, batches)
    starting = [crew.call(index, "start", budgets) for crew in crews for index in range(len(crew.ranks))]
    first: Facts = _results(crews, starting)[0]
    layout = "{} replicas x {} stages x {} shards".format(*settings.sizes)
    return first._replace(budgets=budgets, device=f"{layout}; the first on {first.device}")


def _results(crews: Sequence[Crew], calls: Sequence[Future[Any]]) -> list[Any]:
    """At the start, the failure of any crew is the engine's."""
    if any(call.exception() for call in wait(calls, return_when=FIRST_EXCEPTION).done):
        raise next(as_completed([crew.failure for crew in crews])).result()
    return [call.result() for call in calls]


def _report(failure: Future[MiradaError]) -> None:
    if str(error := failure.result()) != CLOSED:
        logger.error("A replica has stopped: %s", error)
