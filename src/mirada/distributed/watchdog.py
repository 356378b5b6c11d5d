"""Ends a group that is stuck. A slow one is left alone, since it goes on using the processor."""

from collections.abc import Sequence
from concurrent.futures import wait

from mirada.core.errors import EngineStoppedError
from mirada.distributed.activity import ProcessActivity
from mirada.distributed.group import WorkerGroup

CHECK_SECONDS = 2.0
STUCK_SECONDS = 60.0
GPU_STUCK_SECONDS = 600.0  # A first step may have to compile its kernels.


class Watchdog:
    """Time is counted in checks, so that a pause of the whole machine is not held against a worker."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._activities: Sequence[ProcessActivity | None] = [None] * len(group.handles)
        self._suspended_seconds = [0.0] * len(group.handles)
        self._answered = 0
        self._stalled_seconds = 0.0

    def run(self) -> None:
        while not wait([self._group.failure], CHECK_SECONDS).done:
            if fault := self.check():
                self._group.end(EngineStoppedError(fault))

    def check(self) -> str | None:
        """Says what is wrong, if anything is."""
        activities = [handle.activity() for handle in self._group.handles]
        any_worked = False
        for index, (before, now) in enumerate(zip(self._activities, activities, strict=True)):
            if before is None or now is None or now.cpu_seconds != before.cpu_seconds:
                any_worked = True
                self._suspended_seconds[index] = 0
            elif now.suspended:
                self._suspended_seconds[index] += CHECK_SECONDS
            if self._suspended_seconds[index] >= STUCK_SECONDS:
                return f"{self._group.name(index)} is stuck: it has been suspended for {STUCK_SECONDS:g} s"
        self._activities = activities
        return self._check_open_calls(any_worked)

    def _check_open_calls(self, any_worked: bool) -> str | None:
        """A worker that waits for a slow peer is idle too, so the group is judged as a whole."""
        # A thread that waits for a GPU spins, so there the use of the processor proves nothing.
        on_gpus = self._group.handles[0].location.gpu is not None
        in_a_call = [index for index, calls in enumerate(self._group.open_calls) if calls]
        progressed = self._group.answered != self._answered or (any_worked and not on_gpus)
        if progressed or not in_a_call:
            self._answered = self._group.answered
            self._stalled_seconds = 0
            return None
        self._stalled_seconds += CHECK_SECONDS
        limit = GPU_STUCK_SECONDS if on_gpus else STUCK_SECONDS
        if self._stalled_seconds < limit:
            return None
        suspect = max(in_a_call, key=lambda index: self._suspended_seconds[index])
        return f"{self._group.name(suspect)} is stuck: it has made no progress for {limit:g} s"
