"""The routes that generate nothing: models and caches."""

import asyncio
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from mirada.server.context import RequestContext
from mirada.server.route import Route
from mirada.server.service import Service


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: NotRequired[str]
    """The model that an adapter changes."""


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Success(TypedDict):
    success: bool


async def models(service: Service, context: RequestContext) -> ModelList:
    """The model, under each of its names, and its adapters."""
    names = [*service.names, *service.adapters]
    return {"object": "list", "data": [await one_model(service, context, name) for name in names]}


async def one_model(service: Service, context: RequestContext, model: str) -> ModelCard:
    """The model of this name."""
    name = service.name_for(model)
    card: ModelCard = {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "mirada",
        "max_model_len": service.engine.prompts.capacity.context,
    }
    if name in service.adapters:
        card["parent"] = service.names[0]
    return card


async def reset_prefix_cache(service: Service, context: RequestContext) -> Success:
    """Forgets the KV of earlier prompts."""
    await asyncio.to_thread(service.engine.reset_prefix_cache)
    return {"success": True}


async def reset_mm_cache(service: Service, context: RequestContext) -> Success:
    """Forgets the media seen so far, and its uuids."""
    await asyncio.to_thread(service.engine.reset_mm_cache)
    return {"success": True}


ROUTES = [
    Route("GET", "/v1/models", models, reply=ModelList),
    Route("GET", "/v1/models/{model:path}", one_model, reply=ModelCard),
    Route("POST", "/reset_prefix_cache", reset_prefix_cache, reply=Success),
    Route("POST", "/reset_mm_cache", reset_mm_cache, reply=Success),
]
