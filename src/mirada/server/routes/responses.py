"""Responses, of which nothing is stored."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

from mirada.core.errors import MiradaError, RequestError
from mirada.core.outputs import RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.output.detokenizer import Detokenizer
from mirada.output.replies import Content
from mirada.server.context import RequestContext
from mirada.server.http.transport import EventStream
from mirada.server.responses.output import OutputItems
from mirada.server.responses.tokens import LogprobSorter, count_reasoning
from mirada.server.responses.translation import ChatTranslation
from mirada.server.route import Route
from mirada.server.service import Service
from mirada.server.turn import AnswerDelta, Turn
from mirada.server.wire.responses import ResponsesBody
from mirada.server.wire.responses_reply import Response, ResponseEvent, ResponseUsage
from mirada.server.wire.shared import media_and_timings


async def responses(service: Service, context: RequestContext, body: ResponsesBody) -> Response | EventStream:
    """Answers a conversation in the form of the Responses API. Nothing is stored."""
    events = _ResponseWriter(service, context, body).events()
    if body.stream:
        return EventStream(events, named=True)
    all_events = [event async for batch in events for event in batch]
    return all_events[-1]["response"]


class _ResponseWriter:
    def __init__(self, service: Service, context: RequestContext, body: ResponsesBody) -> None:
        self._service = service
        self._context = context
        self._body = body
        self._output = OutputItems()
        self._response = _empty_response(service, context, body)

    async def events(self) -> AsyncGenerator[list[ResponseEvent], None]:
        translation = ChatTranslation(self._body)
        begun = False
        try:
            turn = await Turn.of(self._service, await asyncio.to_thread(translation.chat))
            async with contextlib.aclosing(turn.run(self._context)) as progress:
                async for output, deltas in progress:
                    if not begun:
                        self._begin(turn, output)
                    for delta in deltas:
                        self._add(turn, delta)
                    if output.finished:
                        self._finish(output)
                    begun = True
                    yield self._output.take_events()
        except MiradaError as error:
            if isinstance(error, RequestError):
                translation.respell(error)
            if not begun:
                raise
            self._end(self._failed(self._response, str(error)))
            yield self._output.take_events()

    def _begin(self, turn: Turn, output: RequestOutput) -> None:
        service = self._service
        body = self._body
        self._output.emit("created", response=self._response)
        self._output.emit("in_progress", response=self._response)
        if body.wants_logprobs:
            detokenizer = Detokenizer(service.engine.tokenizer, turn.params.skip_special_tokens)
            self._output.logprobs = LogprobSorter(turn.reader(output), detokenizer, body.parallel_tool_calls)

    def _add(self, turn: Turn, delta: AnswerDelta) -> None:
        if self._output.logprobs:
            tokens = delta.answer.token_ids[delta.first_token :]
            self._output.logprobs.add(tokens, turn.logprobs(delta.answer) or [], delta.answer.finished())
        for piece in delta.pieces:
            self._output.add(piece)

    def _finish(self, output: RequestOutput) -> None:
        answer = output.outputs[0]
        response = self._response.copy()
        response.update({"usage": self._usage(output), "stop_reason": answer.stop_reason})
        response.update(media_and_timings(output))
        if answer.finish_reason == "stop":
            response["status"] = "completed"
        elif answer.finish_reason in ("length", "repetition"):
            response["status"] = "incomplete"
            response["incomplete_details"] = {
                "reason": "max_output_tokens" if answer.finish_reason == "length" else None
            }
        else:
            response = self._failed(response, str(answer.stop_reason or "the request was aborted"))
        if self._output.is_empty:  # Clients read output[0].
            self._output.add(Content(""))
        self._end(response)

    def _failed(self, response: Response, message: str) -> Response:
        return {**response, "status": "failed", "error": {"code": "server_error", "message": message}}

    def _end(self, response: Response) -> None:
        self._output.close("completed" if response["status"] == "completed" else "incomplete")
        self._output.emit(response["status"], response={**response, "output": self._output.items})

    def _usage(self, output: RequestOutput) -> ResponseUsage:
        service = self._service
        prompt = len(output.prompt_token_ids)
        tokens = output.outputs[0].token_ids
        thought = count_reasoning(service.engine.replies, service.engine.tokenizer, output.prompt or "", tokens)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(tokens),
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": prompt + len(tokens),
        }


def _empty_response(service: Service, context: RequestContext, body: ResponsesBody) -> Response:
    sampling = {**service.engine.defaults.sampling, **body.given("temperature", "top_p")}
    form = body.text.format
    schema = {"schema": form.json_schema, **form.given("name", "description", "strict")}
    return {
        "id": f"resp_{context.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": service.name_for(body.model),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "instructions": body.instructions,
        "metadata": body.metadata,
        "tools": [dict(tool) for tool in body.tools],
        "tool_choice": body.tool_choice if isinstance(body.tool_choice, str) else dict(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": {"type": form.type, **(schema if form.type == "json_schema" else {})}},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "temperature": sampling.get("temperature", SamplingParams.temperature),
        "top_p": sampling.get("top_p", SamplingParams.top_p),
        "top_logprobs": body.top_logprobs,
        "max_output_tokens": body.max_output_tokens,
        "previous_response_id": None,
        "store": False,
        "background": False,
        "truncation": "disabled",
    }


ROUTES = [Route("POST", "/v1/responses", responses, ResponsesBody, Response, ResponseEvent)]
