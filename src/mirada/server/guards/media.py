"""Keeps clients from sending embeddings or processed pixels to a server that was not told to take them."""

from collections.abc import Iterator
from typing import Any

from mirada.core.errors import RequestError
from mirada.families.parts.precomputed.fields import DATA_NAMES

_EMBEDDING_PARTS = ("image_embeds", "video_embeds", "audio_embeds")


def guard_media(messages: Any, enable_mm_embeds: bool) -> None:
    """Whatever else is wrong with the messages is left to the engine, which names it better."""
    for number, message in enumerate(messages if isinstance(messages, list) else ()):
        content = message.get("content") if isinstance(message, dict) else None
        for index, part in enumerate(content if isinstance(content, list) else [content]):
            if isinstance(part, dict) and part.get("type") != "text":
                _guard_part(part, f"messages[{number}].content[{index}]", enable_mm_embeds)


def _guard_part(part: dict[str, Any], name: str, enable_mm_embeds: bool) -> None:
    kind = part.get("type")
    if kind in _EMBEDDING_PARTS:
        if not enable_mm_embeds:
            raise RequestError(f"{name}: {kind} needs a server with enable_mm_embeds (--enable-mm-embeds)", name)
        part = {**part, str(kind): None}
    if key := next((key for key in _keys(part) if key in DATA_NAMES), None):
        wanted = f"a part of type {' or '.join(_EMBEDDING_PARTS)}, on a server with enable_mm_embeds"
        raise RequestError(f"{name}: {key} belongs in the data of {wanted}", name)


def _keys(value: Any) -> Iterator[str]:
    """The keys, at any depth, that have a value."""
    if isinstance(value, dict):
        yield from (key for key, item in value.items() if item is not None)
        yield from _keys(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item)
