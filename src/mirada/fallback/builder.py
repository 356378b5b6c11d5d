"""Makes prompts with transformers' processor. Mirada still renders the chat, and fetches and decodes the media.

The processor always sees the whole prompt, so its tokens are those that transformers would give. The encoder's units
are the single items, each processed alone, wherever that comes to the same. Otherwise all the media is one unit.
"""

import dataclasses
import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch

from mirada.core.errors import RequestError
from mirada.core.media import NO_PIXELS, NO_SIZE, MediaPlan, Unit
from mirada.core.prompt import Positions, Prompt
from mirada.fallback.layout import FallbackLayout, UnprocessedPlan
from mirada.fallback.messages import MessageProcessor
from mirada.fallback.options import check_no_costlier
from mirada.fallback.processor import DecodedItem, Tensors, are_equal
from mirada.fallback.rows import padded_in, tensors_in
from mirada.fallback.stepping import without_media
from mirada.prompt.builder import PromptBuilder, UnexpandedPrompt
from mirada.prompt.inputs import Chat
from mirada.prompt.media.items import ItemUnits, MediaInput, MediaItem, ProcessedItem
from mirada.prompt.media.options import BUDGET, MediaOptions
from mirada.prompt.placement import with_placements
from mirada.prompt.planned import PlannedPrompt, TokenPlan

MOST_PROMPT_BYTES = 2 << 30  # The processor holds all of a prompt's media at once: first decoded, and then as tensors.
_NO_BUDGET = "a model that runs through transformers cannot shrink its media to a budget"


@dataclass(frozen=True, eq=False)
class ProcessedUnit(Unit):
    tensors: Tensors = field(default_factory=dict)
    """A prompt whose media tokens are this unit's."""

    @property
    def nbytes(self) -> int:
        return super().nbytes + _bytes_of(self.tensors)


@dataclass(frozen=True)
class ProcessedPrompt(Prompt):
    tensors: Tensors = field(default_factory=dict)
    """What transformers' language model starts from, where that computes the text."""


class _ProcessedPlan(TokenPlan):
    units: list[Unit]
    tensors: Tensors | None
    """None once it has been let go."""


class _PlannedByProcessor(PlannedPrompt):
    @property
    def media_bytes(self) -> int:
        plan = cast(_ProcessedPlan, self._plan)
        return _bytes_of(plan.tensors or {}) + sum(unit.nbytes for unit in plan.units)

    def release_files(self) -> None:
        plan = cast(_ProcessedPlan, self._plan)
        plan.units = []
        plan.tensors = None
        for opened in self.inputs:
            for item in opened.items:
                item.release_files()

    def _assemble(self) -> Prompt:
        if cast(_ProcessedPlan, self._plan).tensors is None:
            self._plan = self.make_plan()
        self.capacity.check(self.tokens)
        plan = cast(_ProcessedPlan, self._plan)
        length = len(plan.token_ids)
        prompt: Prompt = ProcessedPrompt(
            token_ids=plan.token_ids,
            positions=Positions.consecutive(length),
            media=tuple(item.plan for item in plan.items),
            text=self.text,
            cache_salt=self.salt,
            item_of={unit.key: index for index, unit in reversed(list(enumerate(plan.units)))},
            tensors=plan.tensors or {},
        )
        if plan.units:
            together = MediaPlan(type="image", tokens=sum(unit.tokens for unit in plan.units), units=len(plan.units))
            loaded = ItemUnits(plan.units, np.empty(0, np.int64))
            prompt = with_placements(prompt, self.layout, self.media_ids, [together], [loaded])
        if cast(FallbackLayout, self.layout).findings.is_native:
            return prompt
        # Any of its tokens may see any other, so the scheduler must not cut it into chunks.
        return dataclasses.replace(prompt, spans=(range(length),))


