"""Starts an engine's workers as actors on a Ray cluster."""

import atexit
import collections
import contextlib
import pickle
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from mirada.core.errors import EngineStoppedError, SettingError
from mirada.core.scale import Sizes
from mirada.core.settings import Settings
from mirada.engine.executors import ray_session
from mirada.engine.executors.activity import Activity
from mirada.engine.executors.handle import Handle, Seat
from mirada.engine.executors.ray_actors import Pulse, WorkerActor

PING_SECONDS = 1
SILENT_SECONDS = 20  # Ray takes over a minute to give up a node whose link is cut
_ALL_CARDS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}  # NCCL goes card to card only between visible ones


class _Actor(Handle):
    def __init__(self, actor: Any, seat: Seat, pid: int) -> None:
        self.seat, self.ended = seat, Future()
        self.pid = pid
        self.last_activity: Activity | None = None
        self._actor, self._lock, self._how = actor, threading.Lock(), ""
        self._calls = queue.SimpleQueue[tuple[Future[bytes], Future[Any]] | None]()
        threading.Thread(target=self._receive, name="mirada-actor", daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        call, result = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL), Future[Any]()
        result.set_running_or_notify_cancel()
        with self._lock:
            if self._how:
                result.set_exception(self._stopped())
            else:
                self._calls.put((_send(self._actor.run, call), result))
        return result

    def activity(self) -> Activity | None:
        return self.last_activity

    def kill(self) -> None:
        self.end("it was killed")

    def end(self, how: str) -> None:
        with self._lock:
            if self._how:
                return
            self._how = how
            self._calls.put(None)
            _kill(self._actor)
        self.ended.set_result(how)

    def _stopped(self) -> EngineStoppedError:
        return EngineStoppedError(f"the worker has gone: {self._how}")

    def _receive(self) -> None:
        """Callbacks run here, since on Ray's own thread they could block it."""
        while True:
            try:
                entry = self._calls.get(timeout=PING_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._how:
                        return
                    ping = _send(self._actor.ping)
                self._arrives(ping)
                continue
            if entry is None:
                return
            reply, result = entry
            try:
                value, error = pickle.loads(reply.result()) if self._arrives(reply) else (None, self._stopped())
            except Exception as unreadable:
                value, error = None, unreadable
            if error is None:
                result.set_result(value)
            else:
                result.set_exception(error)

    def _arrives(self, reply: Future[Any]) -> bool:
        wait([reply, self.ended], return_when=FIRST_COMPLETED)
        if not reply.done():
            return False
        if error := reply.exception():
            self.end(f"it died on {self.seat.address} ({type(error).__name__})")
        return error is None


def start(sizes: Sizes, settings: Settings) -> list[Handle]:
    """In the order of `sizes.ranks()`. The cluster gets everything back once all of them have ended."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(ray_session.joined())
        handles = _actors(sizes.workers, settings, stack)
        release = stack.pop_all().close
    left, lock = set(handles), threading.Lock()

    def kill_all() -> None:
        for handle in handles:
            handle.kill()
        with lock:  # another thread may be releasing
            pass

    def count(handle: _Actor) -> Callable[[object], None]:
        def ended(_: object) -> None:
            with lock:
                left.remove(handle)
                if not left:
                    release()
                    atexit.unregister(kill_all)

        return ended

    atexit.register(kill_all)  # runs before Ray's own
    for handle in handles:
        handle.ended.add_done_callback(count(handle))
    return list(handles)


def _actors(count: int, settings: Settings, stack: contextlib.ExitStack) -> list[_Actor]:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    cluster = list(ray_session.nodes().values())
    kind, each = ("GPU", 1) if ray_session.uses_gpus(settings.device, cluster) else ("CPU", settings.threads or 1)
    ray_session.check_room(cluster, kind, each, count, "workers")
    group = ray.util.placement_group([{kind: each}] * count, strategy="PACK")
    stack.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
    if not group.wait(ray_session.PLACING_SECONDS):
        raise ray_session.busy(kind, each * count)
    bundles = collections.defaultdict(list)
    for bundle, node in sorted(ray.util.placement_group_table(group)["bundles_to_node_id"].items()):
        bundles[node].append(bundle)
    shares, surroundings = sorted(bundles.values(), key=len, reverse=True), ray_session.Surroundings.here()

    def place(source: type, bundle: int, *arguments: Any, **options: Any) -> Any:
        where = PlacementGroupSchedulingStrategy(group, bundle)
        return ray.remote(source).options(scheduling_strategy=where, **{"num_cpus": 0, **options}).remote(*arguments)

    options = {f"num_{kind.lower()}s": each, "runtime_env": {"env_vars": surroundings.variables | _ALL_CARDS}}
    actors = [[place(WorkerActor, bundle, surroundings, **options) for bundle in share] for share in shares]
    pulses = [place(Pulse, share[0]) for share in shares]
    try:
        asked = [actor.whereabouts.remote() for own in actors for actor in own]
        asked += [pulse.activities.remote([]) for pulse in pulses]
        found = iter(ray.get(asked, timeout=ray_session.STARTING_SECONDS))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise SettingError(f"a worker did not start on Ray (every node needs the same Mirada): {cause}") from error
    handles = []
    for node, (own, pulse) in enumerate(zip(actors, pulses, strict=True)):
        neighbours = []
        for actor in own:
            address, interface, gpu, pid = next(found)
            neighbours.append(_Actor(actor, Seat(node, address, interface, gpu, len(own)), pid))
        threading.Thread(target=_watch, args=(pulse, neighbours), name="mirada-pulse", daemon=True).start()
        handles += neighbours
    return handles


def _watch(pulse: Any, handles: Sequence[_Actor]) -> None:
    while wait([handle.ended for handle in handles], PING_SECONDS).not_done:
        beat = _send(pulse.activities, [handle.pid for handle in handles])
        # Counted in short waits, so that a pause of this process is not taken for the node's.
        if not any(wait([beat], 1).done for _ in range(SILENT_SECONDS)) or beat.exception():
            for handle in handles:
                handle.end(f"its node {handle.seat.address} does not answer")
            return
        for handle, activity in zip(handles, beat.result(), strict=True):
            handle.last_activity = activity


def _send(method: Any, *arguments: Any) -> Future[Any]:
    """After the caller's `ray.shutdown()`, a call would start another Ray."""
    import ray

    try:
        if not ray.is_initialized():
            raise ConnectionError("Ray was shut down")
        reply: Future[Any] = method.remote(*arguments).future()
    except Exception as error:
        reply = Future()
        reply.set_exception(error)
    return reply


def _kill(actor: Any) -> None:
    import ray

    if ray.is_initialized():
        with contextlib.suppress(Exception):  # it is of an earlier session
            ray.kill(actor)
