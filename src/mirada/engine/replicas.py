"""Several step loops behind the interface of one. The requests of one that stops go on in the others."""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mirada.core.errors import EngineStoppedError, MiradaError, RequestError
from mirada.core.media import Encoded
from mirada.engine.loop import CLOSED, StepLoop
from mirada.engine.metrics import Gauge, Metric, merged, routing_metrics
from mirada.engine.request import Listener, Request
from mirada.engine.routing import CacheKeys, ReplicaState, choose, load_of
from mirada.scheduler.budgets import Budgets

# These bound the time that routing takes on the caller's thread. The scheduler reuses the blocks' keys.
MOST_BLOCKS = 256
MOST_UNITS = 16

MOST_REPLICAS_LOST = 3
"""A request is refused once so many replicas have stopped under it, since it may be what stops them."""

_Reroute = Callable[[Request[Any], "_Replica", EngineStoppedError], None]


class _Footprint(NamedTuple):
    """What an open request adds to its replica."""

    sequences: int
    prompt_tokens: int
    keys: list[bytes]
    """Of the blocks and units that the replica will have cached."""


@dataclass(eq=False)
class _RoutedListener:
    """Stands in for a request's listener while the request is on a replica, to hear of its end."""

    replica: "_Replica"
    request: Request[Any] | None
    footprint: _Footprint
    original: Listener[Any]
    reroute: _Reroute

    def __call__(self, outcome: Any) -> None:
        request = self.request
        if isinstance(outcome, MiradaError) or outcome.finished:
            self.replica.ended.append(self.footprint)
            # The two refer to each other, and the request's pixels must not wait for the garbage collector.
            self.request = None
        if request and isinstance(outcome, EngineStoppedError) and str(outcome) != CLOSED:
            self.reroute(request, self.replica, outcome)
        else:
            self.original(outcome)


class _Replica:
    """A loop, and the sum of its open requests' footprints."""

    def __init__(self, loop: StepLoop[Any]) -> None:
        self.loop = loop
        self.routed = 0
        self.ended: deque[_Footprint] = deque()
        """The loop's thread leaves them here for the router to subtract, and so needs no lock."""
        self._sequences = 0
        self._prompt_tokens = 0
        self._expected_keys: Counter[bytes] = Counter()

    @property
    def alive(self) -> bool:
        try:
            self.loop.check_health()
        except EngineStoppedError:
            return False
        return True

    def assign(self, request: Request[Any], keys: CacheKeys, reroute: _Reroute) -> None:
        footprint = _Footprint(len(request.unfinished), len(request.prompt.token_ids), [*keys.blocks, *keys.units])
        request.listener = _RoutedListener(self, request, footprint, request.listener, reroute)
        self.routed += 1
        self._sequences += footprint.sequences
        self._prompt_tokens += footprint.prompt_tokens
        self._expected_keys.update(footprint.keys)

    def unassign(self, request: Request[Any]) -> None:
        """This is only for a loop that has died, whose load no longer matters."""
        assert isinstance(request.listener, _RoutedListener)
        request.listener = request.listener.original

    def state(self) -> ReplicaState:
        while self.ended:
            self._subtract(self.ended.popleft())
        full = self._sequences >= self.loop.scheduler.budgets.sequences
        return ReplicaState(load_of(self._sequences, self._prompt_tokens), full, self._holds)

    def _subtract(self, footprint: _Footprint) -> None:
        self._sequences -= footprint.sequences
        self._prompt_tokens -= footprint.prompt_tokens
        for key in footprint.keys:
            self._expected_keys[key] -= 1
            if not self._expected_keys[key]:
                del self._expected_keys[key]

    def _holds(self, key: bytes) -> bool:
        scheduler = self.loop.scheduler
        return key in self._expected_keys or key in scheduler.encoder or scheduler.caches.has_prefix(key)


