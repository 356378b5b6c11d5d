"""Starts an engine's workers as actors on a Ray cluster."""

import atexit
import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

from mirada.core.config.scale import Sizes
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.distributed.handle import WorkerHandle, WorkerLocation
from mirada.distributed.ray import resources
from mirada.distributed.ray.actors import NodeMonitor, WorkerActor
from mirada.distributed.ray.handle import PING_SECONDS, ActorHandle, call_remote
from mirada.distributed.ray.session import DriverEnvironment, ray_session

SILENT_SECONDS = 20
"""A node that does not answer for so long is lost. Ray itself takes over a minute to give up one whose link is cut."""
# NCCL copies from card to card only between cards that are visible.
_SHOW_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def start(sizes: Sizes, settings: Settings) -> list[WorkerHandle]:
    """The workers are in the order of `sizes.ranks()`. The cluster gets everything back once all have ended."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(ray_session())
        handles = _start_actors(sizes.workers, settings, stack)
        release = stack.pop_all().close
    _release_after_last(handles, release)
    return list(handles)


def _release_after_last(handles: Sequence[ActorHandle], release: Callable[[], None]) -> None:
    running = set(handles)
    lock = threading.Lock()

    def kill_all() -> None:
        for handle in handles:
            handle.kill()
        with lock:  # This waits for another thread that may be releasing.
            pass

    def on_ended(handle: ActorHandle, _: object) -> None:
        with lock:
            running.remove(handle)
            if not running:
                release()
                atexit.unregister(kill_all)

    atexit.register(kill_all)  # It is registered after Ray's own, and so runs before it.
    for handle in handles:
        handle.ended.add_done_callback(functools.partial(on_ended, handle))


def _start_actors(count: int, settings: Settings, stack: contextlib.ExitStack) -> list[ActorHandle]:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    cluster = list(resources.live_nodes().values())
    on_gpus = resources.uses_gpus(settings.device, cluster)
    kind = "GPU" if on_gpus else "CPU"
    each = 1 if on_gpus else settings.threads or 1
    resources.check_capacity(cluster, kind, each, count, "workers")
    group = ray.util.placement_group([{kind: each}] * count, strategy="PACK")
    stack.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
    if not group.wait(resources.PLACING_SECONDS):
        raise resources.busy_error(kind, each * count)

    def place(actor_class: type, bundle: int, *arguments: Any, **options: Any) -> Any:
        options = {"num_cpus": 0, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle), **options}
        return ray.remote(actor_class).options(**options).remote(*arguments)

    environment = DriverEnvironment.here()
    options = {f"num_{kind.lower()}s": each, "runtime_env": {"env_vars": environment.variables | _SHOW_ALL_GPUS}}
    actors_by_node = []
    monitors = []
    for bundles in _bundles_by_node(group):
        actors_by_node.append([place(WorkerActor, bundle, environment, **options) for bundle in bundles])
        monitors.append(place(NodeMonitor, bundles[0]))
    return _connect(actors_by_node, monitors)


def _bundles_by_node(group: Any) -> list[list[int]]:
    """The node with the most bundles comes first."""
    import ray

    bundles = collections.defaultdict(list)
    for bundle, node in sorted(ray.util.placement_group_table(group)["bundles_to_node_id"].items()):
        bundles[node].append(bundle)
    return sorted(bundles.values(), key=len, reverse=True)


def _connect(actors_by_node: Sequence[Sequence[Any]], monitors: Sequence[Any]) -> list[ActorHandle]:
    """Waits for the actors to start, and watches each node from then on."""
    import ray

    try:
        calls = [actor.locate.remote() for actors in actors_by_node for actor in actors]
        calls += [monitor.activities.remote([]) for monitor in monitors]
        replies = iter(ray.get(calls, timeout=resources.STARTING_SECONDS))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise SettingError(f"a worker did not start on Ray (every node needs the same Mirada): {cause}") from error
    handles = []
    for node, (actors, monitor) in enumerate(zip(actors_by_node, monitors, strict=True)):
        on_node = []
        for actor in actors:
            address, interface, gpu, pid = next(replies)
            on_node.append(ActorHandle(actor, WorkerLocation(node, address, interface, gpu, len(actors)), pid))
        threading.Thread(target=_watch_node, args=(monitor, on_node), name="mirada-node", daemon=True).start()
        handles += on_node
    return handles


def _watch_node(monitor: Any, handles: Sequence[ActorHandle]) -> None:
    while wait([handle.ended for handle in handles], PING_SECONDS).not_done:
        reply = call_remote(monitor.activities, [handle.pid for handle in handles])
        # The time is counted in short waits, so that a pause of this process is not taken for the node's.
        answered = any(wait([reply], 1).done for _ in range(SILENT_SECONDS))
        if not answered or reply.exception():
            for handle in handles:
                handle.end(f"its node {handle.location.address} does not answer")
            return
        for handle, activity in zip(handles, reply.result(), strict=True):
            handle.last_activity = activity
