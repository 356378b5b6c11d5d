"""Chat completions, and their plans."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from starlette.responses import Response

from mirada.core.outputs import RequestOutput
from mirada.families import replies
from mirada.server.call import Call
from mirada.server.errors import ErrorReply, with_error_event
from mirada.server.route import Route
from mirada.server.service import Service
from mirada.server.transport import EventStream, json_response
from mirada.server.turn import News, Turn
from mirada.server.wire.chat import ChatBody
from mirada.server.wire.chat_reply import ChatChoice, ChatCompletion, Plan, Said, ToolCall
from mirada.server.wire.sampling import StreamOptions
from mirada.server.wire.shared import media_and_timings, prompt_logprobs_of, usage_of


async def chat_completions(service: Service, call: Call, body: ChatBody) -> Response:
    """Answers a conversation."""
    reply = _Reply(await Turn.of(service, body), call, body)
    return EventStream(with_error_event(reply.chunks())) if body.stream else await reply.whole()


async def plan(service: Service, call: Call, body: ChatBody) -> dict[str, Any]:
    """What a chat completion would cost, without running the model."""
    turn = await Turn.of(service, body)
    call.reserve(1)
    return await turn.plan()


class _Reply:
    def __init__(self, turn: Turn, call: Call, body: ChatBody) -> None:
        self._turn, self._call, self._body, self._created = turn, call, body, int(time.time())
        self._not_only_text: set[int] = set()

    async def whole(self) -> Response:
        *_, (output, gained) = [item async for item in self._turn.run(self._call)]

        def reply() -> Response:
            return json_response(self._finished(self._completion(map(self._choice, gained)), output, with_usage=True))

        return await asyncio.to_thread(reply)  # many long answers take a while to write

    async def chunks(self) -> AsyncGenerator[list[ChatCompletion], None]:
        options = self._body.stream_options or StreamOptions()
        with_usage, continuous = bool(options.include_usage), options.continuous_usage_stats
        async with contextlib.aclosing(self._turn.run(self._call)) as progress:
            async for output, gained in progress:
                chunks = [self._completion([self._choice(news)]) for news in gained]  # many clients read one choice
                for chunk, news in zip(chunks, gained, strict=True):
                    if with_usage:
                        chunk["usage"] = usage_of([output]) if continuous else None
                    if news.opens and self._body.return_token_ids:
                        chunk["prompt_token_ids"] = output.prompt_token_ids
                if output.finished:
                    chunks += [self._completion([])] if with_usage else []
                    self._finished(chunks[-1], output, with_usage)
                yield chunks

    def _completion(self, choices: Iterable[ChatChoice]) -> ChatCompletion:
        return {
            "id": f"chatcmpl-{self._call.id}",
            "object": "chat.completion.chunk" if self._body.stream else "chat.completion",
            "created": self._created,
            "model": self._turn.model,
            "choices": list(choices),
        }

    def _finished(self, completion: ChatCompletion, output: RequestOutput, with_usage: bool) -> ChatCompletion:
        if with_usage:
            completion["usage"] = usage_of([output])
        if output.prompt_logprobs is not None:
            completion["prompt_logprobs"] = prompt_logprobs_of(output.prompt_logprobs)
        if self._body.return_token_ids and not self._body.stream:
            completion["prompt_token_ids"] = output.prompt_token_ids
        completion.update(media_and_timings(output))
        return completion

    def _choice(self, news: News) -> ChatChoice:
        logprobs = self._turn.logprobs(news.answer, news.first_token)
        choice: ChatChoice = {
            "index": news.answer.index,
            "logprobs": None if logprobs is None else {"content": logprobs},
            "finish_reason": news.finish_reason,
        }
        if self._body.stream:
            choice["delta"] = self._said(news)
        else:
            choice["message"] = self._said(news)
        if news.finish_reason:
            choice["stop_reason"] = news.answer.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = news.answer.token_ids[news.first_token :]
        return choice

    def _said(self, news: News) -> Said:
        said: Said = {"role": "assistant"} if news.opens else {}
        thought = "".join(piece.text for piece in news.pieces if isinstance(piece, replies.Reasoning))
        text = "".join(piece.text for piece in news.pieces if isinstance(piece, replies.Content))
        text = self._echoed() + text if news.opens else text
        if calls := _tool_calls(news.pieces, numbered=bool(self._body.stream)):
            said["tool_calls"] = calls
        if thought:
            said["reasoning"] = said["reasoning_content"] = thought
        if calls or thought:
            self._not_only_text.add(news.answer.index)
        # Clients join the pieces, so an empty one would turn a content of null into "".
        settled = news.finish_reason or self._turn.is_all_text
        if text or (settled and news.answer.index not in self._not_only_text):
            said["content"] = text
        elif news.opens:
            said["content"] = None
        return said

    def _echoed(self) -> str:
        if not (self._body.echo and self._body.continue_final_message):
            return ""
        content = self._body.messages[-1].get("content") or ""
        parts = [content] if isinstance(content, str) else content
        return "".join(part if isinstance(part, str) else part.get("text") or "" for part in parts)


def _tool_calls(pieces: Iterable[replies.Piece], numbered: bool) -> list[ToolCall]:
    calls: dict[int, ToolCall] = {}
    for piece in pieces:
        if isinstance(piece, replies.Call):
            name = f"call_{secrets.token_hex(12)}"
            calls[piece.index] = {"id": name, "type": "function", "function": {"name": piece.name, "arguments": ""}}
        elif isinstance(piece, replies.Arguments):
            calls.setdefault(piece.index, {"function": {"arguments": ""}})["function"]["arguments"] += piece.text
    return [{"index": index, **call} if numbered else call for index, call in calls.items()]


ROUTES = [
    Route("POST", "/v1/chat/completions", chat_completions, ChatBody, ChatCompletion, ChatCompletion | ErrorReply),
    Route("POST", "/v1/plan", plan, ChatBody, Plan),
]
