"""Answers from a server."""

import asyncio
import base64
import json
import mimetypes
from collections.abc import Sequence
from pathlib import Path

import httpx

from mirada.batch import asking
from mirada.batch.client import Client, body_of, refusal
from mirada.batch.flow import Memory
from mirada.batch.jsonl_manifest import CHAT
from mirada.batch.records import Item, JobError, Json, Row, Task
from mirada.core.checks import check_setting, show
from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.settings import Settings
from mirada.media.sources import content_of, read_source

SENT_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs")
COPIES = 4  # of a file that is being sent: as base64, as JSON and as bytes
_JSON = {"content-type": "application/json"}
_TRANSCRIPTIONS = "/v1/audio/transcriptions"


class RemoteAnswerer:
    def __init__(self, client: Client, task: Task, settings: Settings, width: int) -> None:
        self._client, self._task, self._limits, self.width = client, task, settings.limits, width
        self._options = asking.given({name: getattr(settings, name) for name in SENT_SETTINGS})
        self._memory = Memory()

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
        messages = await asyncio.to_thread(asking.messages_for, item, self._task, self._limits)
        body = {"messages": messages, **asking.sampling_for(self._task)}
        if self._task.schema is not None:
            shape = {"name": "answer", "schema": self._task.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        async with asking.explaining(item, self._limits):
            reply = _accepted(await self._send(CHAT, body, messages[-1]["content"]))
        row = _row(reply)
        if row.finish_reason is None:
            raise RequestError(f"the server's reply has no answer: {show(reply)}")
        row.text, row.warnings = row.text or "", asking.warnings_for(item, reply.get("media") or [])
        return row

    async def plan(self, item: Item, body: Json) -> Json:
        if not self._plans:
            raise JobError(f"--dry-run needs /v1/plan, which {self._client.name} lacks; plan with --model alone")
        return _accepted(await self._send("/v1/plan", body, () if item.request else body["messages"][-1]["content"]))

    async def _send(self, route: str, body: Json, parts: Sequence[Json] = ()) -> httpx.Response:
        """`parts` are the last message's, if they hold files. Those are read only once there is memory for them."""

        def encode() -> bytes:
            fields = {**self._options, **body, "model": self.model}
            if parts:
                content = [_on_the_wire(part, self._limits) for part in parts]
                fields["messages"] = [*body["messages"][:-1], {"role": "user", "content": content}]
            return json.dumps(fields).encode()

        size = sum(asking.size_of(part[part["type"]]) for part in parts if part["type"] != "text")
        async with self._memory.holding(COPIES * size):
            return await self._client.post(route, content=await asyncio.to_thread(encode), headers=_JSON)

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
        content = await asyncio.to_thread(content_of, asking.recording_of(item), self._limits)
        form = {"model": self.model, **asking.transcription_options(item, self._task)}
        form = {name.replace("max_tokens", "max_completion_tokens"): str(value) for name, value in form.items()}
        async with self._memory.holding(asking.size_of(content)):
            file = Path(item.files[0]).name, await asyncio.to_thread(read_source, content, self._limits)
            reply = _accepted(await self._client.post(_TRANSCRIPTIONS, data=form, files={"file": file}))
        rest = {"warnings": reply.get("warnings", []), "timings": reply.get("timings")}
        return Row(text=reply["text"], finish_reason="stop", usage={"seconds": reply["usage"]["seconds"]}, **rest)


def _on_the_wire(part: Json, limits: Limits) -> Json:
    """The server may be another machine, so the file itself is sent."""
    if (kind := part["type"]) == "text":
        return part
    named = mimetypes.guess_type(part[kind])[0] if isinstance(part[kind], Path) else None
    data = base64.b64encode(read_source(part[kind], limits)).decode()
    url = f"data:{named or 'application/octet-stream'};base64,{data}"
    return (
        {**part, kind: {"file_data": url}} if kind == "file" else {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
    )


def _accepted(response: httpx.Response) -> Json:
    body = body_of(response)
    if not response.is_success:
        error = body.get("error")
        raise RequestError(refusal(response), error.get("param") if isinstance(error, dict) else None)
    return body


def _row(reply: Json) -> Row:
    """From the first choice, where there is one."""
    choice = (reply.get("choices") or [{}])[0]
    message, used = choice.get("message") or {}, reply.get("usage")
    return Row(
        text=message.get("content", choice.get("text")),
        reasoning=message.get("reasoning") or message.get("reasoning_content"),
        finish_reason=choice.get("finish_reason"),
        error=asking.failure(choice.get("finish_reason"), choice.get("stop_reason")),
        usage=used and {name: used.get(name, 0) for name in ("prompt_tokens", "completion_tokens", "total_tokens")},
        timings=reply.get("timings"),
    )
