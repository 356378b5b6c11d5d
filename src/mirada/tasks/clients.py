"""Keeps the names that one client of a server chooses apart from those of the others."""

import dataclasses
from contextvars import ContextVar
from dataclasses import dataclass

from mirada.prompt.inputs import Parsed

CLIENT: ContextVar[int | None] = ContextVar("client", default=None)
"""On whose behalf an asyncio task runs. The server sets it to the number of the request's API key."""


@dataclass(frozen=True)
class _ClientUuid:
    client: int
    uuid: str

    def __repr__(self) -> str:
        """A message quotes it as the client wrote it."""
        return repr(self.uuid)


def with_client_uuids(parsed: Parsed) -> Parsed:
    """The same prompt, with uuids for its media that equal no other client's."""
    client = CLIENT.get()
    if client is None:
        return parsed
    media = [
        item if item.uuid is None else dataclasses.replace(item, uuid=_ClientUuid(client, item.uuid))
        for item in parsed.media
    ]
    return dataclasses.replace(parsed, media=media)
