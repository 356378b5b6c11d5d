"""Chat completions, and their plans."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from starlette.responses import Response

from mirada.core.outputs import RequestOutput
from mirada.output import replies
from mirada.server.context import RequestContext
from mirada.server.errors import ErrorReply, with_error_event
from mirada.server.http.transport import EventStream, json_response
from mirada.server.route import Route
from mirada.server.service import Service
from mirada.server.turn import AnswerDelta, Turn
from mirada.server.wire.chat import ChatBody
from mirada.server.wire.chat_reply import AssistantMessage, CalledFunction, ChatChoice, ChatCompletion, Plan, ToolCall
from mirada.server.wire.sampling import StreamOptions
from mirada.server.wire.shared import media_and_timings, prompt_logprobs_of, usage_of


async def chat_completions(service: Service, context: RequestContext, body: ChatBody) -> Response:
    """Answers a conversation."""
    reply = _ChatReplyWriter(await Turn.of(service, body), context, body)
    return EventStream(with_error_event(reply.chunks())) if body.stream else await reply.whole()


async def plan(service: Service, context: RequestContext, body: ChatBody) -> dict[str, Any]:
    """What a chat completion would cost, without running the model."""
    turn = await Turn.of(service, body)
    context.reserve(1)
    return await turn.plan()


class _ChatReplyWriter:
    def __init__(self, turn: Turn, context: RequestContext, body: ChatBody) -> None:
        self._turn = turn
        self._context = context
        self._body = body
        self._created = int(time.time())
        self._not_only_text: set[int] = set()

    async def whole(self) -> Response:
        [(output, deltas)] = [item async for item in self._turn.run(self._context)]

        def reply() -> Response:
            return json_response(self._finished(self._completion(map(self._choice, deltas)), output, with_usage=True))

        return await asyncio.to_thread(reply)  # Many long answers take a while to write.

    async def chunks(self) -> AsyncGenerator[list[ChatCompletion], None]:
        options = self._body.stream_options or StreamOptions()
        with_usage = bool(options.include_usage)
        continuous = options.continuous_usage_stats
        async with contextlib.aclosing(self._turn.run(self._context)) as progress:
            async for output, deltas in progress:
                # Many clients read only one choice of a chunk.
                chunks = [self._completion([self._choice(delta)]) for delta in deltas]
                for chunk, delta in zip(chunks, deltas, strict=True):
                    if with_usage:
                        chunk["usage"] = usage_of([output]) if continuous else None
                    if delta.is_first and self._body.return_token_ids:
                        chunk["prompt_token_ids"] = output.prompt_token_ids
                if output.finished:
                    if with_usage:
                        chunks.append(self._completion([]))
                    self._finished(chunks[-1], output, with_usage)
                yield chunks

    def _completion(self, choices: Iterable[ChatChoice]) -> ChatCompletion:
        return {
            "id": f"chatcmpl-{self._context.id}",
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

    def _choice(self, delta: AnswerDelta) -> ChatChoice:
        logprobs = self._turn.logprobs(delta.answer, delta.first_token)
        choice: ChatChoice = {
            "index": delta.answer.index,
            "logprobs": None if logprobs is None else {"content": logprobs},
            "finish_reason": delta.finish_reason,
        }
        if self._body.stream:
            choice["delta"] = self._message(delta)
        else:
            choice["message"] = self._message(delta)
        if delta.finish_reason:
            choice["stop_reason"] = delta.answer.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = delta.answer.token_ids[delta.first_token :]
        return choice

    def _message(self, delta: AnswerDelta) -> AssistantMessage:
        message: AssistantMessage = {"role": "assistant"} if delta.is_first else {}
        thought = "".join(piece.text for piece in delta.pieces if isinstance(piece, replies.Reasoning))
        text = "".join(piece.text for piece in delta.pieces if isinstance(piece, replies.Content))
        if delta.is_first:
            text = self._echoed() + text
        if calls := _tool_calls(delta.pieces, numbered=bool(self._body.stream)):
            message["tool_calls"] = calls
        if thought:
            message["reasoning"] = thought
            message["reasoning_content"] = thought
        if calls or thought:
            self._not_only_text.add(delta.answer.index)
        # Clients join the pieces, so an empty one would turn a content of null into "".
        settled = delta.finish_reason or self._turn.is_all_text
        if text or (settled and delta.answer.index not in self._not_only_text):
            message["content"] = text
        elif delta.is_first:
            message["content"] = None
        return message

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
            function: CalledFunction = {"name": piece.name, "arguments": ""}
            calls[piece.index] = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        elif isinstance(piece, replies.Arguments):
            tool_call = calls.setdefault(piece.index, {"function": {"arguments": ""}})
            tool_call["function"]["arguments"] += piece.text
    if numbered:
        return [{"index": index, **tool_call} for index, tool_call in calls.items()]
    return list(calls.values())


ROUTES = [
    Route("POST", "/v1/chat/completions", chat_completions, ChatBody, ChatCompletion, ChatCompletion | ErrorReply),
    Route("POST", "/v1/plan", plan, ChatBody, Plan),
]
