"""Recording which experts the tokens choose, under SGLang's names."""

from typing import cast

from starlette.responses import PlainTextResponse, Response
from typing_extensions import TypedDict

from mirada.server.call import Call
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


async def start(service: Service, call: Call) -> Response:
    """Starts to count the tokens that choose each expert."""
    await service.start_expert_distribution_record()
    return PlainTextResponse("Recording the experts' load.\n")


async def stop(service: Service, call: Call) -> Response:
    """Stops counting, and keeps the counts."""
    await service.stop_expert_distribution_record()
    return PlainTextResponse("Stopped recording the experts' load.\n")


async def dump(service: Service, call: Call) -> ExpertLoads:
    """Gives the counts, and clears them."""
    return cast(ExpertLoads, await service.dump_expert_distribution_record())


ROUTES = [
    Route(
        method, f"/{handler.__name__}_expert_distribution_record", handler, reply=reply, changes_state=method == "GET"
    )
    for handler, reply in ((start, str), (stop, str), (dump, ExpertLoads))
    for method in ("GET", "POST")
]
