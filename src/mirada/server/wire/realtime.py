"""The events that a client sends to /v1/realtime. They are vLLM's."""

from typing import Literal

from mirada.server.wire.base import Body


class SessionUpdate(Body):
    type: Literal["session.update"]
    model: str | None = None
    language: str | None = None
    """The language that is spoken. By default it is detected."""
    prompt: str | None = None
    """Text whose style and spellings the transcript should follow."""

    ignored = ("event_id",)


class AudioAppend(Body):
    type: Literal["input_audio_buffer.append"]
    audio: str
    """Mono 16-bit little-endian samples at 16 kHz, in base64."""

    ignored = ("event_id",)


class AudioCommit(Body):
    type: Literal["input_audio_buffer.commit"]
    final: bool = False
    """Whether the sound has ended. vLLM needs a commit without it before it begins, and this server does not."""

    ignored = ("event_id",)


CLIENT_EVENTS: dict[str, type[Body]] = {
    "session.update": SessionUpdate,
    "input_audio_buffer.append": AudioAppend,
    "input_audio_buffer.commit": AudioCommit,
}
