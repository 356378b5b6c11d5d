"""Prompts for an embedding model: one text or one media item, which becomes one unit."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.errors import RequestError
from mirada.core.media import Placement, Unit
from mirada.core.prompt import Positions, Prompt
from mirada.families.embedding import EmbeddingLayout, TextMarks
from mirada.prompt.builder import MAX_CHARACTERS_PER_TOKEN, PromptBuilder
from mirada.prompt.draft import Draft, Expanded
from mirada.prompt.inputs import Chat, Parsed
from mirada.prompt.items import MediaInput, keyed, with_output
from mirada.prompt.opening import open_entry, with_pages
from mirada.prompt.source import Reading
from mirada.prompt.tokenizer import JOINER

TRUNCATE = "truncate_prompt_tokens"
MAX_CHARACTERS = 4096 * MAX_CHARACTERS_PER_TOKEN  # no more of a text is tokenised
_FOREIGN_IDS = (
    "these look like another tokenizer's ids: send text instead "
    "(in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False)"
)
MEDIA_ID = 0  # stands for each of an item's tokens, as in vLLM


@dataclass(frozen=True)
class ToEmbed:
    prompt: Any
    """A string, a dict, token ids, or a `Chat`."""
    truncate: Any = None
    """The most tokens that are kept of a text; -1 for the context."""


@dataclass
class EmbeddingDraft(Draft):
    text_unit: Callable[[list[int]], Unit]
    _unit: Unit | None = None

    @property
    def media_bytes(self) -> int:
        return self._unit.nbytes if self._unit else super().media_bytes

    def check(self) -> None:
        """A unit is smaller than most files, so it is kept in place of its file, which is then decoded only once."""
        self._check_room()
        self._unit = self._load()
        super().shed()

    def shed(self) -> None:
        self._unit = None
        super().shed()

    @property
    def fits(self) -> bool:
        """The context is the text tower's."""
        return bool(self._items) or self.tokens <= self.room.context

    def _check_room(self) -> None:
        if not self.fits:
            raise _too_long(str(self.tokens), self.room.context)

    def _load(self) -> Unit:
        return self._items[0].load().units[0] if self._items else self.text_unit(self._ids)

    def _assemble(self) -> Prompt:
        unit = self._unit or self._load()
        positions, media = Positions.consecutive(len(self._ids)), tuple(item.billed for item in self._items)
        return Prompt(self._ids, positions, (Placement(0, 1, unit),), media, self.text, self.salt, {unit.key: 0})


class EmbeddingBuilder(PromptBuilder):
    _layout: EmbeddingLayout

    def parse(self, request: Any, sent: dict[Any, Any] | None = None) -> Parsed:
        given = request if isinstance(request, ToEmbed) else ToEmbed(request)
        most, context = given.truncate, self.room.context
        valid = most is None or (is_int(most) and (most == -1 or 1 <= most <= context))
        check.that(valid, TRUNCATE, f"from 1 to the context of {context}, or -1 for all of that", most)
        is_ids = isinstance(given.prompt, list | tuple | np.ndarray)
        parsed = super().parse({"prompt_token_ids": given.prompt} if is_ids else given.prompt, sent)
        return dataclasses.replace(parsed, fields={**parsed.fields, TRUNCATE: context if most == -1 else most})

    def _render(self, chat: Chat, copies: Mapping[str, int] | None = None) -> tuple[str, list[MediaInput]]:
        """There is no template: the messages' texts are joined."""
        messages, media = self._chats.reader(None).take_apart(chat.messages, {})
        contents = [message["content"] for message in messages]
        parts = [
            part for content in contents for part in ([{"text": content}] if isinstance(content, str) else content)
        ]
        return "\n".join(part["text"] for part in parts if part.get("text")), media

    def _draft(self, parsed: Parsed, go_on: Callable[[], None], most_text: int) -> Draft:
        fields, media, timings = parsed.fields, parsed.media, parsed.timings
        text, given, salt = fields.get("prompt", ""), fields.get("prompt_token_ids"), fields.get("cache_salt")
        check.that(isinstance(text, str), "prompt", "a string", text)
        ids = None if given is None else self._read_ids(given)
        if media and (ids or text.strip()):
            raise RequestError(f"the prompt has both text and an {media[0].modality}; embed each alone", "prompt")
        if len(media) > 1:
            raise RequestError(f"the prompt has {len(media)} media items; give each a prompt of its own", "prompt")
        options = self.options.over(fields.get("mm_processor_kwargs"), fields.get("media_io_kwargs"))
        self._check_counts(media)
        reading = Reading(self._limits, self._cache, timings, salt, go_on, options.background)
        if len(media := with_pages(media, options, reading)) > 1:
            problem = f"the document has {len(media)} pages, and a prompt embeds one; choose it with pages"
            raise RequestError(f"{media[0].name}: {problem}", media[0].name)
        opened = [open_entry(entry, options, reading, 0) for entry in media]

        def expand() -> Expanded:
            if not opened:
                return self._text_ids(text, ids, fields), []
            self._fit(items := list(opened[0].items), options, lambda: 0)
            return [MEDIA_ID] * items[0].plan.tokens, items

        def text_unit(ids: list[int]) -> Unit:
            read = self._layout.text_ids(ids, TextMarks(self._tokenizer.eos_token_id, self._padding))
            return with_output(keyed(Unit(np.array(read), len(read)), reading), reading)

        shown, bindings = text.replace(JOINER, "") if ids is None else None, [entry.bind for entry in opened]
        return EmbeddingDraft(self._layout, self.room, (), expand, bindings, shown, salt, timings, text_unit)

    @property
    def _padding(self) -> Any:
        return self._tokenizer.convert_tokens_to_ids(self._tokenizer.special_tokens.get("pad_token", ""))

    def _check_vocabulary(self, ids: Sequence[int]) -> None:
        try:
            super()._check_vocabulary(ids)
        except RequestError as error:
            raise RequestError(f"{error}; {_FOREIGN_IDS}", "prompt") from None

    def _check_framing(self, ids: list[int]) -> None:
        """Any ids make a vector, so only the tokens around a text can show that they are not this model's."""
        start, end = self._tokenizer.framing
        for token in end[-1:]:
            # A model that pads reads all that follows the end token. One that does not ignores it.
            if token not in ids or (self._layout.pads and {*ids[ids.index(token) + 1 :]} - {self._padding}):
                raise RequestError(f"the prompt lacks the end token, {token}, at its end; {_FOREIGN_IDS}", "prompt")
        if ids[: len(start)] != start:
            raise RequestError(f"the prompt lacks the start token, {start[0]}; {_FOREIGN_IDS}", "prompt")

    def _text_ids(self, text: str, ids: list[int] | None, fields: Mapping[str, Any]) -> list[int]:
        most = fields.get(TRUNCATE)
        if ids is None and len(text) > MAX_CHARACTERS and not most:
            raise _too_long(f"at least {len(text) // MAX_CHARACTERS_PER_TOKEN}", self.room.context)
        if ids is None:
            ids = self._tokenizer.encode(text[:MAX_CHARACTERS]) if text else []
        elif ids:
            self._check_framing(ids)
        if most and len(ids) > most:
            end = ids[-1:] * (ids[-1] == self._tokenizer.eos_token_id)
            ids = ids[: most - len(end)] + end
        return self._checked(ids, [])[0]


def _too_long(tokens: str, context: int) -> RequestError:
    size = f"the prompt has {tokens} tokens, but the context (max_model_len) is {context}"
    return RequestError(f"{size}; shorten it, or set {TRUNCATE}", "prompt")
