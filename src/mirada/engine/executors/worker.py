"""What runs in a worker: one device's share of a replica. The engine calls these methods in order."""

import dataclasses
import functools
import logging
import math
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mirada.core.expert_record import ExpertRecord
from mirada.core.machine import usable_cores
from mirada.core.media import Encoded, Unit
from mirada.core.scale import DEEP_EP, Rank
from mirada.core.settings import Settings
from mirada.core.step import Step, StepResult
from mirada.engine.executors.division import check_backend
from mirada.engine.executors.handle import Seat
from mirada.engine.executors.travel import unpack
from mirada.ops.memory import is_shortage
from mirada.ops.place import Place
from mirada.ops.select import select_ops
from mirada.parallel import world
from mirada.parallel.exchange import AllToAll, Exchange
from mirada.parallel.spread import Spread
from mirada.prompt.frontend import Frontend
from mirada.runner.executor import Launch
from mirada.runner.runner import Runner
from mirada.runner.setup import Facts, Loaded
from mirada.runner.sizing import GPU_STEP_TOKENS
from mirada.runner.stage import StageRunner
from mirada.scheduler.budgets import Budgets


class Assignment(NamedTuple):
    model: str
    settings: Settings
    record: ExpertRecord | None
    ranks: Sequence[Rank]
    seats: Sequence[Seat]
    """Of all the workers that exchange tensors."""
    port: int
    """The first one's."""


class Output(NamedTuple):
    """A unit's, without its values."""

    key: bytes
    shape: tuple[int, ...]
    dtype: torch.dtype


class Encoding(NamedTuple):
    outputs: list[Output]
    failed: dict[bytes, str]


class Report(NamedTuple):
    result: StepResult | None
    """From the worker that reports, None means that the step ran out of memory."""
    experts_moved: int
    imbalance: float


class Worker:
    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        self._world: world.World | None = None
        self._spread: Spread | None = None
        self._units: list[Unit] = []
        self._unshared: dict[bytes, Encoded] = {}

    def listen(self, address: str) -> int:
        self._listener = world.listen(address)
        return int(self._listener.getsockname()[1])

    def load(self, given: Assignment, index: int) -> Facts:
        seat, place = given.seats[index], Place()
        _log_to_stderr(logging.ERROR if any(given.ranks[index]) else logging.INFO)  # all would say the same
        threads = given.settings.threads or max(1, usable_cores() // seat.neighbours)
        device = "cpu" if seat.gpu is None else f"cuda:{seat.gpu}"
        settings = dataclasses.replace(given.settings, device=device, threads=threads)
        ops, front = select_ops(settings), Frontend(given.model, settings)
        ops.claim_thread()
        check_backend(settings)
        if len(given.ranks) > 1:
            meeting = given.seats[0].address, given.port
            world.prepare(meeting[0], seat.interface, settings.enable_dbo)
            self._world = groups = world.join(given.ranks, index, meeting, self._listener, ops.device)
            if settings.expert_ranks > 1:
                nodes = [given.seats[member].node for member in groups.experts.members]
                exchange = functools.partial(_exchange, settings, groups, front.layout.decoder.width)
                self._spread = Spread(groups.experts, groups.shards, nodes, settings, given.record, exchange)
            drafts = bool(settings.speculation and settings.speculation.model)
            place = Place(groups.shards, groups.stages, self._spread.hold if self._spread else None, drafts)
        self._loaded = Loaded(front, settings, ops, place, seat.neighbours)
        self._reports = place.is_last and place.shards.index == 0
        return self._loaded.facts()

    def start(self, budgets: Budgets) -> Facts:
        loaded = self._loaded
        with loaded.making_caches(budgets):
            self._runner = StageRunner(loaded, budgets, self._world.stages) if self._world else loaded.runner(budgets)
        if self._spread:
            self._spread.forget()
        return loaded.facts()

    def encode(self, evict: list[bytes], units: list[Unit] | None) -> Encoding | None:
        """For a slice of time, on new `units` or else on the earlier ones. Gives the outcome when they are done."""
        if units is not None:
            self._units, self._unshared = units, {}
        launch = Launch.of(Step(encode=self._units, evict=evict))
        self._runner.encode(launch)
        if not (launch.result.encoded or launch.result.failed):
            return None
        self._units, self._unshared = [], {key: self._runner.outputs.pop(key) for key in launch.result.encoded}
        shapes = [(key, len(output.parts), output.embeddings) for key, output in self._unshared.items()]
        outputs = [Output(key, (parts, *first.shape), first.dtype) for key, parts, first in shapes]
        return Encoding(outputs, launch.result.failed)

    @torch.inference_mode()
    def share(self, outputs: list[tuple[int, Output]]) -> None:
        """Each from the worker of the replica that made it, to all."""
        for maker, (key, shape, dtype) in outputs:
            own = self._unshared.pop(key, None)
            parts = torch.stack(own.parts) if own else torch.empty(shape, dtype=dtype, device=self._loaded.ops.device)
            if self._world and self._world.replica.count > 1:
                self._world.replica.broadcast(parts, maker)
            self._runner.outputs[key] = Encoded(parts[0], tuple(parts[1:]))

    def draft(self, parcel: bytes) -> list[list[int]]:
        assert isinstance(self._runner, Runner)
        self._runner.draft(step := unpack(parcel))
        return [chunk.drafts for chunk in step.chunks]

    @torch.inference_mode()
    def step(self, parcel: bytes) -> Report:
        """Without chunks, it takes part in the other replicas' step."""
        launch = Launch.of(step := unpack(parcel))
        self._runner.encoder.between_steps(idle=False)
        try:
            self._runner.compute(launch)
            self._runner.sample(launch)
            result = self._runner.wait(launch) if step.chunks else None
        except Exception as error:
            if self._world or not is_shortage(error):  # peers would be left waiting in the middle of the step
                raise
            result = None
        if not (spread := self._spread):
            return Report(result if self._reports else None, 0, 0)
        spread.after_step()
        return Report(result if self._reports else None, spread.moved, spread.imbalance)

    def ask_runner(self, method: str, *arguments: Any) -> Any:
        return getattr(self._runner, method)(*arguments)


def _log_to_stderr(level: int) -> None:
    logger = logging.getLogger("mirada")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(level)
    logger.propagate = False


def _exchange(settings: Settings, groups: world.World, width: int, slots: int) -> Exchange:
    if settings.all2all_backend not in DEEP_EP:
        return AllToAll(groups.experts, slots)
    from mirada.parallel.deep_ep import exchange_for

    rows = math.ceil((settings.max_num_batched_tokens or GPU_STEP_TOKENS) / groups.shards.count)
    return exchange_for(settings.all2all_backend, groups.experts, slots, width, rows)
