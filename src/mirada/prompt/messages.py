"""Takes media out of chat messages, and leaves what the chat template should see."""

import functools
from collections.abc import Mapping
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.families.base import Layout
from mirada.media.urls import is_web_url
from mirada.prompt.escaping import Escaper
from mirada.prompt.items import MediaInput
from mirada.prompt.plain import as_mapping, plain_data
from mirada.prompt.template import Message
from mirada.prompt.tools import CACHE_HINTS, past_calls

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_USUAL_ROLE = {"developer": "system", "function": "tool"}  # OpenAI's other names, which templates would drop or print
MAX_MESSAGES = 10_000
_READ_APART = ("content", "refusal", "tool_calls", "function_call")
_REASONING = ("reasoning", "reasoning_content")  # clients and templates each know one or the other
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
    def __init__(self, layout: Layout, escaper: Escaper) -> None:
        self._layout = layout
        self._escaper = escaper

    def take_apart(self, messages: Any, copies: Mapping[str, int]) -> tuple[list[Message], list[MediaInput]]:
        """A part that is named in `copies` has so many places."""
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
        message = as_mapping(message)
        check.that(isinstance(message, Mapping), name, "a dict with a role and content", message)
        check.choice(f"{name}.role", message.get("role"), ROLES)
        check.that(message.get("audio") is None, f"{name}.audio", "null", message.get("audio"))
        rest = {key: value for key, value in message.items() if key not in _READ_APART and value is not None}
        rest["role"] = _USUAL_ROLE.get(rest["role"], rest["role"])
        for key in ("refusal", *_REASONING):
            check.that(isinstance(message.get(key), str | None), f"{name}.{key}", "a string", message.get(key))
        if thought := next(filter(None, map(message.get, _REASONING)), None):
            rest |= dict.fromkeys(_REASONING, thought)
        if calls := past_calls(message, name):
            rest["tool_calls"] = calls
        content = "" if message.get("content") is None else message["content"]
        check.that(isinstance(content, str | list | tuple), f"{name}.content", "a string or a list of parts", content)
        if refusal := message.get("refusal"):
            content = [*([content] if isinstance(content, str) else content), refusal] if content else refusal
        read = self.as_plain_text(rest, name)
        if not content or isinstance(content, str):
            return {**read, "content": self._text(content or "", read["role"], f"{name}.content")}
        parts: list[dict[str, str]] = []
        for index, part in enumerate(content):
            place = f"{name}.content[{index}]"
            parts += [self._part(part, read["role"], place, media)] * copies.get(place, 1)
        return {**read, "content": parts}

    def _text(self, text: str, role: str, name: str) -> str:
        return str(plain_data(text, name, functools.partial(self._escaper.escape_content, role)))

    def _part(self, part: Any, role: str, name: str, media: list[MediaInput]) -> dict[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": self._text(part, role, name)}
        part = as_mapping(part)
        check.that(isinstance(part, Mapping), name, "a dict with a type", part)
        fields = {key: value for key, value in part.items() if value is not None}
        kind = fields.pop("type", None)
        check.choice(f"{name}.type", kind, PART_TYPES)
        if kind in ("text", "refusal"):
            check.that(isinstance(fields.get(kind), str), f"{name}.{kind}", "a string", fields.get(kind))
            return self._part(fields[kind], role, name, media)
        modality = _MODALITY_OF_PART[kind]
        require_modality(self._layout, modality, name)
        data = fields.pop(kind, None)
        if kind.endswith("_embeds"):
            data = data if data is None or isinstance(data, Mapping) else {kind: data}
        elif isinstance(data, Mapping):
            fields |= {key: value for key, value in data.items() if value is not None}
            data = None
        fields = {key: value for key, value in fields.items() if key not in CACHE_HINTS}
        if kind == "file":
            data = _file_of(fields, data, name)
        if kind == "input_audio":
            data = _inline(fields.pop("data", data), f"{name}.input_audio.data")
            fields.pop("format", None)  # the content says what it is
        for key in ("url", "path"):
            data = fields.pop(key, None) if data is None else data
        uuid = fields.pop("uuid", None)
        if data is None and uuid is None:
            raise RequestError(f"{name} is of type {show(kind)} but has no {kind}", name)
        sound = MediaInput("audio", fields.pop("audio"), "audio") if modality == "video" and "audio" in fields else None
        media.append(MediaInput(modality, data, name, fields, uuid, sound))
        return self._layout.template_part(modality)


def _file_of(fields: dict[str, Any], data: Any, name: str) -> Any:
    """Takes OpenAI's keys out of `fields`. The content says what the file is, whatever its name."""
    if "file_id" in fields:
        raise RequestError(f"{name}: file_id is not supported; send the file itself as file_data", name)
    fields.pop("filename", None)
    inline = _inline(fields.pop("file_data", None), f"{name}.file_data")
    given = [one for one in (data, inline, fields.pop("file_url", None)) if one is not None]
    check.that(len(given) < 2, name, "a part with only one of file, file_data and file_url", len(given))
    return next(iter(given), None)


def _inline(data: Any, name: str) -> str | None:
    """OpenAI's is bare base64, which may be empty beside a uuid. Other servers take a URL there too."""
    check.that(isinstance(data, str | None), name, "base64", data)
    if not data or is_web_url(data) or data[:5].lower() == "data:":
        return data or None
    return f"data:;base64,{data}"


def require_modality(layout: Layout, modality: str, name: str) -> None:
    if modality not in layout.placeholders:
        takes = " and ".join(["text", *layout.placeholders])
        raise RequestError(f"{name}: this model takes no {modality}, only {takes}", name)
