"""Answers from a server."""

import asyncio
import base64
import io
import json
import mimetypes
from collections.abc import Sequence
from pathlib import Path

import httpx

from mirada.batch import asking
from mirada.batch.file_cache import FileCache, size_of
from mirada.batch.flow import MemoryBudget
from mirada.batch.inputs.jsonl_manifest import CHAT
from mirada.batch.models.client import ApiClient, body_of, refusal
from mirada.batch.records import Item, JobError, Json, Row, Task
from mirada.core.checks import check_setting, show
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.media.document.item import DEFAULT_DPI, Document
from mirada.media.fetch.sources import content_of, read_source
from mirada.media.image.item import ignore_warning
from mirada.media.image.levels import Warn
from mirada.prompt.media.options import document_options

SENT_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs")
COPIES = 4  # A file that is being sent is also held as base64, as JSON and as bytes.
LOOP_CHECK = "repetition_detection"
_JSON = {"content-type": "application/json"}
_TRANSCRIPTIONS = "/v1/audio/transcriptions"
_TRANSLATIONS = "/v1/audio/translations"


class RemoteAnswerer:
    def __init__(
        self, client: ApiClient, task: Task, settings: Settings, max_in_flight: int, file_cache: FileCache
    ) -> None:
        self._client = client
        self._task = task
        self._limits = settings.limits
        self.max_in_flight = max_in_flight
        self._options = asking.without_none({name: getattr(settings, name) for name in SENT_SETTINGS})
        self._memory = MemoryBudget()
        self._file_cache = file_cache
        self._dpi = document_options((settings.media_io_kwargs or {}).get("file")).get("dpi", DEFAULT_DPI)
        self._takes_loop_check = True

    async def connect(self, model: str | None) -> None:
        """Without a model, takes the first that the server lists."""
        models = await self._client.models()
        check_setting.choice("--model", model or models[0], models)
        self.model = model or models[0]
        probe = await self._client.post("/v1/plan", json={"messages": [{"role": "user", "content": "Hello"}]})
        self.transcribes = probe.is_error and _TRANSCRIPTIONS in refusal(probe)
        self._plans = probe.status_code not in (404, 405)
        asking.check_task(self._task, self.transcribes)

    async def answer(self, item: Item) -> Row:
        if item.request:
            return await self._passed_on(item.request["url"], item.request["body"])
        if self.transcribes:
            return await self._transcribed(item)
        body = asking.without_none(asking.sampling_for(self._task))
        if self._task.schema is not None:
            shape = {"name": "answer", "schema": self._task.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        async with self._file_cache.opened(item.sources) as files, asking.explaining(item, files, self._limits):
            body["messages"] = asking.messages_for(item, self._task, files)
            found: list[str] = []
            reply = _accepted(await self._chat(body, found.append))
        row = _row(reply)
        if row.finish_reason is None:
            raise RequestError(f"the server's reply has no answer: {show(reply)}")
        row.text = row.text or ""
        row.warnings = asking.warnings_for(item, reply.get("media") or [])
        row.warnings += dict.fromkeys(found)
        return row

    async def plan(self, item: Item, body: Json) -> Json:
        if not self._plans:
            raise JobError(f"--dry-run needs /v1/plan, which {self._client.name} lacks; plan with --model alone")
        return _accepted(await self._send("/v1/plan", body, () if item.request else body["messages"][-1]["content"]))

    async def _chat(self, body: Json, warn: Warn) -> httpx.Response:
        """The check for loops is no field of OpenAI's, so a server that refuses it is asked without."""
        parts = body["messages"][-1]["content"]
        if self._takes_loop_check:
            response = await self._send(CHAT, body, parts, warn)
            if response.is_success or LOOP_CHECK not in response.text or LOOP_CHECK in (self._task.sampling or ()):
                return response
        response = await self._send(CHAT, {name: body[name] for name in body if name != LOOP_CHECK}, parts, warn)
        if response.is_success:  # Otherwise the refusal had another cause, and only quoted the request.
            self._takes_loop_check = False
        return response

    async def _send(
        self, route: str, body: Json, parts: Sequence[Json] = (), warn: Warn = ignore_warning
    ) -> httpx.Response:
        """`parts` are the last message's, if they hold files. Those are read only once there is memory for them."""

        def encode() -> bytes:
            fields = {**self._options, **body, "model": self.model}
            if parts:
                content = [self._on_the_wire(part, warn) for part in parts]
                fields["messages"] = [*body["messages"][:-1], {"role": "user", "content": content}]
            return json.dumps(fields).encode()

        async with self._memory.holding(COPIES * sum(map(self._size_of, parts))):
            return await self._client.post(route, content=await asyncio.to_thread(encode), headers=_JSON)

    def _size_of(self, part: Json) -> int:
        if part["type"] == "text":
            return 0
        if part["type"] == "file" and self._task.per_page:
            document: Document = part["file"]
            width, height = document.probe().size(part["pages"], part.get("dpi", self._dpi))
            self._limits.check("pixels", width * height, f"page {part['pages']} is {width}x{height}")
            return 3 * width * height
        return size_of(part[part["type"]])

    def _on_the_wire(self, part: Json, warn: Warn) -> Json:
        """The server may be another machine, so the file itself is sent. For a row about one page, that page is."""
        kind = part["type"]
        if kind == "text":
            return part
        content = part[kind]
        if kind == "file" and self._task.per_page:
            page = _drawn(content, part["pages"], part.get("dpi", self._dpi), warn)
            return {"type": "image_url", "image_url": {"url": _data_url(page, "image/png")}}
        if kind == "file":
            media_type = "application/pdf" if content.probe().is_pdf else "image/tiff"
            return {**part, kind: {"file_data": _data_url(content.data, media_type)}}
        named = mimetypes.guess_type(content)[0] if isinstance(content, Path) else None
        url = _data_url(read_source(content, self._limits), named or "application/octet-stream")
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}

    async def _passed_on(self, route: str, body: Json) -> Row:
        response = await self._send(route, body)
        reply = body_of(response)
        row = _row(reply) if response.is_success and reply else Row(error=refusal(response))
        row.warnings = [warning for entry in reply.get("media") or () for warning in entry.get("warnings", ())]
        if body.get("model") not in (None, self.model):
            row.warnings.append(f"the line asks for the model {show(body['model'])}, and {show(self.model)} was asked")
        name = response.headers.get("x-request-id", "")
        row.response = {"status_code": response.status_code, "request_id": name, "body": reply}
        return row

    async def _transcribed(self, item: Item) -> Row:
        content = await self._file_cache.in_thread(
            lambda: content_of(asking.recording_of(item), self._limits), item.sources
        )
        route = _TRANSLATIONS if self._task.translate else _TRANSCRIPTIONS
        form = {
            "model": self.model,
            "response_format": "verbose_json",
            **asking.transcription_options(item, self._task),
        }
        form = {name.replace("max_tokens", "max_completion_tokens"): str(value) for name, value in form.items()}
        async with self._memory.holding(size_of(content)):
            file = Path(item.files[0]).name, await asyncio.to_thread(read_source, content, self._limits)
            reply = _accepted(await self._client.post(route, data=form, files={"file": file}))
        rest = {"warnings": reply.get("warnings", []), "timings": reply.get("timings")}
        rest["json"] = asking.timed_segments(reply["segments"])
        return Row(text=reply["text"], finish_reason="stop", usage={"seconds": reply["usage"]["seconds"]}, **rest)


