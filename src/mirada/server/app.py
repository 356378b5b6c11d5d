"""The routes."""

import time
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from mirada.core.errors import MiradaError
from mirada.server.body import read_object
from mirada.server.chat_reply import ChatReply
from mirada.server.chat_request import ChatRequest, read_chat_request
from mirada.server.errors import error_response
from mirada.server.transport import EventStream, WhileConnected, json_response

if TYPE_CHECKING:
    from mirada.engine.async_llm import AsyncLLM


def create_app(engine: "AsyncLLM", model: str) -> FastAPI:
    """`model` is the name that clients ask for."""
    app = FastAPI(title="Mirada", openapi_url=None)
    for kind in (MiradaError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "mirada"}
    defaults = engine.get_default_sampling_params().clone(max_tokens=engine._defaults.sampling.get("max_tokens"))

    async def read(http: Request) -> ChatRequest:
        return read_chat_request(await read_object(http), model, defaults, engine.settings.enable_mm_embeds)

    @app.get("/health")
    async def health() -> Response:
        await engine.check_health()
        return Response()

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        request = await read(http)
        reply = ChatReply(request, model, engine.get_tokenizer())

        async def respond() -> Response:
            outputs = engine.chat(request.messages, request.params, reply.id, stream=request.stream, **request.options)
            return EventStream(reply.events(outputs)) if request.stream else json_response(await reply.whole(outputs))

        return WhileConnected(respond)

    @app.post("/v1/plan")
    async def plan(http: Request) -> Response:
        request = await read(http)
        options = {name: value for name, value in request.options.items() if name != "priority"}

        async def respond() -> Response:
            return json_response(await engine.plan(request.messages, **options))

        return WhileConnected(respond)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        return json_response({"success": await engine.reset_prefix_cache()})

    @app.post("/reset_mm_cache")
    async def reset_mm_cache() -> Response:
        await engine.reset_mm_cache()
        return json_response({"success": True})

    return app