class Replicas:
    """Every method is as `StepLoop`'s, and safe to call from any thread."""

    def __init__(self, loops: Sequence[StepLoop[Any]]) -> None:
        self._replicas = [_Replica(loop) for loop in loops]
        self._lock = threading.RLock()

    def check_health(self) -> None:
        if not any(replica.alive for replica in self._replicas):
            self._replicas[0].loop.check_health()

    def metrics(self) -> list[Metric]:
        """What a dead replica counted stays in the totals, but its gauges are stale."""
        live = self._live()
        readings = []
        for replica in self._replicas:
            for metric in replica.loop.metrics():
                if replica in live or not isinstance(metric, Gauge):
                    readings.append(metric)
        return merged(readings) + routing_metrics(len(live), [replica.routed for replica in self._replicas])

    def output_of(self, key: bytes) -> Encoded | None:
        for replica in self._live():
            if output := replica.loop.output_of(key):
                return output
        return None

    def submit(self, requests: Sequence[Request[Any]]) -> None:
        """Those that go to the same replica are scheduled together."""
        # This comes before the lock, which a fork may have left taken.
        self.check_health()
        with self._lock:
            while requests:
                requests = self._submit_to_live(requests)

    def abort(self, request: Request[Any]) -> None:
        # The lock waits for a request that is on its way to another replica.
        with self._lock:
            request.aborted = True
            listener = request.listener
            if isinstance(listener, _RoutedListener):
                listener.replica.loop.abort(request)

    def stop(self) -> None:
        for replica in self._replicas:
            replica.loop.stop()

    def _live(self) -> list[_Replica]:
        return [replica for replica in self._replicas if replica.alive]

    def _submit_to_live(self, requests: Sequence[Request[Any]]) -> list[Request[Any]]:
        """Returns the requests whose replica died between being chosen and being given them."""
        refused = []
        for replica, share in self._route(requests).items():
            try:
                replica.loop.submit(share)
            except EngineStoppedError:
                for request in share:
                    replica.unassign(request)
                replica.routed -= len(share)
                refused += share
        return refused

    def _route(self, requests: Sequence[Request[Any]]) -> dict[_Replica, list[Request[Any]]]:
        live = self._live()
        if not live:
            self.check_health()
        shares: dict[_Replica, list[Request[Any]]] = {}
        for request in requests:
            # The first of equal replicas is chosen, so this makes them take turns.
            live.sort(key=lambda replica: replica.routed)
            keys = cache_keys(request, live[0].loop.scheduler.budgets)
            chosen = live[choose(keys, [replica.state() for replica in live])]
            chosen.assign(request, keys, self._reroute)
            shares.setdefault(chosen, []).append(request)
        return shares

    def _reroute(self, request: Request[Any], stopped: _Replica, error: EngineStoppedError) -> None:
        """The request's answers go on from the tokens that they have, as after a pre-emption."""
        with self._lock:
            stopped.unassign(request)
            if any(answer.sequence in stopped.loop.scheduler.running for answer in request.unfinished):
                request.replicas_lost += 1
            for answer in request.unfinished:
                answer.start_over()
            try:
                self.check_health()
                if request.replicas_lost >= MOST_REPLICAS_LOST:
                    problem = f"{request.replicas_lost} replicas stopped while computing this request: {error}"
                    raise RequestError(problem)
                self.submit([request])
            except EngineStoppedError:
                request.listener(error)
            except RequestError as refusal:
                request.listener(refusal)
            if request.aborted:
                self.abort(request)


def cache_keys(request: Request[Any], budgets: Budgets) -> CacheKeys:
    prompt = request.prompt
    sequence = request.unfinished[0].sequence
    size = budgets.block_size
    count = sequence.skippable // size if budgets.prefix_caching else 0
    blocks = sequence.block_keys(min(count, MOST_BLOCKS), size)
    units = [prompt.context] if prompt.context else [placement.unit for placement in prompt.placements]
    to_encode = [unit.key for unit in units if not unit.encoded]
    stride = max(1, math.ceil(len(to_encode) / MOST_UNITS))
    return CacheKeys(count * size, blocks, size, to_encode[::stride])
