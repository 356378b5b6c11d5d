"""What the playground has to know about the model."""

from typing import Literal

from typing_extensions import TypedDict

from mirada.server.body import MAX_BODY_BYTES
from mirada.server.call import Call
from mirada.server.route import Route
from mirada.server.service import Service


class Abilities(TypedDict):
    name: str
    task: Literal["chat", "transcribe", "embed"]
    takes: list[str]
    max_body_bytes: int


async def abilities(service: Service, call: Call) -> Abilities:
    """What the model does and the media that it takes, for the playground."""
    layout = service.layout
    return {
        "name": service.names[0],
        "task": "embed" if layout.embeds else "transcribe" if layout.speech else "chat",
        "takes": list(layout.placeholders),
        "max_body_bytes": min(MAX_BODY_BYTES, service.server.max_queued_bytes),
    }


ROUTES = [Route("GET", "/playground/model", abilities, reply=Abilities)]
