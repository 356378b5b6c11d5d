"""Embeddings of texts and images."""

import asyncio
import base64
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from starlette.responses import Response

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.outputs import EmbeddingRequestOutput
from mirada.engine.embedding import EmbedTask
from mirada.prompt.embedding import ToEmbed
from mirada.prompt.inputs import Chat
from mirada.server.completions.jobs import listed_prompts, naming_prompt
from mirada.server.context import RequestContext
from mirada.server.guards.media import guard_media
from mirada.server.http.transport import json_response
from mirada.server.route import Route
from mirada.server.service import Service
from mirada.server.wire.embeddings import EmbeddingBody, EmbeddingItem, EmbeddingList
from mirada.server.wire.shared import longest

MAX_INPUTS = 2048  # OpenAI has the same limit.


async def embeddings(service: Service, context: RequestContext, body: EmbeddingBody) -> Response:
    """A vector for each text or image."""
    model = service.name_for(body.model)
    task = EmbedTask(service.engine.layout, model)
    layout = task.layout
    own = f"{layout.dimensions}, since this model's vectors cannot be shortened"
    check.that(body.dimensions in (None, layout.dimensions), "dimensions", own, body.dimensions)
    most = task.truncation(body.truncate_prompt_tokens, body.given("padding"))
    field, prompts = await asyncio.to_thread(_prompts, body, service.engine.settings.enable_mm_embeds)
    context.reserve(len(prompts))

    async def embed(index: int) -> EmbeddingRequestOutput:
        name = f"embd-{context.unique_id}-{index}"
        priority = body.priority or 0
        with naming_prompt(field, index, len(prompts)):
            prompt = ToEmbed(prompts[index], most, service.adapter_for(model))
            output = await service.requests.embed(prompt, task, name, priority=priority)
        context.note_embedding(output)
        return output

    tasks = [asyncio.create_task(embed(index)) for index in range(len(prompts))]
    try:
        outputs = await asyncio.gather(*tasks)
    finally:  # The first failure aborts the rest.
        for running in tasks:
            running.cancel()
        await asyncio.wait(tasks)
    return await asyncio.to_thread(lambda: json_response(_reply(context, model, outputs, body.encoding_format)))


def _prompts(body: EmbeddingBody, enable_mm_embeds: bool) -> tuple[str, list[Any]]:
    """Returns the field that has the prompts, and each prompt as the engine takes it."""
    fields = body.given("input", "messages")
    if len(fields) != 1:
        raise RequestError("the request must have either input or messages", "input")
    [(field, given)] = fields.items()
    options = body.given("mm_processor_kwargs", "cache_salt")
    check.that(field == "messages" or body.add_special_tokens is not False, "add_special_tokens", "true", False)
    if field == "input" and isinstance(given, list) and given and all(map(_is_item, given)):
        check.that(len(given) <= MAX_INPUTS, field, f"at most {MAX_INPUTS} items", len(given))
        return field, [_from_item(index, item) | options for index, item in enumerate(given)]
    several = isinstance(given, list) and given and isinstance(given[0], list)
    first = given[0] if several else given
    if field == "input" and not (isinstance(first, list) and first and isinstance(first[0], dict)):
        return field, [prompt | options for prompt in listed_prompts(field, given, MAX_INPUTS)[0]]
    conversations = given if several else [given]
    check.that(len(conversations) <= MAX_INPUTS, field, f"at most {MAX_INPUTS} conversations", len(conversations))
    for index, messages in enumerate(conversations):
        with naming_prompt(field, index, len(conversations)):
            guard_media(messages, enable_mm_embeds)
    return field, [Chat(messages=messages, **options) for messages in conversations]


def _is_item(entry: Any) -> bool:
    """Whether it is SGLang's form of one input."""
    return isinstance(entry, dict) and entry.keys() <= EmbeddingItem.__annotations__.keys()


def _from_item(index: int, item: dict[str, Any]) -> dict[str, Any]:
    """Only strings pass, so it holds no embeddings."""
    given = {key: value for key, value in item.items() if value is not None}
    for key, value in given.items():
        check.string(f"input[{index}].{key}", value)
    return {"prompt": given.pop("text", ""), "multi_modal_data": given}


def _reply(
    context: RequestContext, model: str, outputs: Sequence[EmbeddingRequestOutput], form: str | None
) -> EmbeddingList:
    tokens = sum(len(one.prompt_token_ids) for one in outputs)
    vectors = [one.outputs.embedding for one in outputs]
    media: list[Any] = [item for output in outputs for item in output.media]
    return {
        "id": f"embd-{context.id}",
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "data": [
            {"object": "embedding", "index": index, "embedding": _in_base64(vector) if form == "base64" else vector}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "media": media,
        "timings": longest(output.timings for output in outputs),
    }


def _in_base64(vector: list[float]) -> str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()


ROUTES = [Route("POST", "/v1/embeddings", embeddings, EmbeddingBody, EmbeddingList)]
