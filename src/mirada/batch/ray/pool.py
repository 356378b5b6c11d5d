"""How many engines a job gets on a cluster, and what each reserves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mirada.batch.records import JobError, Json
from mirada.core.config.settings import Settings
from mirada.distributed.ray.resources import Resources, capacity, check_capacity, uses_gpus


class PoolPlan(NamedTuple):
    engines: int
    kind: str
    each: int
    """An engine's CPUs or GPUs, all on one node."""
    max_in_flight: int
    """Items under way in an engine."""
    settings: Json
    """An engine's."""


def plan_pool(given: Json, concurrency: int | None, cluster: Sequence[Resources], shrink: bool = False) -> PoolPlan:
    """With `shrink`, there may be fewer engines than were asked for."""
    settings = Settings.from_keywords(given)
    devices = settings.tensor_parallel_size * settings.pipeline_parallel_size
    if settings.enable_expert_parallel and settings.tensor_parallel_size == 1:
        raise JobError("a job's engines on Ray share no experts: --enable-expert-parallel needs --tensor-parallel-size")
    on_gpus = uses_gpus(settings.device, cluster)
    kind = "GPU" if on_gpus else "CPU"
    each = devices if on_gpus else devices * (settings.threads or 1)
    most = capacity(cluster, kind, each)
    # On CPUs, unless the user says how many threads an engine has, each node gets one engine with all its cores.
    whole_nodes = not (on_gpus or settings.threads)
    default = sum(node.get(kind, 0) >= each for node in cluster) if whole_nodes else most
    asked = given.get("data_parallel_size") or default
    engines = max(1, min(asked, most) if shrink else asked)
    check_capacity(cluster, kind, each, engines, "engines")
    own = {name: value for name, value in given.items() if name != "data_parallel_size"}
    own |= {"distributed_executor_backend": None, "device": "cuda" if on_gpus else "cpu"}
    if whole_nodes:
        while capacity(cluster, kind, each + devices) >= engines:
            each += devices
        own["threads"] = each // devices
    max_num_seqs = settings.max_num_seqs or (256 if on_gpus else 64)
    max_in_flight = math.ceil(concurrency / engines) if concurrency else 2 * max_num_seqs
    return PoolPlan(engines, kind, each, max_in_flight, own)
