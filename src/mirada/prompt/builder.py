"""From what a user sends to a `Draft`: the template is rendered, the media planned, and the text tokenised."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import MediaPlan
from mirada.core.prompt import Prompt
from mirada.core.settings import Settings
from mirada.core.timings import Timings
from mirada.families.base import Layout
from mirada.prompt.budget import ANSWER_TOKENS, share_out
from mirada.prompt.cache import MediaCache
from mirada.prompt.draft import Draft, Expanded, Room
from mirada.prompt.inputs import Chat, Parsed, listed_media, prompt_fields
from mirada.prompt.items import Item, MediaInput
from mirada.prompt.opening import open_entry, with_earlier_data, with_pages
from mirada.prompt.options import BUDGET, Options
from mirada.prompt.placement import Expansion, Placeholder, Slot, expand_ids, expand_text, repeat_placeholders
from mirada.prompt.rendering import ChatRenderer
from mirada.prompt.reply_format import reply_format
from mirada.prompt.source import Reading
from mirada.prompt.tokenizer import JOINER, Tokenizer
from mirada.prompt.tracks import with_tracks

MAX_CHARACTERS_PER_TOKEN = 128  # text longer than this many times the context is refused without tokenising it
MAX_PLANNED_TOKENS = (
    2_000_000  # a prompt beyond this, and far beyond the context, is refused without counting it exactly
)


class PromptBuilder:
    """Safe to use from many threads."""

    def __init__(
        self, layout: Layout, tokenizer: Tokenizer, room: Room, settings: Settings, cache: MediaCache | None = None
    ) -> None:
        self._layout, self._tokenizer, self.room, self._cache = layout, tokenizer, room, cache or MediaCache()
        self.options = Options(layout, layout.default_options).over(
            settings.mm_processor_kwargs, settings.media_io_kwargs
        )
        self._limits, self._pruning = settings.limits, settings.video_pruning_rate or 0.0
        self._most_items = {"limit_mm_per_prompt": settings.limit_mm_per_prompt or {}, "the model": layout.most_items}
        self._chats = ChatRenderer(layout, tokenizer, reply_format(layout, tokenizer, settings))
        self._media_runs = re.compile("|".join(f"(?:{re.escape(token)})++" for token in layout.media_tokens))
        self.media_ids = tokenizer.convert_tokens_to_ids(layout.media_tokens)
        if None in self.media_ids:
            raise CheckpointError(f"the tokenizer lacks the token {layout.media_tokens[self.media_ids.index(None)]}")

    def build(self, request: Any) -> Prompt:
        return self.draft(self.parse(request)).finish()

    def plan(self, request: Any) -> dict[str, Any]:
        return self.draft(self.parse(request), planning=True).report()

    def parse(self, request: Any, sent: dict[Any, Any] | None = None) -> Parsed:
        """From a `Chat`, a string, or a dict. The prompts of one call share `sent`, and are parsed in order."""
        timings = Timings()
        with timings.stage("prompt_update_time"):
            if isinstance(request, Chat):
                text, media = self._render(request)
                fields = {**vars(request), "prompt": text}
            else:
                fields = prompt_fields(request)
                media = listed_media(self._layout, fields)
            salt = fields.get("cache_salt")
            check.that(salt is None or isinstance(salt, str), "cache_salt", "a string", salt)
            media = with_earlier_data(media, salt, {} if sent is None else sent)
        if isinstance(request, Chat):
            return Parsed(fields, media, False, timings, lambda copies: self._render(request, copies)[0])
        return Parsed(fields, media, True, timings)

    def draft(self, parsed: Parsed, go_on: Callable[[], None] = lambda: None, planning: bool = False) -> Draft:
        """`go_on` is called between pieces of work on media, here and in the draft, and may raise to end it.

        With `planning`, a text that is too long is still counted to its end.
        """
        with parsed.timings.stage("prompt_update_time"):
            return self._draft(parsed, go_on, self._most_planned if planning else self.room.context)

    @property
    def _most_planned(self) -> int:
        return max(MAX_PLANNED_TOKENS, 4 * self.room.context)

    def _render(self, chat: Chat, copies: Mapping[str, int] | None = None) -> tuple[str, list[MediaInput]]:
        return self._chats.render(chat, copies or {})

    def _draft(self, parsed: Parsed, go_on: Callable[[], None], most_text: int) -> Draft:
        fields, media, timings = parsed.fields, parsed.media, parsed.timings
        text, given, salt = fields.get("prompt"), fields.get("prompt_token_ids"), fields.get("cache_salt")
        check.that(isinstance(text, str) or (text is None and given is not None), "prompt", "a string", text)
        ids = None if given is None else self._read_ids(given)
        if ids is None and (least := len(text or "") // MAX_CHARACTERS_PER_TOKEN) > max(self.room.context, 4096):
            self.room.check(least, exact=False)
        options = self.options.over(fields.get("mm_processor_kwargs"), fields.get("media_io_kwargs"))
        self._check_counts(media)
        reading = Reading(self._limits, self._cache, timings, salt, go_on, options.background)
        media = with_pages(media, options, reading)
        self._check_counts(media)
        modalities = [item.modality for item in media]
        if len(media) > len(parsed.media):
            text, ids = self._with_page_places(parsed, Counter(i.name for i in media if i.modality == "image"), ids)
        options = dataclasses.replace(options, processor=self._layout.among(options.processor, modalities))
        media = with_tracks(media, options, lambda: str(text) if ids is None else self._tokenizer.decode(ids))
        opened = [open_entry(entry, options, reading, self._pruning) for entry in media]
        items = [item for entry in opened for item in entry.items]
        self._check_counts([given for given, entry in zip(media, opened, strict=True) for _ in entry.items])

        def text_tokens() -> int:
            return len(self._encode(str(text), parsed.add_special_tokens, most_text) if ids is None else ids)

        def expand() -> Expanded:
            self._fit(items, options, text_tokens)
            if self._layout.cross_attends:
                return self._beside(self._encode(str(text), False, most_text) if ids is None else ids, items)
            if ids is not None:
                return self._checked(*self._expand_ids(ids, items))
            return self._checked(*self._expand_text(str(text), items, parsed.add_special_tokens, most_text))

        shown, bindings = text and text.replace(JOINER, ""), [entry.bind for entry in opened]
        return Draft(self._layout, self.room, self.media_ids, expand, bindings, shown, salt, timings)

    def _with_page_places(
        self, parsed: Parsed, pages: Mapping[str, int], ids: list[int] | None
    ) -> tuple[Any, list[int] | None]:
        """The text and the ids. A raw prompt may have a placeholder for each document, or for each page."""
        if parsed.with_copies:
            return parsed.with_copies(pages), None
        text, counts, layout = parsed.fields.get("prompt"), list(pages.values()), self._layout
        if ids is None:
            return repeat_placeholders(str(text), layout.placeholders["image"], layout.markers, counts), None
        marks = (self._tokenizer.encode(mark, False) for mark in (layout.placeholders["image"], *layout.markers))
        prompt, placeholder, *markers = ("".join(map(chr, run)) for run in (ids, *marks))  # a character a token
        return text, list(map(ord, repeat_placeholders(prompt, placeholder, markers, counts)))

    def _check_counts(self, media: Sequence[MediaInput]) -> None:
        self._limits.check("items", len(media), f"the prompt has {len(media)} media items")
        for modality, count in Counter(item.modality for item in media).items():
            for who, most in self._most_items.items():
                if count > most.get(modality, count):
                    name = [item.name for item in media if item.modality == modality][most[modality]]
                    problem = f"the prompt has {count} {modality}(s), but {who} allows {most[modality]}"
                    raise RequestError(f"{name}: {problem}", name)

    def _fit(self, items: Sequence[Item], options: Options, text_tokens: Callable[[], int]) -> None:
        for item in items:
            item.fit(None, self._label_tokens)
        if options.budget == "fit" and items:
            # What does not fit even at its least is refused with the prompt's length, as any prompt is.
            answer = min(ANSWER_TOKENS, self.room.prompt // 4)
            share_out(items, self.room.prompt - answer - text_tokens(), self._label_tokens)
        elif isinstance(options.budget, int):
            used = share_out(items, options.budget, lambda plan: 0)
            check.that(used <= options.budget, BUDGET, f"at least {used} for this prompt's media", options.budget)
        if (tokens := sum(item.plan.tokens for item in items)) > self._most_planned:
            self.room.check(tokens, exact=False)

    def _label_tokens(self, plan: MediaPlan) -> int:
        """The markers and labels around an item's media tokens."""
        if self._layout.cross_attends:
            return -plan.tokens
        if plan.tokens > MAX_PLANNED_TOKENS:
            return 0  # it is far too large without them
        short, runs = self._media_runs.subn(self._layout.media_tokens[0], self._layout.expand(plan))
        return len(self._tokenizer.encode(short, add_special_tokens=False)) - runs

    def _checked(self, ids: list[int], items: list[Item]) -> Expanded:
        if not ids:
            raise RequestError("the prompt is empty", "prompt")
        self._check_vocabulary(ids)
        found, planned = sum(map(ids.count, self.media_ids)), sum(item.plan.tokens for item in items)
        if found != planned:
            raise RequestError(f"the prompt has {found} media tokens, but its media fills {planned}", "prompt")
        return ids, items

    def _beside(self, ids: list[int], items: list[Item]) -> Expanded:
        """For a decoder that sees its one item from the side."""
        if not items:
            raise RequestError(f"this model needs {min(self._layout.placeholders)} with a prompt", "multi_modal_data")
        return self._checked(ids, [])[0], items

    def _read_ids(self, given: Any) -> list[int]:
        ids = given.tolist() if hasattr(given, "tolist") else given
        check.that(isinstance(ids, list | tuple) and all(map(is_int, ids)), "prompt_token_ids", "integers", given)
        self._check_vocabulary(ids)
        return list(map(int, ids))

    def _slots(self, items: Sequence[Item]) -> list[Slot]:
        return [Slot(item.plan.type, self._layout.expand(item.plan)) for item in items]

    def _expand_text(self, text: str, items: list[Item], add_special_tokens: bool, most_text: int) -> Expanded:
        for modality, wrapped in self._layout.wrapped_placeholders.items():
            text = text.replace(wrapped, self._layout.placeholders[modality])
        text, order = expand_text(text, self._layout.placeholders, self._slots(items))
        ids = self._encode(text, add_special_tokens, most_text + sum(item.plan.tokens for item in items))
        return ids, [items[index] for index in order]

    def _encode(self, text: str, add_special_tokens: bool, most: int) -> list[int]:
        """Refuses a long text as soon as it has more than `most` tokens, which must be no less than the context."""
        ids, whole = self._tokenizer.encode_up_to(most, text, add_special_tokens)
        if not whole:
            self.room.check(len(ids), exact=False)
        return ids

    def _expand_ids(self, ids: list[int], items: list[Item]) -> Expanded:
        slots, encode = self._slots(items), self._tokenizer.encode
        spellings = [*self._layout.wrapped_placeholders.items(), *self._layout.placeholders.items()]
        placeholders = [Placeholder(modality, text, encode(text, False)) for modality, text in spellings]
        expansions = [self._expansion(slot) for slot in slots]
        ids, order = expand_ids(ids, placeholders, slots, expansions, self._tokenizer)
        return ids, [items[index] for index in order]

    def _expansion(self, slot: Slot) -> Expansion:
        ids = self._tokenizer.encode(slot.expansion, add_special_tokens=False)
        reserved = self.media_ids + self._tokenizer.convert_tokens_to_ids(self._layout.markers)
        places = [index for index, token in enumerate(ids) if token in reserved]
        return Expansion(ids[: places[0]], ids[places[0] : places[-1] + 1], ids[places[-1] + 1 :])

    def _check_vocabulary(self, ids: Sequence[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            check.integer("a prompt's token id", token, 0, self._layout.vocabulary_size - 1)
