"""From what a user sends to a `Prompt`. Everything that can be refused without decoding pixels is refused first."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import MediaPlan
from mirada.core.prompt import Prompt
from mirada.families.base import Layout, PlacedItem
from mirada.media.image import ImageItem
from mirada.prompt.messages import MediaInput, MessageReader, require_modality
from mirada.prompt.placement import Slot, expand_ids, expand_text, place
from mirada.prompt.tokenizer import JOINER, Tokenizer

PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt")
MAX_CHARACTERS_PER_TOKEN = 128  # text longer than this many times the context is refused without tokenising it


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Any
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    cache_salt: str | None = None


@dataclass(frozen=True)
class Room:
    """In tokens."""

    context: int
    kv_cache: int

    def check(self, tokens: int, exact: bool = True) -> None:
        size = f"the prompt has {'' if exact else 'at least '}{tokens} tokens"
        if tokens >= self.context:
            raise RequestError(f"{size}, but the context (max_model_len) is {self.context}, answer included", "prompt")
        if tokens > self.kv_cache:
            raise RequestError(f"{size}, but the KV cache (kv_cache_memory_bytes) holds {self.kv_cache}", "prompt")


@dataclass(frozen=True)
class _Item:
    name: str
    source: ImageItem
    plan: MediaPlan


class PromptBuilder:
    """Safe to use from many threads."""

    def __init__(
        self,
        layout: Layout,
        tokenizer: Tokenizer,
        room: Room,
        options: Mapping[str, Any] | None,
        limits: Mapping[str, int] | None = None,
    ) -> None:
        self._layout, self._tokenizer, self._room, self._limits = layout, tokenizer, room, limits or {}
        self._options = _present("mm_processor_kwargs", options)
        self._reader = MessageReader(layout)
        self._media_ids = tokenizer.convert_tokens_to_ids(layout.media_tokens)
        if None in self._media_ids:
            raise CheckpointError(f"the tokenizer lacks the token {layout.media_tokens[self._media_ids.index(None)]}")

    def build(self, request: Any) -> Prompt:
        """From a `Chat`, a string, or a dict with some of PROMPT_KEYS."""
        if isinstance(request, Chat):
            return self._from_chat(request)
        check.that(isinstance(request, str | Mapping), "a prompt", "a string or a dict", request)
        fields = {"prompt": request} if isinstance(request, str) else _present("prompt", request)
        check.not_built("the prompt key", fields, ["multi_modal_uuids", "media_io_kwargs"])
        check.names("prompt key", fields, PROMPT_KEYS)
        items = self._open(self._listed_media(fields.get("multi_modal_data")), fields.get("mm_processor_kwargs"))
        text = fields.get("prompt")
        if "prompt_token_ids" in fields:
            ids, items = self._expand_ids(fields["prompt_token_ids"], items)
        else:
            check.that(isinstance(text, str), "prompt", "a string", text)
            ids, items = self._expand_text(str(text), items, add_special_tokens=True)
        return self._finish(ids, items, text, fields.get("cache_salt"))

    def _from_chat(self, chat: Chat) -> Prompt:
        template = self._tokenizer.template(chat.chat_template)
        messages, media = self._reader.read(chat.messages, template)
        variables = self._reader.as_plain_text(_present("chat_template_kwargs", chat.chat_template_kwargs))
        text = template.render(messages, chat.add_generation_prompt, chat.continue_final_message, variables)
        for modality, placeholder in self._layout.placeholders.items():
            if text.count(placeholder) < sum(item.modality == modality for item in media):
                raise RequestError(f"the chat template has no place for an {modality} in such a message", "messages")
        ids, items = self._expand_text(text, self._open(media, chat.mm_processor_kwargs), add_special_tokens=False)
        return self._finish(ids, items, text.replace(JOINER, ""), chat.cache_salt)

    def _listed_media(self, data: Any) -> list[MediaInput]:
        media = []
        for modality, items in _present("multi_modal_data", data).items():
            listed = items if isinstance(items, list | tuple) else [items]
            if listed:
                require_modality(self._layout, modality, "multi_modal_data")
            media += [MediaInput(modality, item, f"{modality}[{index}]") for index, item in enumerate(listed)]
        return media

    def _open(self, media: Sequence[MediaInput], options: Any) -> list[_Item]:
        for modality, limit in self._limits.items():
            if (count := sum(item.modality == modality for item in media)) > limit:
                raise RequestError(f"the prompt has {count} {modality}(s), but limit_mm_per_prompt allows {limit}")
        options = self._options | _present("mm_processor_kwargs", options)
        items, tokens = [], 0
        for item in media:
            with _naming(item.name):
                own = dict(item.options)
                check.choice("detail", own.pop("detail", "auto"), ("auto", "high"))
                source = ImageItem(item.data)
                plan = self._layout.plan_image(source.probe, self._layout.options(options | own))
            items.append(_Item(item.name, source, plan))
            tokens += plan.tokens
            if tokens > 4 * self._room.context:  # nearer the limit, the exact count makes a better message
                self._room.check(tokens, exact=False)
        return items

    def _slots(self, items: Sequence[_Item]) -> list[Slot]:
        return [Slot(item.plan.type, self._layout.expand(item.plan)) for item in items]

    def _expand_text(self, text: str, items: list[_Item], add_special_tokens: bool) -> tuple[list[int], list[_Item]]:
        if (least := len(text) // MAX_CHARACTERS_PER_TOKEN) > max(self._room.context, 4096):
            self._room.check(least, exact=False)
        text, order = expand_text(text, self._layout.placeholders, self._slots(items))
        return self._tokenizer.encode(text, add_special_tokens), [items[index] for index in order]

    def _expand_ids(self, given: Any, items: list[_Item]) -> tuple[list[int], list[_Item]]:
        ids = given.tolist() if hasattr(given, "tolist") else given
        check.that(isinstance(ids, list | tuple) and all(map(is_int, ids)), "prompt_token_ids", "integers", given)
        slots, encode = self._slots(items), self._tokenizer.encode
        placeholders = {modality: (text, encode(text, False)) for modality, text in self._layout.placeholders.items()}
        ids, order = expand_ids(list(map(int, ids)), placeholders, slots, [encode(s.expansion, False) for s in slots])
        return ids, [items[index] for index in order]

    def _finish(self, ids: list[int], items: list[_Item], text: str | None, salt: Any) -> Prompt:
        check.that(salt is None or isinstance(salt, str), "cache_salt", "a string", salt)
        if not ids:
            raise RequestError("the prompt is empty", "prompt")
        self._room.check(len(ids))
        for token in (min(ids), max(ids)):
            check.integer("a prompt's token id", token, 0, self._layout.decoder.vocabulary - 1)
        indices = np.flatnonzero(np.isin(ids, self._media_ids))
        if len(indices) != (planned := sum(item.plan.tokens for item in items)):
            raise RequestError(f"the prompt has {len(indices)} media tokens, but its media fills {planned}", "prompt")
        placed = []
        for item in items:
            with _naming(item.name):
                units = self._layout.image_units(item.source.decode(), item.plan)
            units = [dataclasses.replace(unit, salt=salt) for unit in units]
            for unit in units:
                _ = unit.key  # hashed here, not in the step loop
            placed.append(PlacedItem(item.plan, place(units, indices)))
            indices = indices[item.plan.tokens :]
        placements = tuple(placement for item in placed for placement in item.placements)
        return Prompt(
            ids, self._layout.positions(len(ids), placed), placements, tuple(i.plan for i in items), text, salt
        )


def _present(name: str, values: Any) -> dict[str, Any]:
    """Null means absent."""
    check.that(values is None or isinstance(values, Mapping), name, "a dict", values)
    return {key: value for key, value in (values or {}).items() if value is not None}


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{name}: {error}", name) from None
