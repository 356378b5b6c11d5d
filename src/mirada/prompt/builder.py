"""From what a user sends to a `Prompt`. Everything that can be refused without decoding pixels is refused first."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.prompt import Prompt
from mirada.families.base import Layout, PlacedItem
from mirada.media.video import ProbeChanged
from mirada.prompt.items import Item, MediaInput, present, with_options
from mirada.prompt.messages import MessageReader, require_modality
from mirada.prompt.placement import Expansion, Placeholder, Slot, expand_ids, expand_text, place
from mirada.prompt.tokenizer import JOINER, Tokenizer

PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "media_io_kwargs", "cache_salt")
MAX_CHARACTERS_PER_TOKEN = 128  # text longer than this many times the context is refused without tokenising it


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Any
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    media_io_kwargs: Mapping[str, Any] | None = None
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


class PromptBuilder:
    """Safe to use from many threads."""

    def __init__(
        self, layout: Layout, tokenizer: Tokenizer, room: Room, options: Any, limits: Mapping[str, int] | None = None
    ) -> None:
        """`options` are the layout's, with the engine's settings laid over them."""
        self._layout, self._tokenizer, self._room, self._limits = layout, tokenizer, room, limits or {}
        self._options = options
        self._reader = MessageReader(layout)
        self._media_ids = tokenizer.convert_tokens_to_ids(layout.media_tokens)
        if None in self._media_ids:
            raise CheckpointError(f"the tokenizer lacks the token {layout.media_tokens[self._media_ids.index(None)]}")

    def build(self, request: Any) -> Prompt:
        """From a `Chat`, a string, or a dict with some of PROMPT_KEYS."""
        if isinstance(request, Chat):
            return self._from_chat(request)
        check.that(isinstance(request, str | Mapping), "a prompt", "a string or a dict", request)
        fields = {"prompt": request} if isinstance(request, str) else present("prompt", request)
        check.not_built("the prompt key", fields, ["multi_modal_uuids"])
        check.names("prompt key", fields, PROMPT_KEYS)
        media = self._listed_media(fields.get("multi_modal_data"))
        items = self._open(media, fields.get("mm_processor_kwargs"), fields.get("media_io_kwargs"))
        text, salt = fields.get("prompt"), fields.get("cache_salt")
        if "prompt_token_ids" in fields:
            return self._settle(lambda: self._expand_ids(fields["prompt_token_ids"], items), text, salt)
        check.that(isinstance(text, str), "prompt", "a string", text)
        return self._settle(lambda: self._expand_text(str(text), items, add_special_tokens=True), text, salt)

    def _from_chat(self, chat: Chat) -> Prompt:
        template = self._tokenizer.template(chat.chat_template)
        messages, media = self._reader.read(chat.messages, template)
        variables = self._reader.as_plain_text(present("chat_template_kwargs", chat.chat_template_kwargs))
        text = template.render(messages, chat.add_generation_prompt, chat.continue_final_message, variables)
        for modality, placeholder in self._layout.placeholders.items():
            if text.count(placeholder) < sum(item.modality == modality for item in media):
                raise RequestError(f"the chat template has no place for the {modality} in such a message", "messages")
        items, shown = self._open(media, chat.mm_processor_kwargs, chat.media_io_kwargs), text.replace(JOINER, "")
        return self._settle(lambda: self._expand_text(text, items, add_special_tokens=False), shown, chat.cache_salt)

    def _listed_media(self, data: Any) -> list[MediaInput]:
        media = []
        for modality, items in present("multi_modal_data", data).items():
            listed = items if isinstance(items, list | tuple) and not _has_metadata(items) else [items]
            if listed:
                require_modality(self._layout, modality, "multi_modal_data")
            media += [MediaInput(modality, item, f"{modality}[{index}]") for index, item in enumerate(listed)]
        return media

    def _open(self, media: Sequence[MediaInput], mm_processor_kwargs: Any, media_io_kwargs: Any) -> list[Item]:
        for modality, limit in self._limits.items():
            if (count := sum(item.modality == modality for item in media)) > limit:
                raise RequestError(f"the prompt has {count} {modality}(s), but limit_mm_per_prompt allows {limit}")
        options = with_options(self._layout, self._options, mm_processor_kwargs, media_io_kwargs)
        items, tokens = [], 0
        for item in media:
            items.append(Item(item, self._layout, options))
            tokens += items[-1].plan.tokens
            if tokens > 4 * self._room.context:  # nearer the limit, the exact count makes a better message
                self._room.check(tokens, exact=False)
        return items

    def _slots(self, items: Sequence[Item]) -> list[Slot]:
        return [Slot(item.plan.type, self._layout.expand(item.plan)) for item in items]

    def _expand_text(self, text: str, items: list[Item], add_special_tokens: bool) -> tuple[list[int], list[Item]]:
        if (least := len(text) // MAX_CHARACTERS_PER_TOKEN) > max(self._room.context, 4096):
            self._room.check(least, exact=False)
        for modality, wrapped in self._layout.wrapped_placeholders.items():
            text = text.replace(wrapped, self._layout.placeholders[modality])
        text, order = expand_text(text, self._layout.placeholders, self._slots(items))
        return self._tokenizer.encode(text, add_special_tokens), [items[index] for index in order]

    def _expand_ids(self, given: Any, items: list[Item]) -> tuple[list[int], list[Item]]:
        ids = given.tolist() if hasattr(given, "tolist") else given
        check.that(isinstance(ids, list | tuple) and all(map(is_int, ids)), "prompt_token_ids", "integers", given)
        self._check_vocabulary(ids)
        slots, encode = self._slots(items), self._tokenizer.encode
        spellings = [*self._layout.wrapped_placeholders.items(), *self._layout.placeholders.items()]
        placeholders = [Placeholder(modality, text, encode(text, False)) for modality, text in spellings]
        expansions = [self._expansion(slot) for slot in slots]
        ids, order = expand_ids(list(map(int, ids)), placeholders, slots, expansions, self._tokenizer.decode)
        return ids, [items[index] for index in order]

    def _expansion(self, slot: Slot) -> Expansion:
        ids = self._tokenizer.encode(slot.expansion, add_special_tokens=False)
        reserved = self._media_ids + self._tokenizer.convert_tokens_to_ids(self._layout.markers)
        first = next(index for index, token in enumerate(ids) if token in reserved)
        return Expansion(ids[:first], ids[first:])

    def _check_vocabulary(self, ids: Sequence[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            check.integer("a prompt's token id", token, 0, self._layout.decoder.vocabulary - 1)

    def _settle(self, expand: Callable[[], tuple[list[int], list[Item]]], text: str | None, salt: Any) -> Prompt:
        """Decoding may contradict a video's probe, a few times at most. The prompt then follows the new plan."""
        while True:
            with contextlib.suppress(ProbeChanged):
                return self._finish(*expand(), text, salt)

    def _finish(self, ids: list[int], items: list[Item], text: str | None, salt: Any) -> Prompt:
        check.that(salt is None or isinstance(salt, str), "cache_salt", "a string", salt)
        if not ids:
            raise RequestError("the prompt is empty", "prompt")
        self._room.check(len(ids))
        self._check_vocabulary(ids)
        indices = np.flatnonzero(np.isin(ids, self._media_ids))
        if len(indices) != (planned := sum(item.plan.tokens for item in items)):
            raise RequestError(f"the prompt has {len(indices)} media tokens, but its media fills {planned}", "prompt")
        placed = []
        for item in items:
            placed.append(PlacedItem(item.plan, place(item.decode(salt), indices)))
            indices = indices[item.plan.tokens :]
        placements = tuple(placement for item in placed for placement in item.placements)
        return Prompt(
            ids, self._layout.positions(len(ids), placed), placements, tuple(i.plan for i in items), text, salt
        )


def _has_metadata(items: Sequence[Any]) -> bool:
    """Tells one `(frames, metadata)` from a list of two items."""
    return len(items) == 2 and (isinstance(items[1], Mapping) or (items[1] is None and isinstance(items, tuple)))
