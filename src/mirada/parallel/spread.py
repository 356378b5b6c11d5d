"""A worker's part in expert parallelism: which experts it holds, and when they move."""

import functools
import logging
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from mirada.core.errors import SettingError
from mirada.core.expert_record import ExpertRecord
from mirada.core.settings import Settings
from mirada.ops.interface import Ops
from mirada.ops.place import HeldExperts, PoolId, Ranks, StoredExperts
from mirada.parallel.exchange import Exchange
from mirada.parallel.group import Group
from mirada.parallel.held import SpreadExperts
from mirada.parallel.placement import moves, overall_imbalance, plan

logger = logging.getLogger(__name__)


class Spread:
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
        self._group, self._shards, self._nodes, self._record = group, shards, nodes, record
        self._exchange = functools.cache(exchange)
        self._balances, self._config = settings.enable_eplb, settings.balancing
        self._pools: list[SpreadExperts] = []
        self._steps = 0
        self._marks = deque[Tensor | int]([0], maxlen=-(-self._config.window_size // self._config.step_interval))
        """The counts as they stood when each of the open windows began."""
        self._waiting = deque[tuple[SpreadExperts, list[int]]]()
        """The pools that the rebalance under way has yet to reach, with their load."""

    def hold(self, ops: Ops, pool: PoolId, stored: StoredExperts) -> HeldExperts:
        if self._balances and not self._pools and len(kinds := set(self._group.gather(ops.arithmetic))) > 1:
            raise SettingError(f"enable_eplb needs devices that pack weights alike, not {' and '.join(sorted(kinds))}")
        slots = self._config.slots(stored.total, self._group.count)
        placement = plan(self._record.loads[pool] if self._record else [0] * stored.total, slots, self._nodes)
        exchange = self._exchange(slots // self._group.count)
        self._pools.append(SpreadExperts(ops, stored, placement, self._group, self._shards, exchange))
        return self._pools[-1]

    @torch.inference_mode()
    def after_step(self) -> None:
        """On all ranks of the group. A rebalance takes one pool at each step, so that no pause is long."""
        if not (self._balances and self._pools):
            return
        if self._waiting:
            self._rebalance(*self._waiting.popleft())
            return
        self._steps += 1
        if self._steps % self._config.step_interval == 0:
            self._close_window()
        if (self._steps + self._config.window_size) % self._config.step_interval == 0:
            self._marks.append(self._counts())

    def forget(self) -> None:
        """Drops the load counted so far."""
        if self._pools:
            self._marks.clear()
            self._marks.append(self._counts())

    def _counts(self) -> Tensor:
        return torch.stack([pool.directory.tokens[:-1] for pool in self._pools])

    def _close_window(self) -> None:
        loads = self._group.sum(self._counts() - self._marks[0]).tolist()
        self.imbalance = overall_imbalance(loads, [pool.directory.placement for pool in self._pools])
        self._waiting.extend(zip(self._pools, loads, strict=True))
        if self._config.log_balancedness and self._group.index == 0:
            logger.info("The busiest rank's experts had %.2f times the mean load.", self.imbalance)

    def _rebalance(self, pool: SpreadExperts, load: list[int]) -> None:
        present = pool.directory.placement
        planned = plan(load, sum(map(len, present)), self._nodes, present)
        if needed := moves(present, planned, self._nodes):
            pool.move(needed, planned)
            self.moved += sum(move.target == self._group.index for move in needed)
