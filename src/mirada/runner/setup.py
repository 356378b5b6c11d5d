"""From a checkpoint to a runner, in two steps: workers agree on their budgets in between."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from mirada.core.adapters import AdapterTarget
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.media import Unit
from mirada.core.utils.machine import resident_memory, total_memory
from mirada.ops.interface import Ops
from mirada.ops.memory import is_shortage
from mirada.ops.place import WHOLE, Place
from mirada.prompt.frontend import Frontend
from mirada.prompt.media.budget import largest_item, largest_units
from mirada.runner.embedding import EmbeddingRunner
from mirada.runner.executor import LocalExecutor
from mirada.runner.loading import load_model
from mirada.runner.profiling import heaviest_encoding
from mirada.runner.runner import Runner
from mirada.runner.sizing import LargestMedia, embedding_budgets, explaining_shortage, size_budgets
from mirada.runner.speculation import drafting_for, load_head
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.scheduler import Scheduler

WARM_UP_TOKENS = 1536  # Larger items run the same kernels.


class ModelSummary(NamedTuple):
    """What the engine needs to know of a loaded model."""

    budgets: Budgets
    identity: bytes
    """Of the encoder, for the disk cache."""
    on_gpu: bool
    device: str
    memory: str
    """This and `device` are phrases for the log."""
    adapter_targets: Mapping[str, AdapterTarget] = {}


class LoadedModel:
    """A model whose weights are on its device, with the budgets that this device alone could hold."""

    def __init__(
        self, front: Frontend, settings: Settings, ops: Ops, place: Place = WHOLE, neighbours: int = 1
    ) -> None:
        self.settings = settings
        self.ops = ops
        layout = front.layout
        self._layout = layout
        with explaining_shortage(settings, ops, front.checkpoint):
            self.model, self._identity = load_model(front, settings, ops, place)
            drafts = settings.speculation and place.is_last
            self.head = load_head(front, settings, ops, self.model.decoder) if drafts else None
        options = front.prompts.options
        units = functools.partial(largest_units, options, limits=settings.most_items)
        largest_tokens = min(front.context, largest_item(options))
        media = LargestMedia(
            largest_tokens, layout.output_parts, functools.partial(units, front.context), layout.span_tokens
        )
        with ops.checking():
            if ops.warms_up:
                self._warm_up_encoder(units(min(front.context, WARM_UP_TOKENS)))
            if layout.embeds:
                self.budgets = embedding_budgets(settings, ops, front.context)
            else:
                self.budgets = size_budgets(settings, ops, self.model, front.context, media, self.head, neighbours)

    def runner(self, budgets: Budgets, make: Callable[[], Runner] | None = None) -> LocalExecutor:
        """A runner that is ready for its first step. `make` makes one of another class."""
        if self._layout.embeds:
            return EmbeddingRunner(self.ops, self.model)
        with self._making_caches(budgets), self.ops.checking():
            runner = make() if make else Runner(self.ops, self.model, budgets, self.head)
            runner.warm_up(additions=self._layout.output_parts - 1)
        return runner

    def _warm_up_encoder(self, units: Sequence[Unit]) -> None:
        # If the memory is short, the sizing of the budgets or the request that needs more says so, with advice.
        with contextlib.suppress(torch.OutOfMemoryError):
            heaviest_encoding(self.model, units, step_tokens=1)

    @contextlib.contextmanager
    def _making_caches(self, budgets: Budgets) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_shortage(error):
                raise
            profiled = self.ops.memory and not self.settings.kv_cache_memory_bytes
            setting = "gpu_memory_utilization" if profiled else "kv_cache_memory_bytes or max_num_batched_tokens"
            problem = (
                f"a KV cache of {budgets.kv_cache_tokens} tokens does not fit the free memory of {self.ops.device}"
            )
            raise SettingError(f"{problem}; lower {setting}") from None

    def summary(self) -> ModelSummary:
        """On a CPU, the KV cache counts as memory in use only once it is written."""
        card = self.ops.memory.read() if self.ops.memory else None
        used = card.held if card else resident_memory()
        total = card.total if card else total_memory()
        memory = f"{used / 2**30:.1f} of {total / 2**30:.1f} GiB in use"
        device = f"{self.ops.device}; {self.ops.description}"
        return ModelSummary(self.budgets, self._identity, bool(card), device, memory, self.model.adapter_targets)


def scheduler_for(front: Frontend, settings: Settings, summary: ModelSummary) -> Scheduler:
    speculation = settings.speculation
    drafting = drafting_for(speculation, summary.on_gpu, front.layout.decoder) if speculation else None
    return Scheduler(summary.budgets, drafting, settings.max_loras if settings.enable_lora else 0)
