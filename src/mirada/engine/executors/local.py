"""The model on one device, in this process."""

import contextlib
from collections.abc import Callable

from mirada.core.settings import Settings
from mirada.core.step import Step
from mirada.engine.executors.started import Started
from mirada.engine.loop import Keep, StepLoop
from mirada.layers.model import towers_of
from mirada.ops.select import select_ops
from mirada.prompt.frontend import Frontend
from mirada.runner.executor import Launch, LocalExecutor
from mirada.runner.setup import Loaded, scheduler_for
from mirada.scheduler.scheduler import Scheduler


def start(front: Frontend, settings: Settings, keep: Keep | None) -> Started:
    loaded = Loaded(front, settings, select_ops(settings))
    runner, facts, towers = loaded.runner(loaded.budgets), loaded.facts(), towers_of(loaded.model)
    loop = LocalLoop(scheduler_for(front, settings, facts), runner, keep)

    def stop() -> None:
        loop.stop()
        for tower in towers:
            tower.close()

    return Started([loop], facts, stop)


class LocalLoop(StepLoop[LocalExecutor]):
    """On a GPU it stays one step ahead of the card."""

    survives_shortage = True

    def __init__(self, scheduler: Scheduler, runner: LocalExecutor, keep: Keep | None) -> None:
        self._in_flight: Launch | None = None
        self._interrupt: Callable[[], None] = runner.encoder.interrupt
        super().__init__(scheduler, runner, keep)

    def _interrupt_encoder(self) -> None:
        self._interrupt()

    def _begin(self) -> None:
        self._runner.ops.claim_thread()

    def _turn(self) -> bool:
        """Takes in the step before while the device works on this one."""
        step, earlier = self.scheduler.schedule(), self._in_flight
        launch = self._launch(step)
        if earlier:
            self._take_in(earlier)
        self.scheduler.restrict(step)
        self._sample(launch)
        self._in_flight = launch if self._runs_past(step) and not launch.short_of_memory else None
        if step.chunks and not self._in_flight:
            self._take_in(launch)
        return bool(step or earlier)

    def _runs_past(self, step: Step) -> bool:
        """Never past a first token: launching a step can take far longer than running it."""
        if not (self._runner.ops.steps_ahead and step.chunks) or step.least_chance or self.scheduler.needs_tokens:
            return False
        return all(
            chunk.sequence in self._last_token or chunk.sequence not in self._scheduled
            for chunk in step.chunks
            if chunk.draw
        )

    def _release(self) -> None:
        card, self._in_flight, self._interrupt = self._runner.ops.memory, None, lambda: None
        del self._runner
        if card:
            with contextlib.suppress(RuntimeError):  # after a fault on the card, every call fails
                card.release()  # or PyTorch would keep it all from other processes
