"""Keeps clients from making the engine read the server's files or fetch from its network."""

from collections.abc import Iterator
from typing import Any

from mirada.core.checks import show
from mirada.core.errors import RequestError

# Any other string in a media part counts as a source, so a spelling that the engine learns later is refused too.
_NOT_SOURCES = ("type", "text", "detail", "format", "uuid")


def require_data_urls(messages: Any) -> None:
    """Whatever else is wrong with the messages is left to the engine, which names it better."""
    for number, message in enumerate(messages if isinstance(messages, list) else ()):
        content = message.get("content") if isinstance(message, dict) else None
        for index, part in enumerate(content if isinstance(content, list) else [content]):
            if not isinstance(part, dict) or part.get("type") == "text":
                continue
            for source in _sources(part):
                if source[:5].lower() != "data:":
                    name = f"messages[{number}].content[{index}]"
                    wanted = "this server takes media only as data URLs (data:image/png;base64,...)"
                    raise RequestError(f"{name}: {wanted}, not {show(source)}", name)


def _sources(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _sources([item for key, item in value.items() if key not in _NOT_SOURCES])
    elif isinstance(value, list):
        for item in value:
            yield from _sources(item)
