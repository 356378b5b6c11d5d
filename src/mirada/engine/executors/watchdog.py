"""Ends a crew that is stuck. A slow one is left alone, since it goes on using the processor."""

from collections.abc import Sequence
from concurrent.futures import wait

from mirada.core.errors import EngineStoppedError
from mirada.engine.executors.activity import Activity
from mirada.engine.executors.crew import Crew

LOOK_SECONDS = 2.0
STUCK_SECONDS = 60.0
GPU_STUCK_SECONDS = 600.0  # long enough for a first step that compiles its kernels


class Watchdog:
    """Time is counted in looks, so that a pause of the whole machine is not held against a worker."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._activities: Sequence[Activity | None] = [None] * len(crew.handles)
        self._suspended = [0.0] * len(crew.handles)  # for how long, in seconds
        self._answered = 0
        self._waited = 0.0

    def run(self) -> None:
        while not wait([self._crew.failure], LOOK_SECONDS).done:
            if fault := self.look():
                self._crew.end(EngineStoppedError(fault))

    def look(self) -> str | None:
        """Says what is wrong, if anything is."""
        activities = [handle.activity() for handle in self._crew.handles]
        worked = False
        for index, (before, now) in enumerate(zip(self._activities, activities, strict=True)):
            if not (before and now) or now.seconds != before.seconds:
                worked = True
                self._suspended[index] = 0
            elif now.suspended:
                self._suspended[index] += LOOK_SECONDS
            if self._suspended[index] >= STUCK_SECONDS:
                return f"{self._crew.name(index)} is stuck: it has been suspended for {STUCK_SECONDS:g} s"
        self._activities = activities
        return self._look_at_calls(worked)

    def _look_at_calls(self, worked: bool) -> str | None:
        """A worker that waits for a slow peer is idle too, so the crew is judged as a whole."""
        # A thread that waits for a GPU spins, so there the use of the processor proves nothing.
        on_gpus = self._crew.handles[0].seat.gpu is not None
        owing = [index for index, calls in enumerate(self._crew.open_calls) if calls]
        if not owing or self._crew.answered != self._answered or (worked and not on_gpus):
            self._answered = self._crew.answered
            self._waited = 0
            return None
        self._waited += LOOK_SECONDS
        patience = GPU_STUCK_SECONDS if on_gpus else STUCK_SECONDS
        if self._waited < patience:
            return None
        suspect = max(owing, key=self._suspended.__getitem__)
        return f"{self._crew.name(suspect)} is stuck: it has made no progress for {patience:g} s"
