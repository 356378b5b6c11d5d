"""Live speech on a WebSocket. It is no `Route`, since OpenAPI cannot describe one."""

import asyncio
import base64
import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from starlette.websockets import WebSocket, WebSocketDisconnect

from mirada.core.checks import check_request as check
from mirada.core.errors import MiradaError, RequestError
from mirada.media.audio.mix import as_floats
from mirada.server.context import RequestContext
from mirada.server.errors import HttpError
from mirada.server.guards.access import key_number
from mirada.server.http.body import SMALL_BODY, parse_object
from mirada.server.service import Service
from mirada.server.wire.base import Body
from mirada.server.wire.realtime import CLIENT_EVENTS, AudioAppend, AudioCommit, SessionUpdate
from mirada.tasks.clients import CLIENT
from mirada.tasks.transcription.live.backlog import Backlog
from mirada.tasks.transcription.live.listener import Listener
from mirada.tasks.transcription.records import TranscriptionOptions

PATH = "/v1/realtime"
MAX_MESSAGE_BYTES = 1 << 20
STREAM_BYTES = 4 << 20
"""A stream's room in the queue: one message, the backlog and the longest utterance."""
IDLE_SECONDS = 60.0
MOST_CHARACTERS = 500_000
"""`transcription.done` repeats so much of the text, which is that of about nine hours."""
MOST_WARNINGS = 100

# These are the codes with which a WebSocket is closed.
POLICY_VIOLATION = 1008
SERVER_ERROR = 1011


async def realtime(service: Service, socket: WebSocket) -> None:
    """What raises before the socket is accepted is answered in HTTP, as on any route."""
    CLIENT.set(key_number(socket, service.server))
    context: RequestContext = socket.scope["context"]
    context.reserve(1)
    context.reserve_bytes(STREAM_BYTES)
    session = _Session(service, socket, context)
    await session.configure(SessionUpdate(type="session.update", model=socket.query_params.get("model")))
    await socket.accept()
    with contextlib.suppress(WebSocketDisconnect):
        await session.run()


class _Turn:
    """The sound up to a final commit, and its text."""

    def __init__(self, service: Service, options: TranscriptionOptions) -> None:
        self.warnings: list[str] = []
        self.listener = Listener(service.transcriber, options, self._warn)
        self.backlog = Backlog()
        self.text = ""
        self.writing: asyncio.Task[None] | None = None

    def extend(self, delta: str) -> None:
        if len(self.text) < MOST_CHARACTERS <= len(self.text) + len(delta):
            self.warnings.insert(0, f"the text has only the last {MOST_CHARACTERS} characters of the deltas")
        self.text = (self.text + delta)[-MOST_CHARACTERS:]

    def _warn(self, warning: str) -> None:
        if len(self.warnings) < MOST_WARNINGS:
            self.warnings.append(warning)
        else:
            self.warnings[-1] = "there are more warnings, which are left out"


class _Session:
    """One task reads the client's events, and another writes the text of the turn."""

    _turn: _Turn
    _options: TranscriptionOptions

    def __init__(self, service: Service, socket: WebSocket, context: RequestContext) -> None:
        self._service = service
        self._socket = socket
        self._context = context
        self._settings: dict[str, Any] = {}
        self._tasks = asyncio.TaskGroup()

    async def configure(self, update: SessionUpdate) -> None:
        """A refused update changes nothing."""
        settings = self._settings | update.given("model", "language", "prompt")
        adapter = self._service.adapter_for(settings.get("model"))
        options = TranscriptionOptions(
            language=settings.get("language"), prompt=settings.get("prompt"), lora_request=adapter
        )
        self._turn = await asyncio.to_thread(_Turn, self._service, options)
        self._options = options
        self._settings = settings

    async def run(self) -> None:
        await self._send("session.created", id=f"sess-{self._context.id}", created=int(time.time()))
        try:
            async with self._tasks:
                while True:
                    await self._take_event()
        except ExceptionGroup as failures:
            await self._close_for(failures.exceptions[0])
        finally:
            self._context.note_transcription(self._turn.listener.totals())

    async def _take_event(self) -> None:
        async with asyncio.timeout(IDLE_SECONDS):
            message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        text = message.get("text")
        try:
            is_small = len(text or "") <= SMALL_BODY
            await self._obey(_read_event(text) if is_small else await asyncio.to_thread(_read_event, text))
        except RequestError as error:
            code = error.code if isinstance(error, HttpError) else "invalid_event"
            await self._send("error", error=str(error), code=code)
        # Neither receiving nor sending waits while events are queued, and other clients need a turn.
        await asyncio.sleep(0)

    async def _obey(self, event: Body) -> None:
        match event:
            case SessionUpdate() if self._turn.writing:
                raise RequestError("session.update must come before the first sound, or after a final commit")
            case SessionUpdate():
                await self.configure(event)
            case AudioAppend():
                with _coded("invalid_audio"):
                    samples = as_floats(_read_pcm(event.audio))
                self._writing()
                await self._turn.backlog.add(samples)
            case AudioCommit(final=True):
                self._turn.backlog.end()
                await self._writing()
                await self._end_turn()

    def _writing(self) -> asyncio.Task[None]:
        turn = self._turn
        turn.writing = turn.writing or self._tasks.create_task(self._write(turn))
        return turn.writing

    async def _write(self, turn: _Turn) -> None:
        async with contextlib.aclosing(turn.backlog.texts(turn.listener)) as deltas:
            async for delta in deltas:
                turn.extend(delta)
                await self._send("transcription.delta", delta=delta)

    async def _end_turn(self) -> None:
        turn = self._turn
        self._turn = await asyncio.to_thread(_Turn, self._service, self._options)
        totals = turn.listener.totals()
        self._context.note_transcription(totals)
        usage = {"prompt_tokens": totals.num_prompt_tokens, "completion_tokens": totals.num_output_tokens}
        usage["total_tokens"] = sum(usage.values())
        await self._send("transcription.done", text=turn.text, usage=usage, warnings=turn.warnings)

    async def _close_for(self, failure: Exception) -> None:
        """Raises what the log should have."""
        if isinstance(failure, WebSocketDisconnect):
            return
        if isinstance(failure, TimeoutError):
            await self._send("error", error=f"no event came for {IDLE_SECONDS:g} seconds", code="idle_timeout")
            await self._socket.close(POLICY_VIOLATION)
            return
        cause = str(failure) if isinstance(failure, MiradaError) else "the server failed; its log has the cause"
        await self._send("error", error=cause, code="processing_error")
        await self._socket.close(SERVER_ERROR)
        if not isinstance(failure, MiradaError):
            raise failure

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(json.dumps({"type": kind, **fields}))


@contextlib.contextmanager
def _coded(code: str) -> Iterator[None]:
    """Gives a refusal vLLM's code for it."""
    try:
        yield
    except RequestError as error:
        raise HttpError(400, str(error), error.field, code) from None


def _read_event(text: str | None) -> Body:
    with _coded("invalid_json"):
        if text is None:
            raise RequestError("an event is JSON in a text message; send sound in input_audio_buffer.append")
        fields = parse_object(text, interruptible=len(text) > SMALL_BODY)
    with _coded("unknown_event"):
        check.choice("type", fields.get("type"), tuple(CLIENT_EVENTS))
    return CLIENT_EVENTS[fields["type"]].read(fields)


def _read_pcm(audio: str) -> np.ndarray[Any, np.dtype[np.int16]]:
    try:
        return np.frombuffer(base64.b64decode("".join(audio.split()), validate=True), "<i2")
    except ValueError:
        raise RequestError("audio must be base64 of whole 16-bit samples", "audio") from None
