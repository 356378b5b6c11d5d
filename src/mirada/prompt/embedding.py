"""Prompts for an embedding model: one text or one media item, which becomes one unit."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirada.core.adapters import LoRARequest
from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.errors import RequestError
from mirada.core.media import Placement, Unit
from mirada.core.prompt import Positions, Prompt
from mirada.families.embedding import EmbeddingLayout, TextMarks
from mirada.media.cancelling import CheckCancelled
from mirada.prompt.builder import MAX_CHARACTERS_PER_TOKEN, PromptBuilder, UnexpandedPrompt
from mirada.prompt.inputs import Chat, Parsed, with_adapter
from mirada.prompt.media.context import MediaContext
from mirada.prompt.media.items import MediaInput
from mirada.prompt.media.opening import OpenedInput, open_input
from mirada.prompt.media.options import MediaOptions
from mirada.prompt.media.stages.cutting import with_cached_output, with_key
from mirada.prompt.media.stages.pages import with_pages
from mirada.prompt.planned import PlannedPrompt, TokenPlan
from mirada.prompt.text.tokenizer import JOINER

TRUNCATE = "truncate_prompt_tokens"
MAX_CHARACTERS = 4096 * MAX_CHARACTERS_PER_TOKEN
"""No more of a text is tokenised."""
MEDIA_ID = 0
"""It stands for each of an item's tokens, as in vLLM."""

_FOREIGN_IDS = (
    "these look like another tokenizer's ids: send text instead "
    "(in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False)"
)


@dataclass(frozen=True)
class ToEmbed:
    prompt: Any
    """A string, a dict, token ids, or a `Chat`."""
    truncate: Any = None
    """The most tokens that are kept of a text; -1 for the context."""
    lora_request: LoRARequest | None = None


@dataclass
class PlannedEmbedding(PlannedPrompt):
    text_unit: Callable[[list[int]], Unit]
    """Makes the unit of a text from its ids."""
    _unit: Unit | None = None

    @property
    def fits(self) -> bool:
        """The context is the text tower's, so it does not bound a media item."""
        return bool(self._plan.items) or self.tokens <= self.capacity.context

    @property
    def media_bytes(self) -> int:
        return self._unit.nbytes if self._unit else super().media_bytes

    def release_files(self) -> None:
        self._unit = None
        super().release_files()

    def _check(self) -> None:
        """A unit is smaller than most files, so it is kept in place of its file, which is then decoded only once."""
        self._unit = self._load()
        super().release_files()

    def _load(self) -> Unit:
        if not self.fits:
            raise _too_long(str(self.tokens), self.capacity.context)
        if self._plan.items:
            return self._plan.items[0].load().units[0]
        return self.text_unit(self._plan.token_ids)

    def _assemble(self) -> Prompt:
        unit = self._unit or self._load()
        return Prompt(
            token_ids=self._plan.token_ids,
            positions=Positions.consecutive(len(self._plan.token_ids)),
            placements=(Placement(0, 1, unit),),
            media=tuple(item.billed for item in self._plan.items),
            text=self.text,
            cache_salt=self.salt,
            item_of={unit.key: 0},
        )


