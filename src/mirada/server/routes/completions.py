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
from mirada.server.call import Call
from mirada.server.completions.choice import ChoiceWriter
from mirada.server.completions.jobs import Job, listed_prompts, run_batch
from mirada.server.errors import ErrorReply, with_error_event
from mirada.server.route import Route
from mirada.server.service import RawPrompt, Service
from mirada.server.transport import EventStream, json_response
from mirada.server.wire.completions import CompletionBody, TextChoice, TextCompletion
from mirada.server.wire.shared import longest, usage_of


async def completions(service: Service, call: Call, body: CompletionBody) -> Response:
    """Continues one prompt or several, without a chat template."""
    reply = await asyncio.to_thread(_Reply, service, call, body)
    return EventStream(with_error_event(reply.chunks())) if body.stream else await reply.whole()


def _jobs(service: Service, call: Call, body: CompletionBody) -> list[Job]:
    given, own = body.given("max_tokens", "prompt_logprobs"), body.given("logprobs")
    scores_only = bool(body.echo) and is_int(given.get("max_tokens")) and given["max_tokens"] == 0
    if scores_only:
        own["max_tokens"] = 1
    if body.echo and body.logprobs is not None:
        check.integer("prompt_logprobs", asked := given.get("prompt_logprobs", 0), 0, MAX_LOGPROBS)
        own["prompt_logprobs"] = max(asked, body.logprobs)
    params = body.sampling({**service.sampling_defaults, "max_tokens": 16}, **own)
    check.that(body.best_of in (None, 1, params.n), "best_of", "1 or the same as n", body.best_of)
    prompts = [
        RawPrompt(fields | body.given("cache_salt"), add_special_tokens=body.add_special_tokens is not False)
        for fields in listed_prompts("prompt", body.prompt)[0]
    ]
    return [
        Job(f"cmpl-{call.unique_id}-{index}", prompt, params, body.priority or 0, scores_only)
        for index, prompt in enumerate(prompts)
    ]


class _Reply:
    def __init__(self, service: Service, call: Call, body: CompletionBody) -> None:
        self._model, self._call, self._body, self._created = service.name_for(body.model), call, body, int(time.time())
        self._jobs, self._tokenizer = _jobs(service, call, body), service.get_tokenizer()
        self._progress = run_batch(service, call, self._jobs, "prompt", bool(body.stream))
        self._outputs: dict[int, RequestOutput] = {}
        self._writers: dict[int, ChoiceWriter] = {}

    async def whole(self) -> Response:
        [outputs] = [news async for news in self._progress]
        return await asyncio.to_thread(
            lambda: json_response(self._finished(self._completion(self._choices(outputs)), with_usage=True))
        )

    async def chunks(self) -> AsyncGenerator[list[TextCompletion], None]:
        options = self._body.stream_options
        with_usage = bool(options and options.include_usage)
        async with contextlib.aclosing(self._progress) as progress:
            async for news in progress:
                opening = not news.keys() <= self._outputs.keys()  # which takes time in proportion to the prompt
                choices = await asyncio.to_thread(self._choices, news) if opening else self._choices(news)
                chunks = [self._completion([choice]) for choice in choices]
                if options and with_usage:
                    usage = usage_of(self._outputs.values()) if options.continuous_usage_stats else None
                    for chunk in chunks:
                        chunk["usage"] = usage
                if sum(output.finished for output in self._outputs.values()) == len(self._jobs):
                    chunks += [self._completion([])] if with_usage or not chunks else []
                    self._finished(chunks[-1], with_usage)
                yield chunks

    def _choices(self, news: Mapping[int, RequestOutput]) -> list[TextChoice]:
        self._outputs.update(news)
        params, pieces = self._jobs[0].params, []
        for prompt, output in news.items():
            for answer in output.outputs:
                if (index := prompt * params.n + answer.index) not in self._writers:
                    self._writers[index] = ChoiceWriter(index, self._body, self._tokenizer, params.skip_special_tokens)
                pieces.append(self._writers[index].piece(output, answer))
        return [piece for piece in pieces if piece]

    def _completion(self, choices: list[TextChoice]) -> TextCompletion:
        return {
            "id": f"cmpl-{self._call.id}",
            "object": "text_completion",
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _finished(self, completion: TextCompletion, with_usage: bool) -> TextCompletion:
        if with_usage:
            completion["usage"] = usage_of(self._outputs.values())
        completion["media"], completion["timings"] = [], longest(output.timings for output in self._outputs.values())
        return completion


ROUTES = [Route("POST", "/v1/completions", completions, CompletionBody, TextCompletion, TextCompletion | ErrorReply)]
