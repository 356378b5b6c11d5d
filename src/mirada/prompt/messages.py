"""Takes media out of chat messages, and leaves what the chat template should see."""

import functools
from collections.abc import Mapping
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.families.base import Layout
from mirada.media.fetch.urls import is_data_url, is_web_url
from mirada.prompt.media.items import MediaInput
from mirada.prompt.media.options import present
from mirada.prompt.text.escaping import Escaper
from mirada.prompt.text.plain_data import as_mapping, plain_data
from mirada.prompt.text.template import Message
from mirada.prompt.text.tools import CACHE_HINTS, past_calls

MAX_MESSAGES = 10_000
ROLES = ("system", "developer", "user", "assistant", "tool", "function")

# Templates would drop or print OpenAI's other names for these roles.
_USUAL_ROLE = {"developer": "system", "function": "tool"}
_READ_SEPARATELY = ("content", "refusal", "tool_calls", "function_call")
_REASONING_KEYS = ("reasoning", "reasoning_content")  # Clients and templates each know one or the other.
_MODALITY_OF_PART = {
    "image_url": "image",
    "image_pil": "image",
    "image": "image",
    "file": "image",
    "image_embeds": "image",
    "video_embeds": "video",
    "video_url": "video",
    "video": "video",
    "audio_url": "audio",
    "input_audio": "audio",
    "audio": "audio",
    "audio_embeds": "audio",
}
PART_TYPES = ("text", "refusal", *_MODALITY_OF_PART)


