"""From a checkpoint to a runner, in two steps: workers agree on their budgets in between."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from mirada.core.errors import SettingError
from mirada.core.machine import resident_memory, total_memory
from mirada.core.settings import Settings
from mirada.layers.model import towers_of
from mirada.ops.interface import Ops
from mirada.ops.memory import is_shortage
from mirada.ops.place import WHOLE, Place
from mirada.prompt.budget import largest_item, largest_units
from mirada.prompt.frontend import Frontend
from mirada.runner.embedding import EmbeddingRunner
from mirada.runner.executor import LocalExecutor
from mirada.runner.loading import load_model
from mirada.runner.runner import Runner
from mirada.runner.sizing import Media, embedding_budgets, explaining_shortage, size_budgets
from mirada.runner.speculation import drafting_for, load_head
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.scheduler import Scheduler


class Facts(NamedTuple):
    """What the engine needs to know of a loaded model."""

    budgets: Budgets
    identity: bytes
    """Of the encoder, for the disk cache."""
    on_gpu: bool
    device: str
    memory: str
    """Those two are for the log."""


class Loaded:
    def __init__(
        self, front: Frontend, settings: Settings, ops: Ops, place: Place = WHOLE, neighbours: int = 1
    ) -> None:
        self.settings, self.ops, self.context, self.embeds = settings, ops, front.context, front.layout.embeds
        with explaining_shortage(settings, ops, front.checkpoint):
            self.model, self._identity = load_model(front, settings, ops, place)
            self.head = load_head(settings, ops, self.model.decoder) if settings.speculation and place.is_last else None
        options = front.prompts.options
        units = functools.partial(largest_units, options, self.context, settings.limit_mm_per_prompt or {})
        media = Media(min(self.context, largest_item(options)), front.layout.output_parts, units)
        if self.embeds:
            self.budgets = embedding_budgets(settings, ops)
        else:
            self.budgets = size_budgets(settings, ops, self.model, self.context, media, self.head, neighbours)
        for tower in () if settings.enforce_eager else towers_of(self.model):
            tower.speed_up(compiling=wants_compiling(settings.compilation_config))

    def runner(self, budgets: Budgets) -> LocalExecutor:
        if self.embeds:
            return EmbeddingRunner(self.ops, self.model)
        with self.making_caches(budgets):
            return Runner(self.ops, self.model, budgets, self.context, self.settings.enforce_eager, self.head)

    @contextlib.contextmanager
    def making_caches(self, budgets: Budgets) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_shortage(error):
                raise
            profiled = self.ops.memory and not self.settings.kv_cache_memory_bytes
            setting = "gpu_memory_utilization" if profiled else "kv_cache_memory_bytes or max_num_batched_tokens"
            problem = f"a KV cache of {budgets.longest} tokens does not fit the free memory of {self.ops.device}"
            raise SettingError(f"{problem}; lower {setting}") from None

    def facts(self) -> Facts:
        """On a CPU, the KV cache counts as memory in use only once it is written."""
        card = self.ops.memory.read() if self.ops.memory else None
        used, total = (card.held, card.total) if card else (resident_memory(), total_memory())
        memory = f"{used / 2**30:.1f} of {total / 2**30:.1f} GiB in use"
        return Facts(self.budgets, self._identity, bool(card), f"{self.ops.device}; {self.ops.description}", memory)


def scheduler_for(front: Frontend, settings: Settings, facts: Facts) -> Scheduler:
    speculation = settings.speculation
    drafting = drafting_for(speculation, facts.on_gpu, front.layout.decoder) if speculation else None
    return Scheduler(facts.budgets, drafting)


def wants_compiling(config: Any) -> bool:
    """vLLM's compilation_config is a mode, or has one as `mode` or `level`."""
    modes = [config.get(key) if isinstance(config, dict) else config for key in ("mode", "level")]
    return not any(mode in (0, "0", "NONE", "none") for mode in modes)
