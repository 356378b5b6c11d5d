"""What the playground has to know about the model."""

from typing import Literal

from typing_extensions import TypedDict

from mirada.server.context import RequestContext
from mirada.server.http.body import MAX_BODY_BYTES
from mirada.server.route import Route
from mirada.server.service import Service

Task = Literal["chat", "transcribe", "embed"]


class PlaygroundModel(TypedDict):
    name: str
    task: Task
    takes: list[str]
    max_body_bytes: int


async def playground_model(service: Service, context: RequestContext) -> PlaygroundModel:
    """What the model does and the media that it takes, for the playground."""
    layout = service.engine.layout
    task: Task = "chat"
    if layout.embeds:
        task = "embed"
    elif layout.speech:
        task = "transcribe"
    return {
        "name": service.names[0],
        "task": task,
        "takes": list(layout.placeholders),
        "max_body_bytes": min(MAX_BODY_BYTES, service.server.max_queued_bytes),
    }


ROUTES = [Route("GET", "/playground/model", playground_model, reply=PlaygroundModel)]