def _drawn(document: Document, page: int, dpi: float, warn: Warn) -> bytes:
    """Draws the page as a PNG, which keeps every pixel."""
    probe = document.probe()
    for warning in (*probe.warnings, *probe.pages[page - 1].warnings):
        warn(warning)
    file = io.BytesIO()
    document.draw(probe, page, dpi, warn).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _accepted(response: httpx.Response) -> Json:
    body = body_of(response)
    if not response.is_success:
        error = body.get("error")
        raise RequestError(refusal(response), error.get("param") if isinstance(error, dict) else None)
    return body


def _why_incomplete(reply: Json) -> str | None:
    """A reply of the Responses API has no finish reason, but says so if it was cut."""
    if reply.get("status") != "incomplete":
        return None
    reason = (reply.get("incomplete_details") or {}).get("reason")
    return {None: "repetition", "content_filter": "content_filter"}.get(reason, "length")


def _row(reply: Json) -> Row:
    """Makes a row from the reply's first choice, where there is one."""
    choice = (reply.get("choices") or [{}])[0]
    message = choice.get("message") or {}
    used = reply.get("usage")
    return Row(
        text=message.get("content", choice.get("text")),
        reasoning=message.get("reasoning") or message.get("reasoning_content"),
        finish_reason=choice.get("finish_reason") or _why_incomplete(reply),
        error=asking.failure(choice.get("finish_reason"), choice.get("stop_reason")),
        usage=used and {name: used.get(name, 0) for name in ("prompt_tokens", "completion_tokens", "total_tokens")},
        timings=reply.get("timings"),
    )
