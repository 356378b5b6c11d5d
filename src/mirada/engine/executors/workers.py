"""The model on several devices, each in a worker process."""

import logging
import pkgutil
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, as_completed, wait
from typing import Any

from mirada.checkpoint.weight_files import weight_files
from mirada.core.config.settings import Settings
from mirada.core.errors import EngineStoppedError, MiradaError
from mirada.core.expert_record import ExpertRecord
from mirada.distributed.division import check_division
from mirada.distributed.group import WorkerGroup
from mirada.distributed.handle import WorkerHandle
from mirada.distributed.lockstep import Lockstep
from mirada.distributed.watchdog import Watchdog
from mirada.distributed.worker import WorkerAssignment
from mirada.engine.executors.remote import RemoteExecutor, RemoteLoop
from mirada.engine.executors.running import RunningModel
from mirada.engine.loop import CLOSED, SaveEncoded
from mirada.prompt.frontend import Frontend
from mirada.runner.setup import ModelSummary, scheduler_for
from mirada.runner.sizing import common_budgets

logger = logging.getLogger(__name__)

EXIT_SECONDS = 30
"""How long closing waits for the workers to exit."""


def start(frontend: Frontend, settings: Settings, save_encoded: SaveEncoded | None) -> RunningModel:
    expert_record = check_division(frontend, settings)
    handles = _launch_workers(frontend, settings)
    groups = _group_workers(handles, settings)
    loops: list[RemoteLoop] = []

    def stop() -> None:
        for group in groups:
            group.end(EngineStoppedError(CLOSED))
        # A finaliser may run on one of the engine's own threads, which must not wait for the others.
        if threading.current_thread().name.startswith("mirada-"):
            return
        for loop in loops:
            loop.stop()
        wait([handle.ended for handle in handles], timeout=EXIT_SECONDS)

    try:
        summary = _load(groups, frontend.checkpoint.name, settings, expert_record)
        # A loop steps at once, so all the replicas of a group must have joined its lockstep before the first is made.
        executors = [executor for group in groups for executor in _executors_of(group, settings)]
        for executor in executors:
            loops.append(RemoteLoop(scheduler_for(frontend, settings, summary), executor, save_encoded))
    except BaseException:
        stop()
        raise
    for group in groups:
        group.failure.add_done_callback(_log_failure)
        threading.Thread(target=Watchdog(group).run, name="mirada-watchdog", daemon=True).start()
    return RunningModel(loops, summary, stop)


def _launch_workers(frontend: Frontend, settings: Settings) -> list[WorkerHandle]:
    on_ray = settings.distributed_executor_backend == "ray"
    if not on_ray and settings.load_format != "dummy":
        # This downloads the weights once, for all the workers of this machine.
        weight_files(frontend.checkpoint)
    module = "ray.cluster" if on_ray else "processes"
    launch = pkgutil.resolve_name(f"mirada.distributed.{module}:start")
    handles: list[WorkerHandle] = launch(settings.sizes, settings)
    return handles


def _group_workers(handles: Sequence[WorkerHandle], settings: Settings) -> list[WorkerGroup]:
    """Workers that exchange tensors are one group: those of a replica, or all if the replicas share experts."""
    sizes = settings.sizes
    ranks = sizes.ranks()
    size = sizes.workers if settings.expert_ranks > 1 else sizes.stages * sizes.shards
    return [WorkerGroup(ranks[at : at + size], handles[at : at + size]) for at in range(0, sizes.workers, size)]


def _executors_of(group: WorkerGroup, settings: Settings) -> list[RemoteExecutor]:
    lockstep = Lockstep(group, settings)
    replicas = sorted({rank.replica for rank in group.ranks})
    return [RemoteExecutor(group, lockstep, replica, settings) for replica in replicas]


def _load(
    groups: Sequence[WorkerGroup], model: str, settings: Settings, expert_record: ExpertRecord | None
) -> ModelSummary:
    """Has every worker load its share of the weights, and then make caches of a size that suits them all."""
    loading = []
    for group, port in zip(groups, _rendezvous_ports(groups), strict=True):
        locations = [handle.location for handle in group.handles]
        assignment = WorkerAssignment(model, settings, expert_record, group.ranks, locations, port)
        loading += [group.call(index, "load", assignment, index) for index in range(len(group.ranks))]
    loaded: list[ModelSummary] = _results(groups, loading)

    replicas, stages, shards = settings.sizes
    # A head or a lookup drafts for all streams at once, so each step must end before the next is planned.
    batches = 1 if settings.speculation else stages
    budgets = common_budgets([summary.budgets for summary in loaded], stages * shards, batches)
    starting = [group.call(index, "start", budgets) for group in groups for index in range(len(group.ranks))]
    first: ModelSummary = _results(groups, starting)[0]
    device = f"{replicas} replicas x {stages} stages x {shards} shards; the first on {first.device}"
    targets = {name: target for summary in loaded for name, target in summary.adapter_targets.items()}
    return first._replace(budgets=budgets, device=device, adapter_targets=targets)


def _rendezvous_ports(groups: Sequence[WorkerGroup]) -> list[int]:
    """For each group, the port at which its first worker waits for the others. A lone worker needs none."""
    if len(groups[0].ranks) == 1:
        return [0] * len(groups)
    return _results(groups, [group.call(0, "listen", group.handles[0].location.address) for group in groups])


def _results(groups: Sequence[WorkerGroup], calls: Sequence[Future[Any]]) -> list[Any]:
    """At the start, the failure of any group is the engine's."""
    done, _ = wait(calls, return_when=FIRST_EXCEPTION)
    if any(call.exception() for call in done):
        first_failure = next(as_completed([group.failure for group in groups]))
        raise first_failure.result()
    return [call.result() for call in calls]


def _log_failure(failure: Future[MiradaError]) -> None:
    error = failure.result()
    if str(error) != CLOSED:
        logger.error("A replica has stopped: %s", error)
