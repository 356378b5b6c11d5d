"""The settings that spread a model over several devices, under vLLM's names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from mirada.core.checks import check_setting as check

MOST_WORKERS = 1024
EXECUTORS = ("mp", "ray", "uni")
DEEP_EP = ("deepep_high_throughput", "deepep_low_latency")
# The last three are vLLM's ways to do the same with torch.distributed alone.
ALL2ALL_BACKENDS = ("auto", *DEEP_EP, "naive", "allgather_reducescatter", "alltoall_batched")
_WITHOUT_EFFECT = ("communicator", "log_balancedness_interval", "policy", "use_async")


class Rank(NamedTuple):
    """A worker's coordinates."""

    replica: int
    stage: int
    shard: int


class Sizes(NamedTuple):
    replicas: int
    stages: int
    shards: int

    @property
    def workers(self) -> int:
        return self.replicas * self.stages * self.shards

    def ranks(self) -> list[Rank]:
        """Neighbours in this order talk most, and so go on the same machine."""
        return [Rank(r, s, t) for r in range(self.replicas) for s in range(self.stages) for t in range(self.shards)]


@dataclass(frozen=True, kw_only=True)
class Balancing:
    """The setting `eplb_config`."""

    window_size: int = 1000
    """The steps before a rebalance whose load it goes by."""
    step_interval: int = 3000
    """Steps from the end of one rebalance to the next."""
    num_redundant_experts: int | None = None
    """Further copies in each layer. By default, the fewest that give all ranks as many experts."""
    log_balancedness: bool = False
    initial_record: str | None = None
    """A saved record of the experts' load, which gives the placement at the start."""
    unread: tuple[str, ...] = ()
    """The keys that were given and have no effect."""

    @classmethod
    def from_setting(cls, setting: Mapping[str, Any]) -> Self:
        own = [field.name for field in dataclasses.fields(cls) if field.name != "unread"]
        check.names("key of eplb_config", setting, [*own, *_WITHOUT_EFFECT])
        unread = tuple(name for name in _WITHOUT_EFFECT if setting.get(name) is not None)
        self = cls(**{name: setting[name] for name in own if setting.get(name) is not None}, unread=unread)
        check.integer("eplb_config.window_size", self.window_size, 1)
        check.integer("eplb_config.step_interval", self.step_interval, 1)
        if self.num_redundant_experts is not None:
            check.integer("eplb_config.num_redundant_experts", self.num_redundant_experts, 0, 4096)
        check.flag("eplb_config.log_balancedness", self.log_balancedness)
        check.that(
            isinstance(self.initial_record, str | None), "eplb_config.initial_record", "a path", self.initial_record
        )
        return self

    def slots(self, experts: int, ranks: int) -> int:
        """In each layer, over all ranks."""
        return experts + (-experts % ranks if self.num_redundant_experts is None else self.num_redundant_experts)
