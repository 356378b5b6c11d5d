"""Text completions."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Mapping

from starlette.responses import Response

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.outputs import RequestOutput
from mirada.core.sampling import MAX_LOGPROBS
from mirada.server.completions.choice import ChoiceWriter
from mirada.server.completions.jobs import PromptJob, listed_prompts, run_batch
from mirada.server.context import RequestContext
from mirada.server.errors import ErrorReply, with_error_event
from mirada.server.http.transport import EventStream, json_response
from mirada.server.route import Route
from mirada.server.service import RawPrompt, Service
from mirada.server.wire.completions import CompletionBody, TextChoice, TextCompletion
from mirada.server.wire.shared import longest, usage_of


async def completions(service: Service, context: RequestContext, body: CompletionBody) -> Response:
    """Continues one prompt or several, without a chat template."""
    reply = await asyncio.to_thread(_CompletionReplyWriter, service, context, body)
    return EventStream(with_error_event(reply.chunks())) if body.stream else await reply.whole()


def _jobs(service: Service, context: RequestContext, body: CompletionBody) -> list[PromptJob]:
    given = body.given("max_tokens", "prompt_logprobs")
    own = body.given("logprobs")
    scores_only = bool(body.echo) and is_int(given.get("max_tokens")) and given["max_tokens"] == 0
    if scores_only:
        own["max_tokens"] = 1
    if body.echo and body.logprobs is not None:
        asked = given.get("prompt_logprobs", 0)
        check.integer("prompt_logprobs", asked, 0, MAX_LOGPROBS)
        own["prompt_logprobs"] = max(asked, body.logprobs)
    params = body.sampling({**service.engine.defaults.sampling, "max_tokens": 16}, **own)
    check.that(body.best_of in (None, 1, params.n), "best_of", "1 or the same as n", body.best_of)
    shared = body.given("cache_salt") | {"lora_request": service.adapter_for(body.model)}
    prompts = [
        RawPrompt(fields | shared, add_special_tokens=body.add_special_tokens is not False)
        for fields in listed_prompts("prompt", body.prompt)[0]
    ]
    return [
        PromptJob(f"cmpl-{context.unique_id}-{index}", prompt, params, body.priority or 0, scores_only)
        for index, prompt in enumerate(prompts)
    ]


class _CompletionReplyWriter:
    def __init__(self, service: Service, context: RequestContext, body: CompletionBody) -> None:
        self._model = service.name_for(body.model)
        self._context = context
        self._body = body
        self._created = int(time.time())
        self._jobs = _jobs(service, context, body)
        self._tokenizer = service.engine.tokenizer
        self._progress = run_batch(service, context, self._jobs, "prompt", bool(body.stream))
        self._outputs: dict[int, RequestOutput] = {}
        self._writers: dict[int, ChoiceWriter] = {}

    async def whole(self) -> Response:
        [outputs] = [updated async for updated in self._progress]

        def reply() -> Response:
            return json_response(self._finished(self._completion(self._choices(outputs)), with_usage=True))

        return await asyncio.to_thread(reply)

    async def chunks(self) -> AsyncGenerator[list[TextCompletion], None]:
        options = self._body.stream_options
        with_usage = bool(options and options.include_usage)
        async with contextlib.aclosing(self._progress) as progress:
            async for updated in progress:
                # A prompt's first choice takes time in proportion to the prompt.
                opening = not updated.keys() <= self._outputs.keys()
                choices = await asyncio.to_thread(self._choices, updated) if opening else self._choices(updated)
                chunks = [self._completion([choice]) for choice in choices]
                if options and with_usage:
                    usage = usage_of(self._outputs.values()) if options.continuous_usage_stats else None
                    for chunk in chunks:
                        chunk["usage"] = usage
                if sum(output.finished for output in self._outputs.values()) == len(self._jobs):
                    if with_usage or not chunks:
                        chunks.append(self._completion([]))
                    self._finished(chunks[-1], with_usage)
                yield chunks

    def _choices(self, updated: Mapping[int, RequestOutput]) -> list[TextChoice]:
        self._outputs.update(updated)
        params = self._jobs[0].params
        pieces = []
        for prompt, output in updated.items():
            for answer in output.outputs:
                index = prompt * params.n + answer.index
                if index not in self._writers:
                    self._writers[index] = ChoiceWriter(index, self._body, self._tokenizer, params.skip_special_tokens)
                pieces.append(self._writers[index].piece(output, answer))
        return [piece for piece in pieces if piece]

    def _completion(self, choices: list[TextChoice]) -> TextCompletion:
        return {
            "id": f"cmpl-{self._context.id}",
            "object": "text_completion",
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _finished(self, completion: TextCompletion, with_usage: bool) -> TextCompletion:
        if with_usage:
            completion["usage"] = usage_of(self._outputs.values())
        completion["media"] = []
        completion["timings"] = longest(output.timings for output in self._outputs.values())
        return completion


ROUTES = [Route("POST", "/v1/completions", completions, CompletionBody, TextCompletion, TextCompletion | ErrorReply)]
