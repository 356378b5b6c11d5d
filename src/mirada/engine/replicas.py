"""Several step loops behind the interface of one. The requests of one that stops go on in the others."""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.errors import EngineStoppedError, MiradaError, RequestError
from mirada.core.media import Encoded
from mirada.core.outputs import RequestOutput
from mirada.engine.loop import CLOSED, StepLoop
from mirada.engine.metrics import Gauge, Metric, merged, routing_metrics
from mirada.engine.request import Listener, Request
from mirada.engine.routing import Needs, Offer, choose, weight
from mirada.scheduler.budgets import Budgets

# These bound the time that routing takes on the caller's thread. The scheduler reuses the blocks' keys.
MOST_BLOCKS = 256
MOST_UNITS = 16

MOST_REPLICAS_LOST = 3  # under one request, which may be what stops them

_Move = Callable[[Request, "_Replica", EngineStoppedError], None]


@dataclass(eq=False)
class _Stay:
    """A request's time on a replica. It stands in for the listener, to hear of the end."""

    replica: "_Replica"
    request: Request | None
    listener: Listener
    move: _Move
    sequences: int
    prompt_tokens: int
    keys: list[bytes]

    def __call__(self, outcome: RequestOutput | MiradaError) -> None:
        request = self.request
        if isinstance(outcome, MiradaError) or outcome.finished:
            self.replica.ended.append((self.sequences, self.prompt_tokens, self.keys))
            self.request = None  # the two refer to each other, and the request holds pixels
        if request and isinstance(outcome, EngineStoppedError) and str(outcome) != CLOSED:
            self.move(request, self.replica, outcome)
        else:
            self.listener(outcome)


class _Replica:
    """A loop, and the account of its open requests."""

    def __init__(self, loop: StepLoop[Any]) -> None:
        self.loop, self.routed = loop, 0
        self.ended: deque[tuple[int, int, list[bytes]]] = deque()  # so that the loop's thread needs no lock
        self._sequences = self._prompt_tokens = 0
        self._coming: Counter[bytes] = Counter()

    @property
    def alive(self) -> bool:
        try:
            self.loop.check_health()
        except EngineStoppedError:
            return False
        return True

    def take(self, request: Request, needs: Needs, move: _Move) -> None:
        keys = [*needs.blocks, *needs.units]
        stay = _Stay(
            self, request, request.listener, move, len(request.unfinished), len(request.prompt.token_ids), keys
        )
        request.listener = stay
        self.routed += 1
        self._sequences += stay.sequences
        self._prompt_tokens += stay.prompt_tokens
        self._coming.update(keys)

    def give_back(self, request: Request) -> None:
        """The loop has died, so the rest of its account no longer matters."""
        assert isinstance(request.listener, _Stay)
        request.listener = request.listener.listener

    def offer(self) -> Offer:
        while self.ended:
            sequences, prompt_tokens, keys = self.ended.popleft()
            self._sequences -= sequences
            self._prompt_tokens -= prompt_tokens
            for key in keys:
                if others := self._coming.pop(key) - 1:
                    self._coming[key] = others
        full = self._sequences >= self.loop.scheduler.budgets.sequences
        return Offer(weight(self._sequences, self._prompt_tokens), full, self._holds)

    def _holds(self, key: bytes) -> bool:
        scheduler = self.loop.scheduler
        return key in self._coming or key in scheduler.encoder or scheduler.pool.find(key) is not None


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
        alive = [replica.alive for replica in self._replicas]
        readings = [
            metric
            for replica, live in zip(self._replicas, alive, strict=True)
            for metric in replica.loop.metrics()
            if live or not isinstance(metric, Gauge)
        ]
        return merged(readings) + routing_metrics(sum(alive), [replica.routed for replica in self._replicas])

    def output_of(self, key: bytes) -> Encoded | None:
        return next(filter(None, (replica.loop.output_of(key) for replica in self._replicas if replica.alive)), None)

    def submit(self, requests: Sequence[Request]) -> None:
        """Those that go to the same replica are scheduled together."""
        self.check_health()  # before the lock, which a fork may have left taken
        with self._lock:
            while requests:
                shares, requests = self._route(requests), []
                for replica, share in shares.items():
                    try:
                        replica.loop.submit(share)
                    except EngineStoppedError:
                        for request in share:
                            replica.give_back(request)
                        replica.routed -= len(share)
                        requests += share

    def abort(self, request: Request) -> None:
        with self._lock:  # it may be on its way to another replica
            request.abandoned = True
            if isinstance(stay := request.listener, _Stay):
                stay.replica.loop.abort(request)

    def stop(self) -> None:
        for replica in self._replicas:
            replica.loop.stop()

    def _move(self, request: Request, stopped: _Replica, error: EngineStoppedError) -> None:
        """Its answers go on from the tokens that they have, as after a pre-emption."""
        with self._lock:
            stopped.give_back(request)
            running = stopped.loop.scheduler.running
            request.replicas_lost += any(completion.sequence in running for completion in request.unfinished)
            for completion in request.unfinished:
                completion.sequence.start_over(scored=len(completion.prompt_logprobs))
            try:
                self.check_health()
                if request.replicas_lost >= MOST_REPLICAS_LOST:
                    raise RequestError(
                        f"{request.replicas_lost} replicas stopped while computing this request: {error}"
                    )
                self.submit([request])
            except EngineStoppedError:
                request.listener(error)
            except RequestError as refusal:
                request.listener(refusal)
            if request.abandoned:
                self.abort(request)

    def _route(self, requests: Sequence[Request]) -> dict[_Replica, list[Request]]:
        if not (live := [replica for replica in self._replicas if replica.alive]):
            self.check_health()
        shares: dict[_Replica, list[Request]] = {}
        for request in requests:
            live.sort(key=lambda replica: replica.routed)  # equals take turns
            needs = _needs(request, live[0].loop.scheduler.budgets)
            chosen = live[choose(needs, [replica.offer() for replica in live])]
            chosen.take(request, needs, self._move)
            shares.setdefault(chosen, []).append(request)
        return shares


def _needs(request: Request, budgets: Budgets) -> Needs:
    prompt, size = request.prompt, budgets.block_size
    sequence = request.unfinished[0].sequence
    count = sequence.skippable // size if budgets.prefix_caching and budgets.blocks else 0
    blocks = [sequence.block_key(index, size) for index in range(min(count, MOST_BLOCKS))]
    units = [prompt.context] if prompt.context else [placement.unit for placement in prompt.placements]
    units = [unit for unit in units if not unit.encoded]
    sample = units[:: math.ceil(len(units) / MOST_UNITS) or 1]
    return Needs(count * size, blocks, size, [unit.key for unit in sample])
