"""From what a user sends to a `PlannedPrompt`: the template is rendered, the media planned, and the text tokenised."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mirada.core.adapters import Adapter, LoRARequest
from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.core.media import MediaPlan
from mirada.core.prompt import Prompt
from mirada.core.timings import Timings
from mirada.families.base import Layout
from mirada.media.cancelling import CheckCancelled, never_cancelled
from mirada.prompt.capacity import PromptCapacity
from mirada.prompt.inputs import Chat, Parsed, listed_media, prompt_fields
from mirada.prompt.media.budget import ANSWER_TOKENS, share_out
from mirada.prompt.media.cache import MediaCache
from mirada.prompt.media.context import MediaContext
from mirada.prompt.media.items import MediaInput, MediaItem
from mirada.prompt.media.opening import open_input
from mirada.prompt.media.options import BUDGET, MediaOptions
from mirada.prompt.media.stages.pages import with_pages
from mirada.prompt.media.tracks import with_soundtracks
from mirada.prompt.media.uuids import with_earlier_data
from mirada.prompt.placeholders import PlaceholderExpander
from mirada.prompt.planned import PlannedPrompt, TokenPlan
from mirada.prompt.text.bos import BosCheck
from mirada.prompt.text.rendering import ChatRenderer
from mirada.prompt.text.reply_format import reply_format
from mirada.prompt.text.tokenizer import JOINER, Tokenizer

MAX_CHARACTERS_PER_TOKEN = 128
"""A text that is longer than this many times the context is refused without tokenising it."""
MAX_PLANNED_TOKENS = 2_000_000
"""A prompt beyond this, and far beyond the context, is refused without counting it exactly."""


@dataclass(frozen=True)
class UnexpandedPrompt:
    """A prompt in which each media item is still a placeholder."""

    text: str | None
    token_ids: list[int] | None = None
    """If the user gave them, they count instead of the text."""
    add_special_tokens: bool = True
    most_text_tokens: int = 0
    """A text is not tokenised far beyond so many, but refused. It is no less than the context."""


class PromptBuilder:
    """Safe to use from many threads."""

    planned_class: ClassVar[type[PlannedPrompt]] = PlannedPrompt

    def __init__(
        self,
        layout: Layout,
        tokenizer: Tokenizer,
        capacity: PromptCapacity,
        settings: Settings,
        cache: MediaCache | None = None,
    ) -> None:
        self.layout = layout
        self.tokenizer = tokenizer
        self.capacity = capacity
        self.find_adapter: Callable[[LoRARequest], Adapter] | None = None
        """The engine sets it, if adapters are enabled."""
        """The engine lowers it once it knows the size of the KV cache."""
        defaults = MediaOptions(layout, layout.default_options)
        self.options = defaults.over(settings.mm_processor_kwargs, settings.media_io_kwargs)
        self._usual_options = self.options.over(None)
        """Those of a request that brings none of its own."""
        self._cache = cache or MediaCache()
        self._limits = settings.limits
        self._pruning_rate = settings.video_pruning_rate or 0.0
        limiting = "language_model_only" if settings.language_model_only else "limit_mm_per_prompt"
        self._most_items = {limiting: settings.most_items, "the model": layout.most_items}
        self._chats = ChatRenderer(layout, tokenizer, reply_format(layout, tokenizer, settings))
        self._expander = PlaceholderExpander(layout, tokenizer)
        self.media_ids = self._expander.media_ids
        self._check_bos = BosCheck(layout, tokenizer)

    def build(self, request: Any) -> Prompt:
        """All three steps at once: `parse`, `plan_prompt` and `finish`."""
        return self.plan_prompt(self.parse(request)).finish()

    def plan(self, request: Any) -> dict[str, Any]:
        """What the request would cost, as `LLM.plan` reports it."""
        return self.plan_prompt(self.parse(request), planning=True).report()

    def parse(self, request: Any, sent: dict[Any, Any] | None = None) -> Parsed:
        """From a `Chat`, a string, or a dict. The prompts of one call share `sent`, and are parsed in order."""
        timings = Timings()
        with timings.stage("prompt_update_time"):
            if isinstance(request, Chat):
                text, media = self._render(request)
                fields = {**vars(request), "prompt": text}
            else:
                fields = prompt_fields(request)
                media = listed_media(self.layout, fields)
            salt = fields.get("cache_salt")
            check.that(salt is None or isinstance(salt, str), "cache_salt", "a string", salt)
            media = with_earlier_data(media, salt, {} if sent is None else sent)
        if not isinstance(request, Chat):
            return Parsed(fields, media, add_special_tokens=True, timings=timings)
        return Parsed(
            fields,
            media,
            add_special_tokens=False,  # The template writes them.
            timings=timings,
            with_copies=lambda copies: self._render(request, copies)[0],
        )

    def plan_prompt(
        self, parsed: Parsed, check_cancelled: CheckCancelled = never_cancelled, planning: bool = False
    ) -> PlannedPrompt:
        """Opens, probes and plans the media. `check_cancelled` is called here, and later by the result's methods.

        With `planning`, the caller wants only the cost, so a text that is too long is still counted to its end.
        """
        most_text_tokens = self._most_planned_tokens if planning else self.capacity.context
        with parsed.timings.stage("prompt_update_time"):
            return self._plan_prompt(parsed, check_cancelled, most_text_tokens)

    def _render(self, chat: Chat, copies: Mapping[str, int] | None = None) -> tuple[str, list[MediaInput]]:
        return self._chats.render(chat, copies or {})

    @property
    def _most_planned_tokens(self) -> int:
        return max(MAX_PLANNED_TOKENS, 4 * self.capacity.context)

    # ---- Opening and probing

    def _plan_prompt(self, parsed: Parsed, check_cancelled: CheckCancelled, most_text_tokens: int) -> PlannedPrompt:
        prompt = self._read_prompt(parsed, most_text_tokens)
        options, context = self._media_settings(parsed, check_cancelled)
        media = with_pages(parsed.media, options, context)
        self._check_counts(media)
        if len(media) > len(parsed.media):
            prompt = self._with_page_placeholders(prompt, parsed, media)
        processor = self.layout.among(options.processor, [given.modality for given in media])
        if processor is not options.processor:
            options = dataclasses.replace(options, processor=processor)
        media = with_soundtracks(media, options, functools.partial(self._as_text, prompt))

        inputs = [open_input(given, options, context, self._pruning_rate) for given in media]
        items: list[MediaItem] = []
        input_of_item: list[MediaInput] = []
        for given, opened in zip(media, inputs, strict=True):
            items += opened.items
            input_of_item += [given] * len(opened.items)
        self._check_counts(input_of_item)
        return self.planned_class(
            layout=self.layout,
            capacity=self.capacity,
            media_ids=self.media_ids,
            inputs=inputs,
            make_plan=functools.partial(self._plan_tokens, prompt, items, options),
            text=prompt.text and prompt.text.replace(JOINER, ""),
            salt=context.salt,
            adapter=context.adapter,
            timings=parsed.timings,
        )

    def _read_prompt(self, parsed: Parsed, most_text_tokens: int) -> UnexpandedPrompt:
        text = parsed.fields.get("prompt")
        given_ids = parsed.fields.get("prompt_token_ids")
        check.that(isinstance(text, str) or (text is None and given_ids is not None), "prompt", "a string", text)
        if given_ids is not None:
            return UnexpandedPrompt(text, self._read_ids(given_ids))
        least_tokens = len(text or "") // MAX_CHARACTERS_PER_TOKEN
        if least_tokens > max(self.capacity.context, 4096):
            self.capacity.check(least_tokens, exact=False)
        return UnexpandedPrompt(text, None, parsed.add_special_tokens, most_text_tokens)

    def _read_ids(self, given: Any) -> list[int]:
        ids = given.tolist() if hasattr(given, "tolist") else given
        check.that(isinstance(ids, list | tuple), "prompt_token_ids", "integers", given)
        # Nearly always they are Python's own integers, which this tells without a call for each.
        if set(map(type, ids)) != {int}:
            check.that(all(map(is_int, ids)), "prompt_token_ids", "integers", given)
            ids = [int(token) for token in ids]
        self._check_vocabulary(ids)
        return list(ids)

    def _media_settings(self, parsed: Parsed, check_cancelled: CheckCancelled) -> tuple[MediaOptions, MediaContext]:
        """It also refuses a prompt with too many items, before any of them is fetched."""
        fields = parsed.fields
        processor_kwargs = fields.get("mm_processor_kwargs")
        io_kwargs = fields.get("media_io_kwargs")
        if processor_kwargs is None and io_kwargs is None:
            options = self._usual_options
        else:
            options = self.options.over(processor_kwargs, io_kwargs)
        self._check_counts(parsed.media)
        salt = fields.get("cache_salt")
        adapter = self.adapter_for(fields.get("lora_request"))
        context = MediaContext(
            self._limits, self._cache, parsed.timings, salt, check_cancelled, options.background, adapter
        )
        return options, context

    def adapter_for(self, request: Any) -> Adapter | None:
        """Reads the adapter that a `LoRARequest` names, unless it is in memory, or refuses it."""
        if request is None:
            return None
        check.that(isinstance(request, LoRARequest), "lora_request", "a LoRARequest", request)
        if self.find_adapter is None:
            raise RequestError("lora_request needs the setting enable_lora", "lora_request")
        return self.find_adapter(request)

    def _with_page_placeholders(
        self, prompt: UnexpandedPrompt, parsed: Parsed, media: Sequence[MediaInput]
    ) -> UnexpandedPrompt:
        """Gives each page a placeholder. A raw prompt may have one for each document, or one for each page already."""
        pages = Counter(given.name for given in media if given.modality == "image")
        if parsed.with_copies:
            return dataclasses.replace(prompt, text=parsed.with_copies(pages))
        counts = list(pages.values())
        if prompt.token_ids is None:
            return dataclasses.replace(prompt, text=self._expander.repeat_in_text(str(prompt.text), counts))
        return dataclasses.replace(prompt, token_ids=self._expander.repeat_in_ids(prompt.token_ids, counts))

    def _as_text(self, prompt: UnexpandedPrompt) -> str:
        return str(prompt.text) if prompt.token_ids is None else self.tokenizer.decode(prompt.token_ids)

    def _check_counts(self, media: Sequence[MediaInput]) -> None:
        self._limits.check("items", len(media), f"the prompt has {len(media)} media items")
        for modality, count in Counter(given.modality for given in media).items():
            for who, most in self._most_items.items():
                if count > most.get(modality, count):
                    names = [given.name for given in media if given.modality == modality]
                    first_extra = names[most[modality]]
                    problem = f"the prompt has {count} {modality}(s), but {who} allows {most[modality]}"
                    raise RequestError(f"{first_extra}: {problem}", first_extra)

    # ---- Planning

    def _plan_tokens(self, prompt: UnexpandedPrompt, items: list[MediaItem], options: MediaOptions) -> TokenPlan:
        self._plan_items(items, options, prompt)
        if self.layout.cross_attends:
            return self._plan_for_cross_attention(prompt, items)
        if not items and prompt.token_ids and self._expander.is_plain_text(prompt.token_ids):
            self._check_bos(prompt.token_ids)
            return TokenPlan(prompt.token_ids, [])
        plans = [item.plan for item in items]
        media_tokens = sum(plan.tokens for plan in plans)
        if prompt.token_ids is not None:
            ids, order = self._expander.expand_ids(prompt.token_ids, plans)
        else:
            text, order = self._expander.expand_text(str(prompt.text), plans)
            encode = functools.partial(
                self._encode,
                add_special_tokens=prompt.add_special_tokens,
                most_tokens=prompt.most_text_tokens + media_tokens,
            )
            ids = self._expander.encode_expanded(text, encode) if plans else encode(text)
        self._check_ids(ids, media_tokens)
        self._check_bos(ids)
        return TokenPlan(ids, [items[index] for index in order])

    def _plan_for_cross_attention(self, prompt: UnexpandedPrompt, items: list[MediaItem]) -> TokenPlan:
        """The decoder attends to the one item from the side, so the item has no place among the tokens."""
        ids = self._unexpanded_ids(dataclasses.replace(prompt, add_special_tokens=False))
        if not items:
            raise RequestError(f"this model needs {min(self.layout.placeholders)} with a prompt", "multi_modal_data")
        self._check_ids(ids, media_tokens=0)
        return TokenPlan(ids, items)

    def _plan_items(self, items: Sequence[MediaItem], options: MediaOptions, prompt: UnexpandedPrompt) -> None:
        """Plans each item alone, and then all within the request's budget, if it has one."""
        for item in items:
            item.fit(None, self._label_tokens)
        if options.budget == "fit" and items:
            # What does not fit even at its least is refused later, by the prompt's length, as any prompt is.
            answer_tokens = min(ANSWER_TOKENS, self.capacity.prompt // 4)
            text_tokens = len(self._unexpanded_ids(prompt))
            share_out(items, self.capacity.prompt - answer_tokens - text_tokens, self._label_tokens)
        elif isinstance(options.budget, int):
            used = share_out(items, options.budget, lambda plan: 0)
            check.that(used <= options.budget, BUDGET, f"at least {used} for this prompt's media", options.budget)
        media_tokens = sum(item.plan.tokens for item in items)
        if media_tokens > self._most_planned_tokens:
            self.capacity.check(media_tokens, exact=False)

    def _label_tokens(self, plan: MediaPlan) -> int:
        """What an item adds to the prompt's length besides `plan.tokens`."""
        if self.layout.cross_attends:
            return -plan.tokens  # Such an item takes none of the prompt's tokens.
        if plan.tokens > MAX_PLANNED_TOKENS:
            return 0  # It is far too large without its labels, and spelling it out would take much memory.
        return self._expander.label_tokens(plan)

    def _unexpanded_ids(self, prompt: UnexpandedPrompt) -> list[int]:
        if prompt.token_ids is not None:
            return prompt.token_ids
        return self._encode(str(prompt.text), prompt.add_special_tokens, prompt.most_text_tokens)

    def _encode(self, text: str, add_special_tokens: bool, most_tokens: int) -> list[int]:
        """Refuses a long text as soon as it has more than `most_tokens`."""
        ids, is_whole = self.tokenizer.encode_up_to(most_tokens, text, add_special_tokens)
        if not is_whole:
            self.capacity.check(len(ids), exact=False)
        return ids

    def _check_ids(self, ids: list[int], media_tokens: int) -> None:
        if not ids:
            raise RequestError("the prompt is empty", "prompt")
        self._check_vocabulary(ids)
        found = sum(ids.count(media_id) for media_id in self.media_ids)
        if found != media_tokens:
            raise RequestError(f"the prompt has {found} media tokens, but its media fills {media_tokens}", "prompt")

    def _check_vocabulary(self, ids: Sequence[int]) -> None:
        for token in _extremes(ids):
            check.integer("a prompt's token id", token, 0, self.layout.vocabulary_size - 1)


def _extremes(ids: Sequence[int]) -> tuple[int, int]:
    """The least and the greatest, with 0 among the ids. NumPy finds them in half the time of `min` and `max`."""
    try:
        array = np.fromiter(ids, np.int64, len(ids))
    except OverflowError:
        return min(ids), max(ids)
    return int(array.min(initial=0)), int(array.max(initial=0))
