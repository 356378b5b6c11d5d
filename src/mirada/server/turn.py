"""The assistant's turn in a conversation: from a chat's body to its thinking, text and tool calls as they come."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.outputs import CompletionOutput, Logprobs, RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.core.structured import StructuredOutputsParams
from mirada.core.utils.lazy import Mapped
from mirada.output import replies
from mirada.output.grammar.lark import as_lark, either
from mirada.output.replies import Piece, ReplyReader
from mirada.prompt.inputs import Chat
from mirada.prompt.text.tools import checked_tools
from mirada.server.context import RequestContext
from mirada.server.guards.media import guard_media
from mirada.server.service import Service
from mirada.server.wire.chat import ChatBody, NamedTool
from mirada.server.wire.chat_reply import TokenLogprob, TopLogprob
from mirada.server.wire.shared import finite, likeliest


@dataclass(frozen=True)
class AnswerDelta:
    """What one answer has gained."""

    answer: CompletionOutput
    pieces: list[Piece]
    first_token: int
    """The index of the first token that is new."""
    is_first: bool
    finish_reason: str | None


class _DeltaMaker:
    """Turns one answer's growing text into deltas."""

    def __init__(self, reader: ReplyReader, body: ChatBody) -> None:
        self._reader = reader
        self._body = body
        self._characters = 0
        self._tokens = 0
        self._has_called = False
        self._begun = False
        self._ended = False

    def next_delta(self, answer: CompletionOutput) -> AnswerDelta | None:
        if self._ended:
            return None
        pieces = self._reader.feed(answer.text[self._characters :])
        self._characters = len(answer.text)
        self._ended = answer.finished()
        if self._ended:
            pieces = [*pieces, *self._reader.finish()]
        pieces = [piece for piece in pieces if self._is_wanted(piece)]
        if self._begun and not pieces and not self._ended:
            return None
        if any(isinstance(piece, replies.Call) for piece in pieces):
            self._has_called = True
        finish_reason: str | None = answer.finish_reason
        if self._has_called and finish_reason == "stop" and answer.stop_reason is None:
            finish_reason = "tool_calls"
        delta = AnswerDelta(answer, pieces, self._tokens, not self._begun, finish_reason)
        self._tokens = len(answer.token_ids)
        self._begun = True
        return delta

    def _is_wanted(self, piece: Piece) -> bool:
        if isinstance(piece, replies.Call | replies.Arguments):
            return piece.index == 0 or self._body.parallel_tool_calls is not False
        return not isinstance(piece, replies.Reasoning) or self._body.include_reasoning is not False


class Turn:
    def __init__(self, service: Service, body: ChatBody) -> None:
        """Raises for what is wrong with the body, as far as that shows without the prompt."""
        self.model = service.name_for(body.model)
        self._service = service
        self._body = body
        service.require_chat(body.messages)
        guard_media(body.messages, service.engine.settings.enable_mm_embeds)
        self._callable = _callable_tools(body)
        self.params = self._sampling()

    @classmethod
    async def of(cls, service: Service, body: ChatBody) -> Self:
        """Makes one off the event loop, since the checks grow with the body."""
        return await asyncio.to_thread(cls, service, body)

    def reader(self, output: RequestOutput) -> ReplyReader:
        return self._service.engine.replies.reader(output.prompt or "", self._callable)

    @property
    def is_all_text(self) -> bool:
        """Whether an answer can have neither a thought nor a call."""
        return not self._callable and self._service.engine.replies.thinking is None

    async def plan(self) -> dict[str, Any]:
        return await self._service.requests.plan(self._chat())

    async def run(self, context: RequestContext) -> AsyncGenerator[tuple[RequestOutput, list[AnswerDelta]], None]:
        """Without `stream`, there is one item: the finished output."""
        body = self._body
        makers: list[_DeltaMaker] = []
        context.reserve(self.params.n)
        outputs = self._service.requests.generate(
            self._chat(), self.params, priority=body.priority or 0, stream=bool(body.stream)
        )
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                if not makers:
                    makers = [_DeltaMaker(self.reader(output), body) for _ in output.outputs]
                if output.finished:
                    context.note(output)
                deltas = (maker.next_delta(answer) for maker, answer in zip(makers, output.outputs, strict=True))
                yield output, [delta for delta in deltas if delta]

    def logprobs(self, answer: CompletionOutput, start: int = 0) -> Sequence[TokenLogprob] | None:
        """The logprobs of the tokens from `start` on. They are written out only as the reply is sent."""
        if answer.logprobs is None:
            return None

        def spelled(token: int, logprob: float) -> TopLogprob:
            data = self._service.engine.tokenizer.token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(data)}

        def reported(token: int, entries: Logprobs) -> TokenLogprob:
            top = [spelled(other, entries[other].logprob) for other in likeliest(entries, self.params.logprobs or 0)]
            return {**spelled(token, entries[token].logprob), "top_logprobs": top}

        return Mapped(reported, answer.token_ids[start:], answer.logprobs[start:])

    def _chat(self) -> Chat:
        body = self._body
        adapter = self._service.adapter_for(body.model)
        return Chat(messages=body.messages, lora_request=adapter, **body.options(), **body.given("cache_salt"))

    def _sampling(self) -> SamplingParams:
        body = self._body
        own: dict[str, Any] = {}
        if body.max_completion_tokens is not None:
            own["max_tokens"] = body.max_completion_tokens
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.logprobs:
            own["logprobs"] = body.top_logprobs or 0
        if grammar := self._call_grammar():
            own["structured_outputs"] = {"grammar": grammar}
        return body.sampling({"max_tokens": None, **self._service.engine.defaults.sampling}, **own)

    def _call_grammar(self) -> str | None:
        """A response format describes the text, so it leaves the model free to call a tool instead."""
        body = self._body
        calls = self._service.engine.replies.tools
        shape = self._body.constraint()
        parallel = body.parallel_tool_calls is not False and not isinstance(body.tool_choice, NamedTool)
        described = body.response_format and body.response_format.constraint()
        if body.tool_choice == "required" or isinstance(body.tool_choice, NamedTool):
            if shape is not None and not described:
                raise RequestError("tool_choice demands a call, so only response_format can go with it", "tool_choice")
            return calls.grammar(self._callable, parallel)
        if self._callable and described:
            return either(as_lark(StructuredOutputsParams(**described)), calls.grammar(self._callable, parallel))
        return self._service.engine.replies.strict_grammar(self._callable, parallel) if shape is None else None


def _callable_tools(body: ChatBody) -> Sequence[Mapping[str, Any]]:
    tools = checked_tools(body.tools)
    choice = body.tool_choice
    if isinstance(choice, NamedTool):
        tools = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
        if not tools:
            raise RequestError(f"tool_choice names {show(choice.function.name)}, which is not in tools", "tool_choice")
    if choice == "required" and not tools:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    return [] if choice == "none" else tools
