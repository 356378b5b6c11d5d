"""Takes media out of chat messages, and leaves what the chat template should see."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.families.base import Layout
from mirada.prompt.items import MediaInput
from mirada.prompt.template import ChatTemplate, Message
from mirada.prompt.tokenizer import JOINER

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_DEPTH = 64
_MODALITY_OF_PART = {
    "image_url": "image",
    "image_pil": "image",
    "image": "image",
    "image_embeds": "image",
    "video_embeds": "video",
    "video_url": "video",
    "video": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}


class MessageReader:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        reserved = {*layout.placeholders.values(), *layout.media_tokens, *layout.markers}
        self._reserved = re.compile("|".join(map(re.escape, sorted(reserved))) or "(?!)")
        self._openings = tuple({token[:length] for token in reserved for length in range(1, len(token))})

    def read(self, messages: Any, template: ChatTemplate) -> tuple[list[Message], list[MediaInput]]:
        valid = isinstance(messages, list | tuple) and messages and all(isinstance(m, Mapping) for m in messages)
        check.that(valid, "messages", "a list of at least one dict with a role and content", messages)
        media: list[MediaInput] = []
        return [self._message(m, f"messages[{index}]", template, media) for index, m in enumerate(messages)], media

    def as_plain_text(self, value: Any, depth: int = 0) -> Any:
        """A copy in which no string can spell one of the model's media tokens, even joined to the next string."""
        if depth > MAX_DEPTH:
            raise RequestError(f"a message or template variable is nested more than {MAX_DEPTH} deep")
        if isinstance(value, str):
            text = self._reserved.sub(lambda match: match[0][0] + JOINER + match[0][1:], value)
            bare = text.rstrip()  # a template may trim what follows
            return bare + JOINER * bare.endswith(self._openings) + text[len(bare) :]
        if isinstance(value, Mapping):
            return {self.as_plain_text(key): self.as_plain_text(item, depth + 1) for key, item in value.items()}
        return [self.as_plain_text(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    def _message(self, message: Message, name: str, template: ChatTemplate, media: list[MediaInput]) -> Message:
        check.choice(f"{name}.role", message.get("role"), ROLES)
        rest = self.as_plain_text({key: v for key, v in message.items() if key != "content" and v is not None})
        if rest["role"] == "developer":  # OpenAI's newer name, which templates would drop or print
            rest["role"] = "system"
        content = "" if message.get("content") is None else message["content"]
        check.that(isinstance(content, str | list | tuple), f"{name}.content", "a string or a list of parts", content)
        given: Sequence[Any] = [content] if isinstance(content, str) else content or [""]
        parts = [self._part(part, f"{name}.content[{index}]", media) for index, part in enumerate(given)]
        if template.takes_parts and not (isinstance(content, str) and template.takes_strings):
            return {**rest, "content": parts}
        texts = [part["text"] if "text" in part else self._layout.placeholders[part["type"]] for part in parts]
        return {**rest, "content": "\n".join(texts)}

    def _part(self, part: Any, name: str, media: list[MediaInput]) -> dict[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": self.as_plain_text(part)}
        check.that(isinstance(part, Mapping), name, "a dict with a type", part)
        fields = {key: value for key, value in part.items() if value is not None}
        kind = fields.pop("type", None)
        check.choice(f"{name}.type", kind, ("text", *_MODALITY_OF_PART))
        if kind == "text":
            check.that(isinstance(fields.get("text"), str), f"{name}.text", "a string", fields.get("text"))
            return self._part(fields["text"], name, media)
        modality = _MODALITY_OF_PART[kind]
        require_modality(self._layout, modality, name)
        data = fields.pop(kind, None)
        if kind.endswith("_embeds"):
            data = data if data is None or isinstance(data, Mapping) else {kind: data}
        elif isinstance(data, Mapping):
            fields |= {key: value for key, value in data.items() if value is not None}
            data = None
        for key in ("url", "path"):
            data = fields.pop(key, None) if data is None else data
        uuid = fields.pop("uuid", None)
        if data is None and uuid is None:
            raise RequestError(f"{name} is of type {show(kind)} but has no {kind}", name)
        media.append(MediaInput(modality, data, name, fields, uuid))
        return self._layout.template_part(modality)


def require_modality(layout: Layout, modality: str, name: str) -> None:
    if modality not in layout.placeholders:
        takes = " and ".join(["text", *layout.placeholders])
        raise RequestError(f"{name}: this model takes no {modality}, only {takes}", name)