class MessageReader:
    """In its methods, `name` says where a value stands in the request, as in `messages[0].content[1]`."""

    def __init__(self, layout: Layout, escaper: Escaper) -> None:
        self._layout = layout
        self._escaper = escaper

    def take_apart(self, messages: Any, copies: Mapping[str, int]) -> tuple[list[Message], list[MediaInput]]:
        """The messages for the template, and their media. A part that is named in `copies` stands so many times."""
        valid = isinstance(messages, list | tuple) and messages
        check.that(valid, "messages", "a list of at least one dict with a role and content", messages)
        check.that(len(messages) <= MAX_MESSAGES, "messages", f"at most {MAX_MESSAGES} in number", len(messages))
        media: list[MediaInput] = []
        read = [self._message(message, f"messages[{index}]", media, copies) for index, message in enumerate(messages)]
        return read, media

    def as_plain_text(self, value: Any, name: str) -> Any:
        """A copy in which no string can spell one of the tokens that frame turns and media."""
        return plain_data(value, name, self._escaper.escape)

    def _message(self, message: Any, name: str, media: list[MediaInput], copies: Mapping[str, int]) -> Message:
        """Appends the message's media to `media`."""
        message = as_mapping(message)
        fields = _fields_besides_content(message, name)
        content = _content_of(message, name)
        fields = self.as_plain_text(fields, name)
        role = fields["role"]
        if isinstance(content, str):
            return {**fields, "content": self._text(content, role, f"{name}.content")}
        parts: list[dict[str, str]] = []
        for index, part in enumerate(content):
            part_name = f"{name}.content[{index}]"
            parts += [self._part(part, role, part_name, media)] * copies.get(part_name, 1)
        return {**fields, "content": parts}

    def _text(self, text: str, role: str, name: str) -> str:
        return str(plain_data(text, name, functools.partial(self._escaper.escape_content, role)))

    def _part(self, part: Any, role: str, name: str, media: list[MediaInput]) -> dict[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": self._text(part, role, name)}
        part = as_mapping(part)
        check.that(isinstance(part, Mapping), name, "a dict with a type", part)
        fields = present(name, part)
        kind = fields.pop("type", None)
        check.choice(f"{name}.type", kind, PART_TYPES)
        if kind in ("text", "refusal"):
            check.that(isinstance(fields.get(kind), str), f"{name}.{kind}", "a string", fields.get(kind))
            return {"type": "text", "text": self._text(fields[kind], role, name)}
        modality = _MODALITY_OF_PART[kind]
        require_modality(self._layout, modality, name)
        media.append(_media_input(kind, fields, name))
        return self._layout.template_part(modality)


def require_modality(layout: Layout, modality: str, name: str) -> None:
    if modality not in layout.placeholders:
        takes = " and ".join(["text", *layout.placeholders])
        cause = f", since {layout.why_no_media}" if layout.why_no_media else ""
        raise RequestError(f"{name}: this model takes no {modality}, only {takes}{cause}", name)


def _fields_besides_content(message: Any, name: str) -> dict[str, Any]:
    """The role, the thought, the calls, and any key of the client's own, as templates expect them."""
    check.that(isinstance(message, Mapping), name, "a dict with a role and content", message)
    check.choice(f"{name}.role", message.get("role"), ROLES)
    check.that(message.get("audio") is None, f"{name}.audio", "null", message.get("audio"))
    for key in ("refusal", *_REASONING_KEYS):
        check.that(isinstance(message.get(key), str | None), f"{name}.{key}", "a string", message.get(key))
    fields = {key: value for key, value in message.items() if key not in _READ_SEPARATELY and value is not None}
    fields["role"] = _USUAL_ROLE.get(fields["role"], fields["role"])
    thought = message.get("reasoning") or message.get("reasoning_content")
    if thought:
        fields |= dict.fromkeys(_REASONING_KEYS, thought)
    calls = past_calls(message, name)
    if calls:
        fields["tool_calls"] = calls
    return fields


def _content_of(message: Mapping[str, Any], name: str) -> Any:
    """A string, or at least one part. A refusal counts as the last of the content."""
    content = message.get("content")
    check.that(
        isinstance(content, str | list | tuple | None), f"{name}.content", "a string or a list of parts", content
    )
    refusal = message.get("refusal")
    if not content:
        return refusal or ""
    if not refusal:
        return content
    return [content, refusal] if isinstance(content, str) else [*content, refusal]


def _media_input(kind: str, fields: dict[str, Any], name: str) -> MediaInput:
    """`fields` are those of a part of that `kind`. What is left of them in the end are the item's options."""
    data = fields.pop(kind, None)
    if kind.endswith("_embeds"):
        if data is not None and not isinstance(data, Mapping):
            data = {kind: data}
    elif isinstance(data, Mapping):
        # OpenAI nests the fields, as in {"image_url": {"url": ..., "detail": ...}}.
        fields |= present(name, data)
        data = None
    for hint in CACHE_HINTS:
        fields.pop(hint, None)
    if kind == "file":
        data = _take_file(fields, data, name)
    elif kind == "input_audio":
        data = _as_url(fields.pop("data", data), f"{name}.input_audio.data")
        fields.pop("format", None)  # The content says what it is.
    for key in ("url", "path"):
        if data is None:
            data = fields.pop(key, None)
    uuid = fields.pop("uuid", None)
    if data is None and uuid is None:
        raise RequestError(f"{name} is of type {show(kind)} but has no {kind}", name)
    modality = _MODALITY_OF_PART[kind]
    sound = None
    if modality == "video" and "audio" in fields:
        sound = MediaInput("audio", fields.pop("audio"), "audio")
    return MediaInput(modality, data, name, options=fields, uuid=uuid, sound=sound)


def _take_file(fields: dict[str, Any], data: Any, name: str) -> Any:
    """Takes OpenAI's keys out of `fields`. The content says what the file is, whatever its name."""
    if "file_id" in fields:
        raise RequestError(f"{name}: file_id is not supported; send the file itself as file_data", name)
    fields.pop("filename", None)
    inline = _as_url(fields.pop("file_data", None), f"{name}.file_data")
    given = [one for one in (data, inline, fields.pop("file_url", None)) if one is not None]
    check.that(len(given) < 2, name, "a part with only one of file, file_data and file_url", len(given))
    return given[0] if given else None


def _as_url(data: Any, name: str) -> str | None:
    """OpenAI takes bare base64 here, which may be empty beside a uuid. Other servers take a URL too."""
    check.that(isinstance(data, str | None), name, "base64", data)
    if not data:
        return None
    if is_web_url(data) or is_data_url(data):
        return str(data)
    return f"data:;base64,{data}"
