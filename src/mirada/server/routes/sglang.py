"""SGLang's own routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence

from starlette.responses import PlainTextResponse, Response

from mirada.core.outputs import CompletionOutput, Logprobs, RequestOutput
from mirada.core.utils.lazy import Mapped, chained
from mirada.server.completions.jobs import prompt_scores, run_batch
from mirada.server.completions.sglang import GenerateBatch, GenerateJob
from mirada.server.context import RequestContext
from mirada.server.errors import ErrorReply, with_error_event
from mirada.server.http.transport import EventStream, json_response
from mirada.server.route import Route
from mirada.server.service import Service
from mirada.server.wire.sglang import AbortBody, Finish, GenerateBody, Generated, MetaInfo, ModelInfo, Scored
from mirada.server.wire.shared import finite, likeliest, media_and_timings


async def generate(service: Service, context: RequestContext, body: GenerateBody) -> Response:
    """Continues one prompt or several, with media. Each event of a stream has the whole answer so far."""
    reply = await asyncio.to_thread(_GenerateReplyWriter, service, context, body)
    return EventStream(with_error_event(reply.events())) if body.stream else await reply.whole()


async def abort_request(service: Service, context: RequestContext, body: AbortBody) -> Response:
    """Ends the request with this rid, or all of this API key's requests on every route."""
    if body.abort_all:
        service.requests.abort_all()
    else:
        service.requests.abort(body.rid or "")
    return Response()


async def flush_cache(service: Service, context: RequestContext) -> Response:
    """Forgets the KV of earlier prompts."""
    await asyncio.to_thread(service.engine.reset_prefix_cache)
    return PlainTextResponse("Cache flushed.\n")


async def model_info(service: Service, context: RequestContext) -> ModelInfo:
    """The model, and the media that it takes."""
    return {
        "model_path": service.model,
        "tokenizer_path": str(service.engine.settings.tokenizer or service.model),
        "served_model_name": service.names[0],
        "is_generation": not service.engine.layout.embeds,
        "has_image_understanding": "image" in service.engine.layout.placeholders,
        "has_audio_understanding": "audio" in service.engine.layout.placeholders,
    }


class _GenerateReplyWriter:
    def __init__(self, service: Service, context: RequestContext, body: GenerateBody) -> None:
        self._body = body
        self._tokenizer = service.engine.tokenizer
        self._began = time.perf_counter()
        self._jobs = GenerateBatch(body, context.unique_id, service.engine.settings.enable_mm_embeds)
        self._progress = run_batch(service, context, self._jobs.all, self._jobs.field, bool(body.stream))
        self._sent: dict[int, tuple[int, bool]] = {}

    async def whole(self) -> Response:
        [outputs] = [updated async for updated in self._progress]
        answers = await asyncio.to_thread(list, self._changed(outputs))
        return await asyncio.to_thread(json_response, answers if self._jobs.listed else answers[0])

    async def events(self) -> AsyncGenerator[list[Generated], None]:
        async with contextlib.aclosing(self._progress) as progress:
            async for updated in progress:
                yield list(self._changed(updated))

    def _changed(self, updated: Mapping[int, RequestOutput]) -> Iterator[Generated]:
        for prompt, output in updated.items():
            for answer in output.outputs:
                index = prompt * self._jobs.n + answer.index
                state = (len(answer.token_ids), answer.finished())
                if self._sent.get(index, (0, False)) == state:
                    continue
                self._sent[index] = state
                meta_info = self._meta_info(self._jobs.all[prompt], output, answer)
                token_ids = list(answer.token_ids)
                generated: Generated = {"text": answer.text, "output_ids": token_ids, "meta_info": meta_info}
                if self._body.stream and self._jobs.listed:
                    generated["index"] = index
                if output.finished:
                    generated.update(media_and_timings(output))
                yield generated

    def _meta_info(self, job: GenerateJob, output: RequestOutput, answer: CompletionOutput) -> MetaInfo:
        info: MetaInfo = {
            "id": job.id,
            "finish_reason": _finish(answer),
            "prompt_tokens": len(output.prompt_token_ids),
            "completion_tokens": len(answer.token_ids),
            "cached_tokens": output.num_cached_tokens,
        }
        if answer.finished():
            info["e2e_latency"] = time.perf_counter() - self._began
        count = job.params.logprobs
        if count is None:
            return info
        start = len(output.prompt_token_ids) if job.scored_from is None else job.scored_from
        asked = output.prompt_token_ids[start:]
        scores = chained([None], prompt_scores(output)[start + 1 :]) if asked else []  # SGLang never scores the first.
        info["input_token_logprobs"] = Mapped(self._scored, asked, scores)
        info["output_token_logprobs"] = Mapped(self._scored, answer.token_ids, answer.logprobs or [])
        info["output_token_logprobs_length"] = len(answer.token_ids)
        if count:
            info["input_top_logprobs"] = self._top(scores, count)
            info["output_top_logprobs"] = self._top(answer.logprobs or [], count)
        return info

    def _scored(self, token: int, entries: Logprobs | None) -> Scored:
        text = (
            self._tokenizer.token_bytes(token).decode(errors="replace") if self._body.return_text_in_logprobs else None
        )
        return finite(entries[token].logprob) if entries else None, token, text

    def _top(self, positions: Sequence[Logprobs | None], count: int) -> Sequence[list[Scored] | None]:
        def top(entries: Logprobs | None) -> list[Scored] | None:
            return [self._scored(token, entries) for token in likeliest(entries, count)] if entries else None

        return Mapped(top, positions)


def _finish(answer: CompletionOutput) -> Finish | None:
    if answer.finish_reason == "stop":
        return {"type": "stop", "matched": answer.token_ids[-1] if answer.stop_reason is None else answer.stop_reason}
    if answer.finish_reason == "length":
        return {"type": "length", "length": len(answer.token_ids)}
    return {"type": "abort", "message": str(answer.stop_reason or "Aborted")} if answer.finished() else None


ROUTES = [
    Route("POST", "/generate", generate, GenerateBody, Generated | list[Generated], Generated | ErrorReply),
    Route("PUT", "/generate", generate, GenerateBody, Generated | list[Generated], Generated | ErrorReply),
    Route("POST", "/abort_request", abort_request, AbortBody),
    Route("GET", "/flush_cache", flush_cache, reply=str, changes_state=True),
    Route("POST", "/flush_cache", flush_cache, reply=str),
    Route("GET", "/model_info", model_info, reply=ModelInfo),
    Route("GET", "/get_model_info", model_info, reply=ModelInfo),
]
