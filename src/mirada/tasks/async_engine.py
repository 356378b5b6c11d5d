"""The engine for asyncio code that names its requests: `AsyncLLM` and the server."""

import contextlib
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, TypeVar

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.outputs import EmbeddingRequestOutput, RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.engine.embedding import EmbedTask
from mirada.engine.engine import Engine
from mirada.engine.generation import GenerateTask
from mirada.engine.request import EngineTask, OutputT, Request
from mirada.prompt.embedding import ToEmbed
from mirada.prompt.inputs import Parsed
from mirada.prompt.planned import PlannedPrompt
from mirada.tasks.async_request import AsyncRequest, Cancellation, with_parsed
from mirada.tasks.clients import CLIENT

T = TypeVar("T")

OutputStream = AsyncGenerator[RequestOutput, None]
"""Each output holds the whole answer so far, so a slow reader skips some and loses nothing.
Closing the stream, or cancelling its reader, aborts the request."""


class AsyncEngine:
    """A prompt is a string, a dict, a `Chat`, or `Parsed`. Each client has request ids of its own."""

    def __init__(self, engine: Engine, compact: bool = False) -> None:
        """See `Completion` for `compact`."""
        self._engine = engine
        self._compact = compact
        self._open_by_client: defaultdict[int | None, dict[str, AsyncRequest[Any]]] = defaultdict(dict)

    @property
    def open_requests(self) -> dict[str, AsyncRequest[Any]]:
        """The current client's unfinished requests, by id."""
        return self._open_by_client[CLIENT.get()]

    async def generate(
        self,
        prompt: Any,
        params: SamplingParams | None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        stream: bool = True,
    ) -> OutputStream:
        """Without `stream`, only the finished output is given."""
        self._engine.check_health()
        task = GenerateTask(self._engine, params, compact=self._compact)
        with self._opened(task, request_id, priority, stream) as request:
            await request.start(prompt)
            output = await request.outputs.take()
            while not output.finished:
                yield output
                output = await request.outputs.take()
        # The id is free again by the time that the reader sees the end.
        yield output

    async def embed(
        self, prompt: ToEmbed, task: EmbedTask, request_id: str | None = None, *, priority: int = 0
    ) -> EmbeddingRequestOutput:
        self._engine.check_health()
        with self._opened(task, request_id, priority, streamed=False) as request:
            await request.start(prompt)
            return await request.outputs.take()

    async def plan(self, prompt: Any) -> dict[str, Any]:
        """What the prompt would cost."""
        return await self._from_plan(prompt, PlannedPrompt.report)

    async def token_ids(self, prompt: Any) -> list[int]:
        """The prompt's tokens as they are billed, whether they fit the context or not."""
        return await self._from_plan(prompt, PlannedPrompt.token_ids)

    def submitted(self, request_id: str) -> Request[Any] | None:
        """The unfinished request of that id, once it has passed every check."""
        request = self.open_requests.get(request_id)
        return request.submitted if request else None

    def abort(self, request_id: str) -> None:
        """The request's stream ends with the finish reason "abort". An unknown id is ignored."""
        if request := self.open_requests.get(request_id):
            request.abort()

    def abort_all(self) -> None:
        """Aborts the current client's requests."""
        for request in self.open_requests.values():
            request.abort()

    @contextlib.contextmanager
    def _opened(
        self, task: EngineTask[OutputT], request_id: str | None, priority: int, streamed: bool
    ) -> Iterator[AsyncRequest[OutputT]]:
        request_id = request_id or uuid.uuid4().hex
        # The stream may be closed from another asyncio task, which has another client.
        open_requests = self.open_requests
        with AsyncRequest(self._engine, task, request_id, priority, streamed) as request:
            if request_id in open_requests:
                raise RequestError(f"request_id {show(request_id)} is already in use", "request_id")
            open_requests[request_id] = request
            try:
                yield request
            finally:
                del open_requests[request_id]

    async def _from_plan(self, prompt: Any, read: Callable[[PlannedPrompt], T]) -> T:
        with Cancellation(self._engine) as cancellation:

            def work(parsed: Parsed) -> T:
                return read(self._engine.prompts.plan_prompt(parsed, cancellation.check, planning=True))

            return await with_parsed(self._engine, prompt, work)
