"""Plans a whole job without weights: its tokens, the items that would fail, and what smaller media would save."""

import asyncio
import dataclasses
from collections.abc import Callable
from typing import Protocol

from mirada.batch import asking
from mirada.batch.file_cache import FileCache
from mirada.batch.flow import for_each
from mirada.batch.inputs.jsonl_manifest import CHAT
from mirada.batch.job import item_error
from mirada.batch.records import Input, Item, Json, Task
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.core.utils.machine import usable_cores
from mirada.media.audio.opening import open_audio
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from mirada.prompt.media.options import BUDGET

BUDGETS = (16384, 4096, 1024, 256, 64)
_ANY_RATE = 16_000
_CHAT_FIELDS = [field.name for field in dataclasses.fields(Chat)]


class Planner(Protocol):
    transcribes: bool

    async def plan(self, item: Item, body: Json) -> Json:
        """`body` is a chat request."""


class LocalPlanner:
    def __init__(self, model: str, settings: Settings) -> None:
        front = Frontend(model, settings, offline=True)
        self._prompts = front.prompts
        self.transcribes = bool(front.layout.speech)

    async def plan(self, item: Item, body: Json) -> Json:
        fields = asking.without_none({name: body.get(name) for name in _CHAT_FIELDS})
        generation = {"add_generation_prompt": not fields.get("continue_final_message")}
        return await asyncio.to_thread(self._prompts.plan, Chat(**{"messages": None, **generation, **fields}))


@dataclasses.dataclass
class Total:
    items: int = 0
    tokens: int = 0
    failed: int = 0

    def add(self, plan: Json | None) -> None:
        self.items += 1
        if plan and plan["fits"]:
            self.tokens += plan["prompt_tokens"]
        else:
            self.failed += 1


class DryRun:
    def __init__(self, planner: Planner, task: Task, settings: Settings) -> None:
        asking.check_task(task, planner.transcribes)
        self._planner = planner
        self._task = task
        self._settings = settings
        self.total = Total()
        self._under = {budget: Total() for budget in BUDGETS}
        self._media = 0
        self._largest = 0
        self._unplanned = 0
        self._seconds = 0.0

    async def run(self, job_input: Input, on_item: Callable[[Item, str | None], None]) -> None:
        """`on_item` is told why an item would fail."""

        async def work(item: Item) -> None:
            try:
                problem = await self._plan(item, job_input.file_cache)
            except Exception as error:
                problem = item_error(error)
                for total in (self.total, *self._under.values()):
                    total.add(None)
            on_item(item, problem)

        await for_each(job_input.items(), work, usable_cores())

    def report(self) -> list[str]:
        total = self.total
        lines = [f"{total.items} items, of which {total.failed} would fail."]
        if self._planner.transcribes:
            return [*lines, f"{self._seconds:.1f} s of sound."]
        lines.append(f"Prompts: {total.tokens} tokens, of which {self._media} are media.")
        if self._unplanned:
            lines.append(f"{self._unplanned} more lines are not chat completions, and were not planned.")
        for budget, under in self._under.items():
            if budget < self._largest:
                cost = f"{under.tokens} tokens"
                if total.tokens:
                    cost += f" ({under.tokens / total.tokens:.0%})"
                lines.append(f"With {BUDGET} {budget}: {cost}, and {under.failed} would fail.")
        return lines

    async def _plan(self, item: Item, file_cache: FileCache) -> str | None:
        limits = self._settings.limits
        if item.error:
            raise RequestError(item.error)
        if item.request and item.request["url"] != CHAT:
            self._unplanned += 1
            return None
        if self._planner.transcribes:
            probe = (await asyncio.to_thread(open_audio, asking.recording_of(item), _ANY_RATE, limits)).probe
            self._seconds += probe.samples / probe.rate
            self.total.items += 1
            return None
        if item.request:
            return await self._count(item, item.request["body"])
        async with file_cache.opened(item.sources) as files:
            await asyncio.to_thread(asking.check_files, item, files, limits)
            return await self._count(item, {"messages": asking.messages_for(item, self._task, files)})

    async def _count(self, item: Item, body: Json) -> str | None:
        plan = await self._planner.plan(item, body)
        media = sum(entry["tokens"] for entry in plan["media"])
        smaller = [plan if media <= budget else await self._within(item, body, budget) for budget in BUDGETS]
        for total, one in zip((self.total, *self._under.values()), (plan, *smaller), strict=True):
            total.add(one)
        self._largest = max(self._largest, media)
        if not plan["fits"]:
            return f"the prompt has {plan['prompt_tokens']} tokens, and the context is {plan['max_model_len']}"
        self._media += media
        return None

    async def _within(self, item: Item, body: Json, budget: int) -> Json | None:
        options = {**(self._settings.mm_processor_kwargs or {}), **(body.get("mm_processor_kwargs") or {})}
        try:
            return await self._planner.plan(item, {**body, "mm_processor_kwargs": {**options, BUDGET: budget}})
        except RequestError:
            return None
