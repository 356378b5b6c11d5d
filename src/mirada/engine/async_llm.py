"""The asyncio interface: answers stream, and can be aborted."""

import asyncio
import os
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, TypeVar

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.outputs import CompletionOutput, EmbeddingRequestOutput, RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.engine.client import CLIENT, with_own_uuids
from mirada.engine.embedding import EMBED, as_embedding, embedding_layout, truncation
from mirada.engine.mailbox import Mailbox
from mirada.engine.pools import Waits
from mirada.engine.request import Request
from mirada.engine.transcription.transcriber import Transcriber, Transcriptions
from mirada.prompt.embedding import ToEmbed
from mirada.prompt.inputs import Chat, Parsed, as_request

T = TypeVar("T")
GoOn = Callable[[], None]

Stream = AsyncGenerator[RequestOutput, None]
"""Each output holds the whole answer so far, so a slow reader skips some and loses nothing.
Closing the stream, or cancelling its reader, aborts the request."""


class _Aborted(Exception):
    """Ends a request that is still being prepared."""


class AsyncLLM(Transcriber):
    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(model, **settings)
        self._open_by_client: defaultdict[int | None, dict[str, Mailbox]] = defaultdict(dict)

    @property
    def _open(self) -> dict[str, Mailbox]:
        """The current client's unfinished requests, by id."""
        return self._open_by_client[CLIENT.get()]

    def generate(
        self,
        prompt: str | Mapping[str, Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        stream: bool = True,
    ) -> Stream:
        """With `stream=False`, only the finished output is given."""
        return self._stream(prompt, sampling_params, request_id, priority, stream)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        stream: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> Stream:
        chat = Chat(
            messages=messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
            media_io_kwargs=media_io_kwargs,
            cache_salt=cache_salt,
        )
        return self._stream(chat, sampling_params, request_id, priority, stream)

    async def embed(
        self,
        prompt: str | Mapping[str, Any] | Sequence[int] | Chat,
        request_id: str | None = None,
        *,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> EmbeddingRequestOutput:
        """Of one text or one image. Calls that overlap are batched. Cancelling one aborts it."""
        layout = embedding_layout(self._layout, self._checkpoint.name)
        given = ToEmbed(prompt, truncation(layout, truncate_prompt_tokens, tokenization_kwargs))
        [output] = [output async for output in self._stream(given, EMBED, request_id, priority, streamed=False)]
        return as_embedding(output)

    def transcribe(self, audio: Any, *, stream: bool = True, **options: Any) -> Transcriptions:
        """As `LLM.transcribe`. The first output comes once the audio is read, and one more after each window.
        Closing the stream, or cancelling its reader, aborts the work."""
        return self._transcribe(audio, options, stream)

    async def plan(self, prompt: Any, **chat_options: Any) -> dict[str, Any]:
        """What a prompt, or a conversation with the options of `chat`, would cost."""
        request = as_request(prompt, chat_options)
        return await self._off_the_loop(
            request, lambda parsed, go_on: self._prompts.draft(parsed, go_on, planning=True).report()
        )

    async def abort(self, request_id: str) -> None:
        """The request's stream ends with the finish reason "abort". An unknown id is ignored."""
        if mailbox := self._open.get(request_id):
            mailbox.aborted = True
            if mailbox.request:
                self._loop.abort(mailbox.request)

    async def check_health(self) -> None:
        """Raises `EngineStoppedError` if the engine can answer no more."""
        self._loop.check_health()

    async def reset_prefix_cache(self) -> bool:
        return await asyncio.to_thread(self._reset_prefix_cache)

    async def reset_mm_cache(self) -> None:
        await asyncio.to_thread(self._reset_mm_cache)

    async def start_expert_distribution_record(self) -> None:
        await asyncio.to_thread(self._count_experts, True)

    async def stop_expert_distribution_record(self) -> None:
        await asyncio.to_thread(self._count_experts, False)

    async def dump_expert_distribution_record(self) -> dict[str, Any]:
        return await asyncio.to_thread(self._dump_experts)

    def _encoded(self, request_id: str) -> tuple[int, int] | None:
        """How many of a request's new units are done, and their number. None until its media is prepared."""
        if not ((mailbox := self._open.get(request_id)) and (request := mailbox.request)):
            return None
        new = {placement.unit.key for placement in request.prompt.placements if not placement.unit.encoded}
        return request.units_encoded.total(), len(new)

    async def _stream(
        self, given: Any, params: SamplingParams | None, request_id: str | None, priority: int, streamed: bool
    ) -> Stream:
        self._loop.check_health()
        checked, name = self._checked(params, priority), request_id or uuid.uuid4().hex
        unfinished = self._open  # The stream may be closed from another task, which has another client.
        if name in unfinished:
            raise RequestError(f"request_id {show(name)} is already in use", "request_id")
        mailbox = unfinished[name] = Mailbox()

        def prepare(parsed: Parsed, go_on: GoOn) -> Request:
            prompt = self._prompts.draft(parsed, go_on).finish()
            return self._request(prompt, parsed.timings, checked, grammar, mailbox.put, priority, name, streamed)

        try:
            compiling = self._compile(checked)
            grammar = await asyncio.wrap_future(compiling) if compiling else None
            request = mailbox.request = await self._off_the_loop(given, prepare, lambda: mailbox.aborted)
            self._loop.submit([request])
            if mailbox.aborted:
                self._loop.abort(request)
            while not (output := await mailbox.take()).finished:
                yield output
        except _Aborted:
            answers = [CompletionOutput(index, "", [], finish_reason="abort") for index in range(checked.n)]
            output = RequestOutput(name, None, [], None, answers, finished=True)
        finally:
            del unfinished[name]
            if mailbox.request:
                self._loop.abort(mailbox.request)
                mailbox.request = None  # the two refer to each other, and the request holds pixels
        yield output

    async def _off_the_loop(
        self, given: Any, work: Callable[[Parsed, GoOn], T], aborted: Callable[[], bool] = lambda: False
    ) -> T:
        """Text does not wait behind media, nor media behind a download or a PDF. The work ends if its caller leaves."""
        left = False

        def go_on() -> None:
            self._loop.check_health()
            if left or aborted():
                raise _Aborted

        try:
            parsed = given if isinstance(given, Parsed) else await asyncio.to_thread(self._prompts.parse, given)
            parsed = with_own_uuids(parsed)
            if not parsed.media:
                return await asyncio.to_thread(work, parsed, go_on)
            return await asyncio.wrap_future(self._in_pool(lambda: work(parsed, go_on), *Waits.of(parsed.media)))
        finally:
            left = True