class FallbackBuilder(PromptBuilder):
    layout: FallbackLayout
    planned_class = _PlannedByProcessor

    def _render(self, chat: Chat, copies: Mapping[str, int] | None = None) -> tuple[str, list[MediaInput]]:
        processor = self.layout.processor
        if isinstance(processor, MessageProcessor):
            return self._write_messages(processor, chat, copies or {})
        if processor.other_templates and not (chat.chat_template or self._has_given_template):
            _, media = self._chats.reader(None).take_apart(chat.messages, {})
            chat = dataclasses.replace(chat, chat_template=processor.template_for([given.modality for given in media]))
        return super()._render(chat, copies)

    @property
    def _has_given_template(self) -> bool:
        return self.tokenizer.chat_template != self.layout.processor.template

    def _write_messages(
        self, processor: MessageProcessor, chat: Chat, copies: Mapping[str, int]
    ) -> tuple[str, list[MediaInput]]:
        unusable = {
            "tools": chat.tools,
            "chat_template": chat.chat_template or self.tokenizer.chat_template,
            "chat_template_kwargs": chat.chat_template_kwargs,
        }
        for name, value in unusable.items():
            if value:
                raise RequestError(f"{name} is refused, since this model's processor writes the chat itself", name)
        messages, media = self._chats.reader(None).take_apart(chat.messages, copies)
        return processor.write(messages, chat.continue_final_message), media

    def _check_counts(self, media: Sequence[MediaInput]) -> None:
        super()._check_counts(media)
        for modality, count in Counter(given.modality for given in media).items():
            # Without placeholders, only the proof can tell that the model does not pass over all but the first.
            if count > 1 and not self.layout.placeholders[modality] and modality not in self.layout.findings.separable:
                raise RequestError(f"the prompt has {count} {modality}(s), but the model allows 1")
        for given in media:
            if cause := self.layout.findings.refused.get(given.modality):
                raise RequestError(f"{given.name}: this model's {given.modality} input fails: {cause}", given.name)
            if given.options.get(BUDGET) is not None:
                raise RequestError(f"{given.name}: {BUDGET} is refused, since {_NO_BUDGET}", given.name)

    def _plan_tokens(self, prompt: UnexpandedPrompt, items: list[MediaItem], options: MediaOptions) -> TokenPlan:
        plain_ids = self._unexpanded_ids(prompt)  # This refuses a text that is too long, before any decoding.
        if not items:
            tensors = self._process_text(prompt, plain_ids)
            return self._complete(tensors, [], [], media_tokens=0)
        text = self._text_of(prompt)
        for item in items:
            item.fit(None, lambda plan: 0)
        items = self._in_prompt_order(text, items)
        keywords = self._keywords(items)
        decoded, keys, alone = self._decode(items, keywords, max(prompt.most_text_tokens, self.capacity.context))

        processor = self.layout.processor
        is_chat = prompt.token_ids is not None or not prompt.add_special_tokens  # Either has its first token already.
        tensors = processor(text, decoded, keywords, is_chat)
        media_tokens = processor.media_tokens(tensors)
        placed = [item for item in decoded if self.layout.placeholders[item.modality]]
        if self.media_ids and len(media_tokens) < len(placed):
            raise RequestError(f"the prompt has no place for its {len(items)} media item(s)", "prompt")
        if isinstance(options.budget, int) and len(media_tokens) > options.budget:
            problem = f"{BUDGET} is {options.budget} and the media takes {len(media_tokens)} tokens"
            raise RequestError(f"{problem}, but {_NO_BUDGET}", BUDGET)

        each = [processor.media_tokens(one) for one in alone]
        is_the_same = [token for tokens in each for token in tokens] == media_tokens
        padded = {name for one in alone for name in padded_in(tensors, one)}
        if alone and is_the_same and self._are_separable(items) and padded <= self.layout.findings.safely_padded:
            units = [self._unit([key], one) for key, one in zip(keys, alone, strict=True)]
        else:
            units = [self._unit(keys, tensors)]
        shares = each if alone and is_the_same else np.array_split(media_tokens, len(items))
        counts = [len(share) for share in shares]
        plans = [_processed(item.billed, count) for item, count in zip(items, counts, strict=True)]
        return self._complete(tensors, plans, units, len(media_tokens))

    def _are_separable(self, items: list[MediaItem]) -> bool:
        return all(item.plan.type in self.layout.findings.separable for item in items)

    def _complete(self, tensors: Tensors, plans: list[MediaPlan], units: list[Unit], media_tokens: int) -> TokenPlan:
        ids = tensors["input_ids"][0].tolist()
        self._check_ids(ids, media_tokens)
        findings = self.layout.findings
        if findings.is_native and not tensors.get("attention_mask", torch.ones(1)).all():
            raise RequestError("the model's processor pads the prompt's text, which Mirada's decoder cannot mask")
        plan = _ProcessedPlan(ids, [ProcessedItem(one, ()) for one in plans])
        plan.units = units if findings.takes_rows else []
        plan.tensors = without_media(tensors) if findings.takes_rows else tensors
        return plan

    def _process_text(self, prompt: UnexpandedPrompt, plain_ids: list[int]) -> Tensors:
        if prompt.token_ids is None:
            text = str(prompt.text)
            for modality, placeholder in self.layout.placeholders.items():
                if placeholder and placeholder in text:
                    problem = f"the prompt has {text.count(placeholder)} {modality} placeholder(s), {placeholder}"
                    raise RequestError(f"{problem}, but 0 {modality}(s) came with it", "prompt")
            try:
                return self.layout.processor(text, [], {}, is_chat=not prompt.add_special_tokens)
            except RequestError:
                # Some processors insist on media, although their models do without.
                if isinstance(self.layout.processor, MessageProcessor):
                    raise
        ids = torch.tensor([plain_ids], dtype=torch.int64)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _text_of(self, prompt: UnexpandedPrompt) -> str:
        if prompt.token_ids is None:
            return str(prompt.text)
        text = self.tokenizer.decode(prompt.token_ids)
        if self.tokenizer.encode(text, add_special_tokens=False) != prompt.token_ids:
            problem = "this model's processor takes media only with a text, and no text comes to these prompt_token_ids"
            raise RequestError(problem, "prompt_token_ids")
        return text

    def _in_prompt_order(self, text: str, items: list[MediaItem]) -> list[MediaItem]:
        """A raw prompt lists its items by modality. Counting the placeholders is left to the processor."""
        places = {
            modality: (match.start() for match in re.finditer(re.escape(placeholder), text))
            for modality, placeholder in self.layout.placeholders.items()
        }
        return sorted(items, key=lambda item: next(places[item.plan.type], len(text)))

    def _keywords(self, items: list[MediaItem]) -> Mapping[str, Any]:
        first, *others = (cast(UnprocessedPlan, item.plan).keywords for item in items)
        if any(other != first for other in others):
            raise RequestError("a model that runs through transformers takes one set of processor options per prompt")
        check_no_costlier(first, self.options.processor.keywords, self.layout.processor)
        return first

    def _decode(
        self, items: list[MediaItem], keywords: Mapping[str, Any], most_tokens: int
    ) -> tuple[list[DecodedItem], list[bytes], list[Tensors]]:
        """The items, a key for each, and each one processed alone if there are several."""
        processor = self.layout.processor
        are_separable = self._are_separable(items)
        _check_bytes(sum(cast(UnprocessedPlan, item.plan).decoded_bytes for item in items), "once it is decoded")
        decoded = []
        keys = []
        alone = []
        sizes = []
        tokens = 0
        for item in items:
            plan = cast(UnprocessedPlan, item.plan)
            (unit,) = item.load().units
            data = unit.data[:, 0] if unit.is_sound else unit.data
            timing = plan.timestamps or (), plan.frame_rate, plan.seconds, plan.covered_seconds
            one = DecodedItem(plan.type, data, *timing)
            if unit.is_sound:
                self._check_all_heard(one, keywords)
            decoded.append(one)
            settings = plan.type, *timing, sorted(keywords.items())
            keys.append(unit.key + repr(settings).encode())
            if len(items) == 1:
                break
            tensors = processor.with_question([one], keywords)
            sizes.append(_bytes_of(tensors))
            _check_bytes(sum(sizes), "as the processor's tensors")
            alone.append(tensors if are_separable else without_media(tensors))
            tokens += len(processor.media_tokens(tensors))
            if are_separable and tokens > most_tokens:
                self.capacity.check(tokens, exact=False)
        for modality in self.layout.placeholders if sizes else ():
            alike = [(size, one) for size, one in zip(sizes, decoded, strict=True) if one.modality == modality]
            self._check_padded_bytes(alike, keywords)
        return decoded, keys, alone

    def _check_padded_bytes(self, sized: list[tuple[int, DecodedItem]], keywords: Mapping[str, Any]) -> None:
        """Some processors pad every item to the largest. The smallest shows beside it what each would then take."""
        sized = sorted(sized, key=lambda pair: pair[0])
        if len(sized) > 2 and len(sized) * sized[-1][0] > MOST_PROMPT_BYTES:
            (_, smallest), *_, (most, largest) = sized
            added = _bytes_of(self.layout.processor.with_question([smallest, largest], keywords)) - most
            _check_bytes(most + (len(sized) - 1) * added, "as the processor's tensors")

    def _check_all_heard(self, sound: DecodedItem, keywords: Mapping[str, Any]) -> None:
        """Some processors cut a long recording without a word. Then another ending makes no difference to them."""
        processor = self.layout.processor
        ending = processor.sample_rate // 4
        if len(sound.data) < 2 * processor.sample_rate:
            return
        changed = sound.data.copy()
        changed[-ending:] += np.random.default_rng(0).uniform(-0.5, 0.5, ending)
        one = processor.with_question([sound], keywords)
        other = processor.with_question([DecodedItem("audio", changed)], keywords)
        if are_equal(one, other):
            seconds = len(sound.data) / processor.sample_rate
            advice = "send a part of it, with start and end"
            raise RequestError(f"the model's processor would cut off the end of {seconds:.1f} s of audio; {advice}")

    def _unit(self, item_keys: list[bytes], tensors: Tensors) -> Unit:
        """It carries the encoder's output in place of the tensors, if that is known."""
        text = tensors["input_ids"].tolist() if self.layout.findings.reading_text else None
        tokens = len(self.layout.processor.media_tokens(tensors))
        key = hashlib.sha256(repr((item_keys, text, tokens)).encode()).digest()
        encoded = self._cache.output(key)
        return ProcessedUnit(NO_PIXELS, tokens, encoded=encoded, known_key=key, tensors={} if encoded else tensors)


def _processed(plan: MediaPlan, tokens: int) -> MediaPlan:
    """The processor does not tell to which size it brings a picture."""
    return dataclasses.replace(plan, tokens=tokens, size=NO_SIZE)


def _check_bytes(nbytes: int, form: str) -> None:
    if nbytes > MOST_PROMPT_BYTES:
        limit = f"the {MOST_PROMPT_BYTES / (1 << 30):g} GiB that a model takes through transformers"
        raise RequestError(f"the prompt's media, {form}, is more than {limit}; send fewer or smaller items")


def _bytes_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(dict(tensors)))
