"""The assistant's turn in a conversation: from a chat's body to its thinking, text and tool calls as they come."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.lazy import Mapped
from mirada.core.outputs import CompletionOutput, Logprobs, RequestOutput
from mirada.core.sampling import MAX_LOGPROBS, SamplingParams
from mirada.core.structured import StructuredOutputsParams
from mirada.engine.lark import as_lark, either
from mirada.families import replies
from mirada.families.replies import Piece, ReplyReader
from mirada.prompt.tools import checked_tools
from mirada.server.call import Call
from mirada.server.media_guard import guard_media
from mirada.server.service import Service
from mirada.server.wire.chat import ChatBody, NamedTool
from mirada.server.wire.chat_reply import TokenLogprob, TopLogprob
from mirada.server.wire.shared import finite, likeliest


@dataclass(frozen=True)
class News:
    """What one answer has gained."""

    answer: CompletionOutput
    pieces: list[Piece]
    first_token: int
    """The index of the first token that is new."""
    opens: bool
    finish_reason: str | None


class _Follower:
    def __init__(self, reader: ReplyReader, body: ChatBody) -> None:
        self._reader, self._body = reader, body
        self._characters = self._tokens = self._calls = 0
        self._begun = self._ended = False

    def news(self, answer: CompletionOutput) -> News | None:
        if self._ended:
            return None
        pieces = self._reader.feed(answer.text[self._characters :])
        self._characters, self._ended = len(answer.text), answer.finished()
        pieces = [piece for piece in (*pieces, *(self._reader.finish() if self._ended else ())) if self._wanted(piece)]
        if self._begun and not pieces and not self._ended:
            return None
        self._calls += sum(isinstance(piece, replies.Call) for piece in pieces)
        called = self._calls and answer.finish_reason == "stop" and answer.stop_reason is None
        news = News(answer, pieces, self._tokens, not self._begun, "tool_calls" if called else answer.finish_reason)
        self._tokens, self._begun = len(answer.token_ids), True
        return news

    def _wanted(self, piece: Piece) -> bool:
        if isinstance(piece, replies.Call | replies.Arguments):
            return piece.index == 0 or self._body.parallel_tool_calls is not False
        return not isinstance(piece, replies.Reasoning) or self._body.include_reasoning is not False


class Turn:
    def __init__(self, service: Service, body: ChatBody) -> None:
        """Raises for what is wrong with the body, as far as that shows without the prompt."""
        self.model = service.name_for(body.model)
        self._service, self._body = service, body
        service.require_chat()
        guard_media(body.messages, service.settings.enable_mm_embeds)
        self._callable = _callable_tools(body)
        self.params = self._sampling()

    @classmethod
    async def of(cls, service: Service, body: ChatBody) -> Self:
        """Off the event loop, since the checks grow with the body."""
        return await asyncio.to_thread(cls, service, body)

    def reader(self, output: RequestOutput) -> ReplyReader:
        return self._service.replies.reader(output.prompt or "", self._callable)

    @property
    def is_all_text(self) -> bool:
        """Whether an answer can have neither a thought nor a call."""
        return not self._callable and self._service.replies.thinking is None

    async def plan(self) -> dict[str, Any]:
        return await self._service.plan(self._body.messages, **self._body.options(), **self._body.given("cache_salt"))

    async def run(self, call: Call) -> AsyncGenerator[tuple[RequestOutput, list[News]], None]:
        """Without `stream`, there is one item: the finished output."""
        body, followers = self._body, list[_Follower]()
        call.reserve(self.params.n)
        options = body.options() | body.given("cache_salt", "priority")
        outputs = self._service.chat(body.messages, self.params, stream=bool(body.stream), **options)
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                followers = followers or [_Follower(self.reader(output), body) for _ in output.outputs]
                if output.finished:
                    call.note(output)
                gained = (one.news(answer) for one, answer in zip(followers, output.outputs, strict=True))
                yield output, [news for news in gained if news]

    def logprobs(self, answer: CompletionOutput, start: int = 0) -> Sequence[TokenLogprob] | None:
        """Of the tokens from `start` on."""
        if answer.logprobs is None:
            return None

        def spelled(token: int, logprob: float) -> TopLogprob:
            data = self._service.get_tokenizer().token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(data)}

        def reported(token: int, entries: Logprobs) -> TokenLogprob:
            top = [spelled(other, entries[other].logprob) for other in likeliest(entries, self.params.logprobs or 0)]
            return {**spelled(token, entries[token].logprob), "top_logprobs": top}

        return Mapped(reported, answer.token_ids[start:], answer.logprobs[start:])

    def _sampling(self) -> SamplingParams:
        body, own = self._body, dict[str, Any]()
        if body.max_completion_tokens is not None:
            check.integer("max_completion_tokens", body.max_completion_tokens, 1)
            own["max_tokens"] = body.max_completion_tokens
        check.integer("top_logprobs", body.top_logprobs or 0, 0, MAX_LOGPROBS)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.logprobs:
            own["logprobs"] = body.top_logprobs or 0
        if grammar := self._call_grammar():
            own["structured_outputs"] = {"grammar": grammar}
        return body.sampling({"max_tokens": None, **self._service.sampling_defaults}, **own)

    def _call_grammar(self) -> str | None:
        """A response format describes the text, so it leaves the model free to call a tool instead."""
        body, calls, shape = self._body, self._service.replies.tools, self._body.constraint()
        parallel = body.parallel_tool_calls is not False and not isinstance(body.tool_choice, NamedTool)
        described = body.response_format and body.response_format.constraint()
        if body.tool_choice == "required" or isinstance(body.tool_choice, NamedTool):
            if shape is not None and not described:
                raise RequestError("tool_choice demands a call, so only response_format can go with it", "tool_choice")
            return calls.grammar(self._callable, parallel)
        if self._callable and described:
            return either(as_lark(StructuredOutputsParams(**described)), calls.grammar(self._callable, parallel))
        return self._service.replies.strict_grammar(self._callable, parallel) if shape is None else None


def _callable_tools(body: ChatBody) -> Sequence[Mapping[str, Any]]:
    tools, choice = checked_tools(body.tools), body.tool_choice
    if isinstance(choice, NamedTool):
        tools = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
        if not tools:
            raise RequestError(f"tool_choice names {show(choice.function.name)}, which is not in tools", "tool_choice")
    if choice == "required" and not tools:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    return [] if choice == "none" else tools
