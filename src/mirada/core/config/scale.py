"""The settings that spread a model over several devices, under vLLM's names."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from mirada.core.checks import check_setting as check
from mirada.core.config.fields import Count, Range, check_fields, field_names
from mirada.core.config.no_effect import effective_keywords, unread_keys

MOST_WORKERS = 1024
DEEP_EP = ("deepep_high_throughput", "deepep_low_latency")

ExecutorBackend = Literal["mp", "ray", "uni"]
# The last three are vLLM's ways to do with torch.distributed alone what auto does.
All2AllBackend = Literal[
    "auto", "deepep_high_throughput", "deepep_low_latency", "naive", "allgather_reducescatter", "alltoall_batched"
]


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
        coordinates = itertools.product(range(self.replicas), range(self.stages), range(self.shards))
        return [Rank(*rank) for rank in coordinates]


@dataclass(frozen=True, kw_only=True)
class Balancing:
    """The setting `eplb_config`."""

    window_size: Count = 1000
    """The steps before a rebalance whose load it goes by."""
    step_interval: Count = 3000
    """Steps from the end of one rebalance to the next."""
    num_redundant_experts: Annotated[int, Range(0, 4096)] | None = None
    """Further copies in each layer. By default, the fewest that give all ranks as many experts."""
    log_balancedness: bool = False
    initial_record: str | None = None
    """A saved record of the experts' load, which gives the placement at the start."""
    unread: tuple[str, ...] = ()
    """The keys that were given and have no effect."""

    @classmethod
    def from_setting(cls, setting: Mapping[str, Any]) -> Self:
        given = effective_keywords("eplb_config", setting, [name for name in field_names(cls) if name != "unread"])
        balancing = cls(**given, unread=unread_keys("eplb_config", setting))
        check_fields(balancing, check, "eplb_config.")
        return balancing

    def slots(self, experts: int, ranks: int) -> int:
        """How many experts a layer holds over all ranks, redundant copies included."""
        if self.num_redundant_experts is None:
            return experts + -experts % ranks
        return experts + self.num_redundant_experts
