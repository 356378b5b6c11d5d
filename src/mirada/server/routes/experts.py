"""Recording which experts the tokens choose, under SGLang's names."""

import asyncio
from typing import cast

from starlette.responses import PlainTextResponse, Response
from typing_extensions import TypedDict

from mirada.server.context import RequestContext
from mirada.server.route import Route
from mirada.server.service import Service


class PoolLoad(TypedDict):
    layer: int
    pool: int
    tokens: list[int]


class ExpertLoads(TypedDict):
    format: str
    version: int
    model: str
    pools: list[PoolLoad]


async def start(service: Service, context: RequestContext) -> Response:
    """Starts to count the tokens that choose each expert."""
    await asyncio.to_thread(service.engine.count_experts, True)
    return PlainTextResponse("Recording the experts' load.\n")


async def stop(service: Service, context: RequestContext) -> Response:
    """Stops counting, and keeps the counts."""
    await asyncio.to_thread(service.engine.count_experts, False)
    return PlainTextResponse("Stopped recording the experts' load.\n")


async def dump(service: Service, context: RequestContext) -> ExpertLoads:
    """Gives the counts, and clears them."""
    return cast(ExpertLoads, await asyncio.to_thread(service.engine.dump_expert_record))


ROUTES = [
    Route("GET", "/start_expert_distribution_record", start, reply=str, changes_state=True),
    Route("POST", "/start_expert_distribution_record", start, reply=str),
    Route("GET", "/stop_expert_distribution_record", stop, reply=str, changes_state=True),
    Route("POST", "/stop_expert_distribution_record", stop, reply=str),
    Route("GET", "/dump_expert_distribution_record", dump, reply=ExpertLoads, changes_state=True),
    Route("POST", "/dump_expert_distribution_record", dump, reply=ExpertLoads),
]
