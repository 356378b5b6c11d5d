"""The model on one device, in this process."""

import contextlib
from collections.abc import Callable

from mirada.core.config.settings import Settings
from mirada.core.step import Step
from mirada.engine.executors.running import RunningModel
from mirada.engine.loop import SaveEncoded, StepLoop
from mirada.ops.select import select_ops
from mirada.prompt.frontend import Frontend
from mirada.runner.executor import Launch, LocalExecutor
from mirada.runner.setup import LoadedModel, scheduler_for
from mirada.scheduler.scheduler import Scheduler


def start(frontend: Frontend, settings: Settings, save_encoded: SaveEncoded | None) -> RunningModel:
    return start_loop(LoadedModel(frontend, settings, select_ops(settings)), frontend, save_encoded)


def start_loop(loaded: LoadedModel, frontend: Frontend, save_encoded: SaveEncoded | None) -> RunningModel:
    runner = loaded.runner(loaded.budgets)
    summary = loaded.summary()
    loop = LocalLoop(scheduler_for(frontend, loaded.settings, summary), runner, save_encoded)
    return RunningModel([loop], summary, loop.stop)


class LocalLoop(StepLoop[LocalExecutor]):
    """On a GPU it stays one step ahead of the card."""

    survives_shortage = True

    def __init__(self, scheduler: Scheduler, runner: LocalExecutor, save_encoded: SaveEncoded | None) -> None:
        self._in_flight: Launch | None = None
        self._interrupt: Callable[[], None] = runner.encoder.interrupt
        super().__init__(scheduler, runner, save_encoded)

    def _interrupt_encoder(self) -> None:
        self._interrupt()

    def _start(self) -> None:
        self.runner.ops.claim_thread()

    def _step(self) -> bool:
        """Collects the step before while the device works on this one."""
        earlier = self._in_flight
        step = self.scheduler.schedule()
        launch = self._launch(step)
        if earlier:
            self._collect(earlier)
        self.scheduler.restrict(step)
        self._sample(launch)
        self._in_flight = launch if self._runs_past(step) and not launch.short_of_memory else None
        if step.chunks and not self._in_flight:
            self._collect(launch)
        return bool(step or earlier)

    def _runs_past(self, step: Step) -> bool:
        """Whether the next step is launched before this one is collected.

        It never is past a first token, since launching a step can take far longer than running it.
        """
        if not (self.runner.ops.steps_ahead and step.chunks):
            return False
        if step.least_chance or self.scheduler.needs_tokens:
            return False
        return not any(chunk.samples and self._is_before_first_token(chunk.sequence) for chunk in step.chunks)

    def _release(self) -> None:
        card_memory = self.runner.ops.memory
        self._in_flight = None
        self._interrupt = lambda: None
        del self.runner
        # PyTorch would keep the freed memory from other processes. After a fault on the card, every call fails.
        if card_memory:
            with contextlib.suppress(RuntimeError):
                card_memory.release()
