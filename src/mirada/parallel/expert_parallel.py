"""A worker's part in expert parallelism: which experts it holds, and when they move."""

import functools
import logging
import math
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.expert_record import ExpertRecord
from mirada.ops.interface import Ops
from mirada.ops.place import HeldExperts, PoolId, Ranks, StoredExperts
from mirada.parallel.exchange import Exchange
from mirada.parallel.group import Group
from mirada.parallel.placement import moves, overall_imbalance, plan
from mirada.parallel.sharded_experts import ShardedExperts

logger = logging.getLogger(__name__)


class ExpertParallel:
    def __init__(
        self,
        group: Group,
        shards: Ranks,
        nodes: list[int],
        settings: Settings,
        record: ExpertRecord | None,
        exchange: Callable[[int], Exchange],
    ) -> None:
        """`group` has all the expert ranks of a stage, and `nodes` their machines. `exchange` takes a rank's slots."""
        self.moved = 0
        """Experts that this rank has received."""
        self.imbalance = 1.0
        """The busiest rank's load over the mean, in the last window."""
        self._group = group
        self._shards = shards
        self._nodes = nodes
        self._record = record
        self._exchange = functools.cache(exchange)
        self._balances = settings.enable_eplb
        self._config = settings.balancing
        self._pools: list[ShardedExperts] = []
        self._steps = 0
        open_windows = math.ceil(self._config.window_size / self._config.step_interval)
        self._window_starts = deque[Tensor | int]([0], maxlen=open_windows)
        """The counts as they stood when each of the open windows began."""
        self._waiting = deque[tuple[ShardedExperts, list[int]]]()
        """The pools that the rebalance under way has yet to reach, with their load."""

    def hold(self, ops: Ops, pool: PoolId, stored: StoredExperts) -> HeldExperts:
        """Loads this rank's experts of a pool. It is `Place.hold_experts`."""
        if self._balances and not self._pools:
            self._check_packed_alike(ops)
        slots = self._config.slots(stored.total, self._group.count)
        load = self._record.loads[pool] if self._record else [0] * stored.total
        placement = plan(load, slots, self._nodes)
        exchange = self._exchange(slots // self._group.count)
        self._pools.append(ShardedExperts(ops, stored, placement, self._group, self._shards, exchange))
        return self._pools[-1]

    @torch.inference_mode()
    def after_step(self) -> None:
        """All ranks of the group call it. A rebalance takes one pool at each step, so that no pause is long."""
        if not (self._balances and self._pools):
            return
        if self._waiting:
            self._rebalance(*self._waiting.popleft())
            return
        self._steps += 1
        if self._steps % self._config.step_interval == 0:
            self._close_window()
        if (self._steps + self._config.window_size) % self._config.step_interval == 0:
            self._window_starts.append(self._counts())

    def forget(self) -> None:
        """Drops the load counted so far."""
        if self._pools:
            self._window_starts.clear()
            self._window_starts.append(self._counts())

    def _check_packed_alike(self, ops: Ops) -> None:
        """Experts move as the bytes that they are packed in."""
        kinds = set(self._group.gather(ops.arithmetic))
        if len(kinds) > 1:
            raise SettingError(f"enable_eplb needs devices that pack weights alike, not {' and '.join(sorted(kinds))}")

    def _counts(self) -> Tensor:
        """[pools, experts]: the tokens that this rank has ever sent."""
        return torch.stack([pool.slot_map.tokens[:-1] for pool in self._pools])

    def _close_window(self) -> None:
        loads = self._group.sum(self._counts() - self._window_starts[0]).tolist()
        self.imbalance = overall_imbalance(loads, [pool.slot_map.placement for pool in self._pools])
        self._waiting.extend(zip(self._pools, loads, strict=True))
        if self._config.log_balancedness and self._group.index == 0:
            logger.info("The busiest rank's experts had %.2f times the mean load.", self.imbalance)

    def _rebalance(self, pool: ShardedExperts, load: list[int]) -> None:
        present = pool.slot_map.placement
        planned = plan(load, sum(map(len, present)), self._nodes, present)
        needed = moves(present, planned, self._nodes)
        if needed:
            pool.move(needed, planned)
            self.moved += sum(move.target == self._group.index for move in needed)