class EmbeddingBuilder(PromptBuilder):
    layout: EmbeddingLayout

    def parse(self, request: Any, sent: dict[Any, Any] | None = None) -> Parsed:
        given = request if isinstance(request, ToEmbed) else ToEmbed(request)
        most = given.truncate
        context = self.capacity.context
        valid = most is None or (is_int(most) and (most == -1 or 1 <= most <= context))
        check.that(valid, TRUNCATE, f"from 1 to the context of {context}, or -1 for all of that", most)
        is_ids = isinstance(given.prompt, list | tuple | np.ndarray)
        prompt = {"prompt_token_ids": given.prompt} if is_ids else given.prompt
        parsed = super().parse(with_adapter(prompt, given.lora_request), sent)
        return dataclasses.replace(parsed, fields={**parsed.fields, TRUNCATE: context if most == -1 else most})

    def _render(self, chat: Chat, copies: Mapping[str, int] | None = None) -> tuple[str, list[MediaInput]]:
        """There is no template: the messages' texts are joined."""
        messages, media = self._chats.reader(None).take_apart(chat.messages, {})
        texts = []
        for message in messages:
            content = message["content"]
            if isinstance(content, str):
                texts.append(content)
            else:
                texts += [part.get("text", "") for part in content]
        return "\n".join(text for text in texts if text), media

    def _plan_prompt(self, parsed: Parsed, check_cancelled: CheckCancelled, most_text_tokens: int) -> PlannedPrompt:
        text = parsed.fields.get("prompt", "")
        check.that(isinstance(text, str), "prompt", "a string", text)
        given_ids = parsed.fields.get("prompt_token_ids")
        ids = None if given_ids is None else self._read_ids(given_ids)
        if parsed.media and (ids or text.strip()):
            modality = parsed.media[0].modality
            raise RequestError(f"the prompt has both text and an {modality}; embed each alone", "prompt")
        if len(parsed.media) > 1:
            count = len(parsed.media)
            raise RequestError(f"the prompt has {count} media items; give each a prompt of its own", "prompt")

        options, context = self._media_settings(parsed, check_cancelled)
        media = with_pages(parsed.media, options, context)
        if len(media) > 1:
            problem = f"the document has {len(media)} pages, and a prompt embeds one; choose it with pages"
            raise RequestError(f"{media[0].name}: {problem}", media[0].name)
        inputs = [open_input(given, options, context, pruning_rate=0) for given in media]
        if inputs:
            make_plan = functools.partial(self._plan_media, inputs[0], options)
        else:
            make_plan = functools.partial(self._plan_text, text, ids, parsed.fields.get(TRUNCATE))
        return PlannedEmbedding(
            layout=self.layout,
            capacity=self.capacity,
            media_ids=(),
            inputs=inputs,
            make_plan=make_plan,
            text=text.replace(JOINER, "") if ids is None else None,
            salt=context.salt,
            adapter=context.adapter,
            timings=parsed.timings,
            text_unit=functools.partial(self._text_unit, context),
        )

    def _plan_media(self, opened: OpenedInput, options: MediaOptions) -> TokenPlan:
        items = list(opened.items)
        self._plan_items(items, options, UnexpandedPrompt(None, token_ids=[]))
        return TokenPlan([MEDIA_ID] * items[0].plan.tokens, items)

    def _plan_text(self, text: str, ids: list[int] | None, most_tokens: int | None) -> TokenPlan:
        if ids is None:
            if len(text) > MAX_CHARACTERS and not most_tokens:
                raise _too_long(f"at least {len(text) // MAX_CHARACTERS_PER_TOKEN}", self.capacity.context)
            ids = self.tokenizer.encode(text[:MAX_CHARACTERS]) if text else []
        elif ids:
            self._check_framing(ids)
        if most_tokens and len(ids) > most_tokens:
            end = ids[-1:] if ids[-1] == self.tokenizer.eos_token_id else []
            ids = ids[: most_tokens - len(end)] + end
        self._check_ids(ids, media_tokens=0)
        return TokenPlan(ids, [])

    def _text_unit(self, context: MediaContext, ids: list[int]) -> Unit:
        read = self.layout.text_ids(ids, TextMarks(self.tokenizer.eos_token_id, self._padding_id))
        unit = Unit(np.array(read), len(read), modality="text")
        return with_cached_output(with_key(unit, context), context)

    @property
    def _padding_id(self) -> Any:
        return self.tokenizer.convert_tokens_to_ids(self.tokenizer.special_tokens.get("pad_token", ""))

    def _check_vocabulary(self, ids: Sequence[int]) -> None:
        try:
            super()._check_vocabulary(ids)
        except RequestError as error:
            raise RequestError(f"{error}; {_FOREIGN_IDS}", "prompt") from None

    def _check_framing(self, ids: list[int]) -> None:
        """Any ids make a vector, so only the tokens around a text can show that they are not this model's."""
        start, end = self.tokenizer.framing
        if end and not self._ends_with(ids, end[-1]):
            raise RequestError(f"the prompt lacks the end token, {end[-1]}, at its end; {_FOREIGN_IDS}", "prompt")
        if ids[: len(start)] != start:
            raise RequestError(f"the prompt lacks the start token, {start[0]}; {_FOREIGN_IDS}", "prompt")

    def _ends_with(self, ids: list[int], end_id: int) -> bool:
        """A model that pads reads all that follows the end token. One that does not pad ignores it."""
        if end_id not in ids:
            return False
        following = set(ids[ids.index(end_id) + 1 :])
        return not self.layout.pads or following <= {self._padding_id}


def _too_long(tokens: str, context: int) -> RequestError:
    size = f"the prompt has {tokens} tokens, but the context (max_model_len) is {context}"
    return RequestError(f"{size}; shorten it, or set {TRUNCATE}", "prompt")
