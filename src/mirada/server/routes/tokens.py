"""vLLM's routes between text and tokens."""

import asyncio
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, SkipValidation
from starlette.responses import Response
from typing_extensions import TypedDict

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.prompt.inputs import Chat
from mirada.server.context import RequestContext
from mirada.server.guards.media import guard_media
from mirada.server.http.transport import json_response
from mirada.server.route import Route
from mirada.server.service import Service
from mirada.server.wire.base import Body
from mirada.server.wire.chat import Conversation, Message

MAX_CHARACTERS = 4_000_000


class TokenizeBody(Conversation):
    """Has either a prompt or messages."""

    model: str | None = None
    prompt: str | None = Field(None, max_length=MAX_CHARACTERS)
    messages: SkipValidation[list[Message] | None] = None  # type: ignore[assignment]
    add_special_tokens: bool | None = None
    """True by default for a prompt. A chat template writes its own."""
    return_token_strs: bool | None = None

    alternatives = ("prompt", "messages")
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = dict.fromkeys(("chat_template", "documents"), ())


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


async def tokenize(service: Service, context: RequestContext, body: TokenizeBody) -> Response:
    """The tokens of a prompt or a conversation, as they would be billed."""
    service.name_for(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("either prompt or messages is required, and not both", "prompt")
    context.reserve(1)
    tokenizer = service.engine.tokenizer
    if body.prompt is not None:
        check.that(not body.tools, "tools", "absent with a prompt, which has no place for them", body.tools)
        ids = await asyncio.to_thread(tokenizer.encode, body.prompt, body.add_special_tokens is not False)
    else:
        check.that(not body.add_special_tokens, "add_special_tokens", "false with messages", True)
        service.require_chat(body.messages)
        guard_media(body.messages, service.engine.settings.enable_mm_embeds)
        ids = await service.requests.token_ids(Chat(messages=body.messages, **body.options()))

    def reply() -> Response:
        spelled = [text or "" for text in tokenizer.convert_ids_to_tokens(ids)] if body.return_token_strs else None
        max_model_len = service.engine.prompts.capacity.context
        return json_response(Tokenized(count=len(ids), max_model_len=max_model_len, tokens=ids, token_strs=spelled))

    return await asyncio.to_thread(reply)


async def detokenize(service: Service, context: RequestContext, body: DetokenizeBody) -> Response:
    """The text of these tokens, special ones included."""
    service.name_for(body.model)
    context.reserve(1)

    def reply() -> Response:
        last_token = service.engine.layout.vocabulary_size - 1
        for index, token in enumerate(body.tokens):
            if not 0 <= token <= last_token:
                check.integer(f"tokens[{index}]", token, 0, last_token)
        return json_response(Detokenized(prompt=service.engine.tokenizer.decode(body.tokens)))

    return await asyncio.to_thread(reply)


ROUTES = [
    Route("POST", "/tokenize", tokenize, TokenizeBody, Tokenized),
    Route("POST", "/detokenize", detokenize, DetokenizeBody, Detokenized),
]
