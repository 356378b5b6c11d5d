"""What runs in a worker: one device's share of a replica. The engine calls these methods in order."""

import dataclasses
import functools
import logging
import math
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mirada.core.config.scale import DEEP_EP, Rank
from mirada.core.config.settings import Settings
from mirada.core.expert_record import ExpertRecord
from mirada.core.media import Encoded, Unit
from mirada.core.step import Step, StepResult
from mirada.core.utils.machine import usable_cores
from mirada.distributed.division import check_backend
from mirada.distributed.handle import WorkerLocation
from mirada.distributed.serialization import unpack_step
from mirada.families.base import Layout
from mirada.ops.defaults import GPU_DEFAULTS
from mirada.ops.memory import is_shortage
from mirada.ops.place import Place
from mirada.ops.select import select_ops
from mirada.parallel import world
from mirada.parallel.exchange import AllToAll, Exchange
from mirada.parallel.expert_parallel import ExpertParallel
from mirada.prompt.frontend import Frontend
from mirada.runner.executor import Launch
from mirada.runner.runner import Runner
from mirada.runner.setup import LoadedModel, ModelSummary
from mirada.runner.stage import StageRunner
from mirada.scheduler.budgets import Budgets


class WorkerAssignment(NamedTuple):
    model: str
    settings: Settings
    record: ExpertRecord | None
    ranks: Sequence[Rank]
    locations: Sequence[WorkerLocation]
    """`ranks` and `locations` list the whole group of workers that exchange tensors."""
    port: int
    """Where the group's first worker waits for the others."""


class EncodedShape(NamedTuple):
    """Describes the encoder's output for one unit, so that the other workers can make a tensor to receive it."""

    key: bytes
    shape: tuple[int, ...]
    dtype: torch.dtype


class EncodeResult(NamedTuple):
    outputs: list[EncodedShape]
    failed: dict[bytes, str]


class StepReport(NamedTuple):
    result: StepResult | None
    """From the worker that reports, None means that the step ran out of memory."""
    experts_moved: int
    imbalance: float


class Worker:
    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        self._world: world.World | None = None
        self._expert_parallel: ExpertParallel | None = None
        self._units: list[Unit] = []
        self._unshared: dict[bytes, Encoded] = {}

    def listen(self, address: str) -> int:
        self._listener = world.listen(address)
        return int(self._listener.getsockname()[1])

    def load(self, assignment: WorkerAssignment, index: int) -> ModelSummary:
        """Loads the share of the worker that has this index in its group."""
        location = assignment.locations[index]
        # All workers would log the same, so only the first of the first replica does.
        _log_to_stderr(logging.INFO if assignment.ranks[index] == Rank(0, 0, 0) else logging.ERROR)
        threads = assignment.settings.threads or max(1, usable_cores() // location.workers_on_node)
        device = "cpu" if location.gpu is None else f"cuda:{location.gpu}"
        settings = dataclasses.replace(assignment.settings, device=device, threads=threads)
        ops = select_ops(settings)
        front = Frontend(assignment.model, settings)
        ops.claim_thread()
        check_backend(settings)
        place = Place()
        if len(assignment.ranks) > 1:
            address = assignment.locations[0].address
            world.prepare(address, location.interface, settings.enable_dbo)
            groups = world.join(assignment.ranks, index, (address, assignment.port), self._listener, ops.device)
            self._world = groups
            if settings.expert_ranks > 1:
                nodes = [assignment.locations[member].node for member in groups.experts.members]
                exchange = functools.partial(_exchange, settings, groups, front.layout)
                self._expert_parallel = ExpertParallel(
                    groups.experts, groups.shards, nodes, settings, assignment.record, exchange
                )
            has_draft_head = bool(settings.speculation and settings.speculation.has_head)
            place = Place(
                groups.shards,
                groups.stages,
                self._expert_parallel.hold if self._expert_parallel else None,
                has_draft_head,
            )
        self._loaded = LoadedModel(front, settings, ops, place, location.workers_on_node)
        self._reports = place.is_last and place.shards.index == 0
        return self._loaded.summary()

    def start(self, budgets: Budgets) -> ModelSummary:
        loaded = self._loaded
        staged = self._world and functools.partial(StageRunner, loaded, budgets, self._world.stages)
        self._runner = loaded.runner(budgets, staged)
        if self._expert_parallel:
            self._expert_parallel.forget()
        return loaded.summary()

    def encode(self, evict: list[bytes], units: list[Unit] | None) -> EncodeResult | None:
        """Encodes for a slice of time: new `units`, or else the earlier ones. Returns None until they are done."""
        if units is not None:
            self._units = units
            self._unshared = {}
        launch = Launch.of(Step(encode=self._units, evict=evict))
        self._runner.encode(launch)
        if not (launch.result.encoded or launch.result.failed):
            return None
        self._units = []
        self._unshared = {key: self._runner.outputs.pop(key) for key in launch.result.encoded}
        outputs = [
            EncodedShape(key, (len(encoded.parts), *encoded.embeddings.shape), encoded.embeddings.dtype)
            for key, encoded in self._unshared.items()
        ]
        return EncodeResult(outputs, launch.result.failed)

    @torch.inference_mode()
    def share(self, outputs: list[tuple[int, EncodedShape]]) -> None:
        """Broadcasts each output from the worker that made it to the rest of its replica."""
        for maker, (key, shape, dtype) in outputs:
            own = self._unshared.pop(key, None)
            parts = torch.stack(own.parts) if own else torch.empty(shape, dtype=dtype, device=self._loaded.ops.device)
            if self._world and self._world.replica.count > 1:
                self._world.replica.broadcast(parts, maker)
            self._runner.outputs[key] = Encoded(parts[0], tuple(parts[1:]))

    def draft(self, packed: bytes) -> list[list[int]]:
        assert isinstance(self._runner, Runner)
        step = unpack_step(packed)
        self._runner.draft(step)
        return [chunk.drafts for chunk in step.chunks]

    @torch.inference_mode()
    def step(self, packed: bytes) -> StepReport:
        """Without chunks, it takes part in the other replicas' step."""
        step = unpack_step(packed)
        launch = Launch.of(step)
        try:
            self._runner.compute(launch)
            self._runner.sample(launch)
            result = self._runner.wait(launch) if step.chunks else None
        except Exception as error:
            # Only a worker without peers can give a step up. Peers would be left waiting in the middle of it.
            if self._world or not is_shortage(error):
                raise
            result = None
        if not self._reports:
            result = None
        if not self._expert_parallel:
            return StepReport(result, 0, 0)
        self._expert_parallel.after_step()
        return StepReport(result, self._expert_parallel.moved, self._expert_parallel.imbalance)

    def ask_runner(self, method: str, *arguments: Any) -> Any:
        return getattr(self._runner, method)(*arguments)


def _log_to_stderr(level: int) -> None:
    logger = logging.getLogger("mirada")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(level)
    logger.propagate = False


def _exchange(settings: Settings, groups: world.World, layout: Layout, slots: int) -> Exchange:
    if settings.all2all_backend not in DEEP_EP:
        return AllToAll(groups.experts, slots)
    from mirada.parallel.deep_ep import exchange_for

    step_rows = (settings.max_num_batched_tokens or GPU_DEFAULTS.step_tokens) + layout.span_tokens
    rows = math.ceil(step_rows / groups.shards.count)
    return exchange_for(settings.all2all_backend, groups.experts, slots, layout.decoder.width, rows)
