"""Runs one request from asyncio code, without ever blocking the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from mirada.core.checks import check_request as check
from mirada.engine.engine import Engine
from mirada.engine.pools import pool_for
from mirada.engine.request import EngineTask, OutputT, Request
from mirada.prompt.inputs import Parsed
from mirada.prompt.planned import PlannedPrompt
from mirada.tasks.clients import with_client_uuids
from mirada.tasks.mailbox import Mailbox

T = TypeVar("T")


class _PreparationAbortedError(Exception):
    """Ends the work on a prompt that nobody wants any more."""


class Cancellation:
    """Lets an event loop end work that it has handed to a thread. Leaving its `with` block cancels the work."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.cancelled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancelled = True

    def check(self) -> None:
        """The thread calls it between pieces of its work."""
        self._engine.check_health()
        if self.cancelled:
            raise _PreparationAbortedError


async def with_parsed(engine: Engine, prompt: Any, work: Callable[[Parsed], T]) -> T:
    """Parses a prompt, unless it is `Parsed` already, and runs `work` on it in a thread.

    Text does not wait behind media, nor media behind a download or a PDF.
    """
    parsed = prompt if isinstance(prompt, Parsed) else await asyncio.to_thread(engine.prompts.parse, prompt)
    parsed = with_client_uuids(parsed)
    if not parsed.media:
        return await asyncio.to_thread(work, parsed)
    return await asyncio.wrap_future(engine.run_in_pool(lambda: work(parsed), pool_for(parsed.media)))


class AsyncRequest(Generic[OutputT]):
    """Leaving its `with` block aborts the request, at whichever stage it is."""

    def __init__(
        self, engine: Engine, task: EngineTask[OutputT], request_id: str = "", priority: int = 0, streamed: bool = False
    ) -> None:
        check.integer("priority", priority)
        self._engine = engine
        self._task = task
        self._id = request_id
        self._priority = priority
        self._streamed = streamed
        self._cancellation = Cancellation(engine)
        self.outputs = Mailbox[OutputT]()
        self.submitted: Request[OutputT] | None = None
        """It is None until the prompt has passed every check."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()
        # The traceback of an error may keep this object for long, and the request holds pixels.
        self.submitted = None

    async def start(self, prompt: Any) -> None:
        """Prepares and submits it. The prompt is as a user gives it, or `Parsed`, or a `PlannedPrompt`."""
        compiling = self._task.compiling
        if compiling:
            await asyncio.wrap_future(compiling)
        try:
            if isinstance(prompt, PlannedPrompt):
                await asyncio.wrap_future(self._engine.run_in_pool(lambda: self._submit(prompt)))
            else:
                await with_parsed(self._engine, prompt, self._plan_and_submit)
        except _PreparationAbortedError:
            self.outputs.put(self._task.aborted_output(self._id))

    async def run(self, prompt: Any) -> OutputT:
        """Does it all, for a request that is not streamed."""
        with self:
            await self.start(prompt)
            return await self.outputs.take()

    def abort(self) -> None:
        self._cancellation.cancelled = True
        if self.submitted:
            self._engine.abort(self.submitted)

    def _plan_and_submit(self, parsed: Parsed) -> None:
        self._submit(self._engine.prompts.plan_prompt(parsed, self._cancellation.check))

    def _submit(self, planned: PlannedPrompt) -> None:
        request = self._engine.prepare(
            planned, self._task, self.outputs.put, self._id, priority=self._priority, streamed=self._streamed
        )
        self._cancellation.check()
        self._engine.submit([request])
        self.submitted = request
        # This is not the event loop's thread, so `abort` may have come too early to see the request.
        if self._cancellation.cancelled:
            self._engine.abort(request)
