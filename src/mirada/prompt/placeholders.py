"""Expands each media placeholder of a prompt, in a text or among token ids, into the tokens that the plan calls for."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import MediaPlan
from mirada.families.base import Layout, PlainPlaceholder
from mirada.prompt.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class _Placeholder:
    modality: str
    text: str
    ids: list[int]


@dataclass(frozen=True)
class _Expansion:
    """An item's tokens. They may begin with a label and end with a tail, which merge with any text beside them."""

    modality: str
    text: str
    label: list[int]
    body: list[int]
    """From the first media token or marker to the last."""
    tail: list[int]


class _Match(NamedTuple):
    """What stands at some index of a prompt's ids, and what takes its place."""

    modality: str | None
    """None for an ordinary token."""
    read: list[int]
    written: list[int]


class PlaceholderExpander:
    """Both ways of expanding also give the items' indices in the order of the prompt.

    The items of one modality take that modality's placeholders in turn.
    """

    def __init__(self, layout: Layout, tokenizer: Tokenizer) -> None:
        self._layout = layout
        self._tokenizer = tokenizer
        self._media_runs = re.compile(
            "|".join(f"({re.escape(token)})(?:{re.escape(token)})*+" for token in layout.media_tokens)
        )
        """It matches a run of one media token, and its last group is that token."""
        self.media_ids: list[int] = []
        """The ids of the tokens that encoder output replaces."""
        for token in layout.media_tokens:
            token_id = tokenizer.convert_tokens_to_ids(token)
            if token_id is None:
                raise CheckpointError(f"the tokenizer lacks the token {token}")
            self.media_ids.append(token_id)
        self._id_of_media_token = dict(zip(layout.media_tokens, self.media_ids, strict=True))
        self._runs_are_exact = all(
            self._encode(token * 3) == [token_id] * 3 for token, token_id in self._id_of_media_token.items()
        )
        """Whether a run of a media token always comes to a run of its id."""
        spellings = [*layout.wrapped_placeholders.values(), *layout.placeholders.values()]
        self._ids_of_spelling = {text: self._encode(text) for text in spellings}
        # A placeholder is present only if all its ids are, so one of them can stand for it.
        self._telling_ids = {*self.media_ids, *(ids[0] for ids in self._ids_of_spelling.values() if ids)}

    def is_plain_text(self, ids: list[int]) -> bool:
        """True only if the ids hold no placeholder and no media token. It is much quicker than `expand_ids`."""
        return self._telling_ids.isdisjoint(ids)

    def label_tokens(self, plan: MediaPlan) -> int:
        """Counts the markers and labels around an item's media tokens, without tokenising all of those."""
        shortened, runs = self._media_runs.subn(self._layout.media_tokens[0], self._layout.expand(plan))
        return len(self._encode(shortened)) - runs

    def repeat_in_text(self, text: str, counts: Sequence[int]) -> str:
        """Repeats each image placeholder so many times, for the pages of a document."""
        return _repeated(text, self._layout.placeholders["image"], self._layout.markers, counts)

    def repeat_in_ids(self, ids: list[int], counts: Sequence[int]) -> list[int]:
        """The same for token ids. Each id is spelt as one character, so that the same pattern serves."""

        def spelt(tokens: list[int]) -> str:
            return "".join(map(chr, tokens))

        placeholder = spelt(self._encode(self._layout.placeholders["image"]))
        markers = [spelt(self._encode(marker)) for marker in self._layout.markers]
        return list(map(ord, _repeated(spelt(ids), placeholder, markers, counts)))

    def expand_text(self, text: str, plans: Sequence[MediaPlan]) -> tuple[str, list[int]]:
        for modality, wrapped in self._layout.wrapped_placeholders.items():
            text = text.replace(wrapped, self._layout.placeholders[modality])
        waiting: dict[str, deque[int]] = {}
        for modality, placeholder in self._layout.placeholders.items():
            if _is_active(modality, placeholder, plans):
                _check_count(text.count(placeholder), modality, placeholder, plans)
                waiting[placeholder] = _indices_of(modality, plans)
        order: list[int] = []

        def expand(match: re.Match[str]) -> str:
            index = waiting[match[0]].popleft()
            order.append(index)
            return self._layout.expand(plans[index])

        if plans:
            text = re.sub("|".join(map(re.escape, waiting)), expand, text)
        return text, order

    def encode_expanded(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Gives `encode(text)`, but tokenises only the first token of each run of media tokens."""
        if not self._runs_are_exact:
            return encode(text)
        runs: list[tuple[int, int]] = []

        def first_of_run(match: re.Match[str]) -> str:
            token = match[match.lastindex or 0]
            runs.append((self._id_of_media_token[token], len(match[0]) // len(token)))
            return token

        short = encode(self._media_runs.sub(first_of_run, text))
        places = [index for index, token_id in enumerate(short) if token_id in self.media_ids]
        if [short[index] for index in places] != [token_id for token_id, _ in runs]:
            return encode(text)  # The text beside a run has merged with it.
        ids: list[int] = []
        done = 0
        for index, (token_id, length) in zip(places, runs, strict=True):
            ids += short[done:index]
            ids += [token_id] * length
            done = index + 1
        return ids + short[done:]

    def expand_ids(self, ids: list[int], plans: Sequence[MediaPlan]) -> tuple[list[int], list[int]]:
        """An item that the ids hold in its expanded form already is kept as it is."""
        # A wrapped placeholder holds the bare one, so it is tried first.
        spellings = [*self._layout.wrapped_placeholders.items(), *self._layout.placeholders.items()]
        placeholders = [
            _Placeholder(modality, text, self._ids_of_spelling[text])
            for modality, text in spellings
            if _is_active(modality, text, plans)
        ]
        expansions = [self._expansion(plan) for plan in plans]
        texts = {placeholder.modality: placeholder.text for placeholder in placeholders}
        waiting = {modality: _indices_of(modality, plans) for modality in texts}
        found = dict.fromkeys(texts, 0)
        first_ids = {expansion.body[0] for expansion in expansions} | {one.ids[0] for one in placeholders}

        expanded: list[int] = []
        order: list[int] = []
        follows_expansion = False
        at = 0
        while at < len(ids):
            if ids[at] not in first_ids and not follows_expansion:
                expanded.append(ids[at])
                at += 1
                continue
            upcoming = {modality: expansions[queue[0]] for modality, queue in waiting.items() if queue}
            match = self._match(ids, at, placeholders, upcoming)
            if match.modality is not None:
                found[match.modality] += 1
                if match.modality in upcoming:
                    order.append(waiting[match.modality].popleft())
            is_expansion = match.written != match.read
            boundary = [*expanded[-1:], match.written[0]]
            if is_expansion or follows_expansion:
                boundary = self._merged(boundary)
            expanded[-1:] = boundary + match.written[1:]
            follows_expansion = is_expansion
            at += len(match.read)
        for modality, placeholder in texts.items():
            _check_count(found[modality], modality, placeholder, plans)
        return expanded, order

    def _match(
        self, ids: list[int], at: int, placeholders: Sequence[_Placeholder], upcoming: dict[str, _Expansion]
    ) -> _Match:
        """`upcoming` has the next item of each modality that has one left."""
        standing = [expansion for expansion in upcoming.values() if self._stands_at(ids, at, expansion)]
        if standing:
            # A video's first frame may look like an image, so the longest wins.
            longest = max(standing, key=lambda expansion: len(expansion.text))
            return _Match(longest.modality, longest.body, longest.body)
        for placeholder in placeholders:
            if ids[at : at + len(placeholder.ids)] == placeholder.ids:
                expansion = upcoming.get(placeholder.modality)
                # A placeholder too many stays, and the count then refuses the prompt.
                written = expansion.label + expansion.body + expansion.tail if expansion else placeholder.ids
                return _Match(placeholder.modality, placeholder.ids, written)
        return _Match(None, [ids[at]], [ids[at]])

    def _stands_at(self, ids: list[int], at: int, expansion: _Expansion) -> bool:
        if ids[at] != expansion.body[0] or ids[at : at + len(expansion.body)] != expansion.body:
            return False
        # The label may have merged with the text before it, so it is compared as text.
        label = self._tokenizer.decode(expansion.label)
        before = ids[max(0, at - len(label.encode())) : at]
        return self._tokenizer.decode(before).endswith(label)

    def _expansion(self, plan: MediaPlan) -> _Expansion:
        text = self._layout.expand(plan)
        ids = self._encode(text)
        reserved = self.media_ids + self._tokenizer.convert_tokens_to_ids(self._layout.markers)
        places = [index for index, token in enumerate(ids) if token in reserved]
        start = places[0]
        end = places[-1] + 1
        return _Expansion(plan.type, text, ids[:start], ids[start:end], ids[end:])

    def _merged(self, pair: list[int]) -> list[int]:
        """Line ends on both sides of an expansion's edge become one token, as they do in a text."""
        text = self._tokenizer.decode(pair)
        if not text.isspace():
            return pair
        together = self._encode(text)
        return together if len(together) == 1 else pair

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _repeated(text: str, placeholder: str, markers: Iterable[str], counts: Sequence[int]) -> str:
    """Each placeholder takes the two markers around it along. Nothing changes unless there is one for each count."""
    if text.count(placeholder) != len(counts):
        return text
    bare = re.escape(placeholder)
    marker = "|".join(re.escape(one) for one in markers if one and one != placeholder) or "(?!)"
    remaining = iter(counts)
    return re.sub(f"(?:{marker}){bare}(?:{marker})|{bare}", lambda match: match[0] * next(remaining), text)


def _indices_of(modality: str, plans: Sequence[MediaPlan]) -> deque[int]:
    return deque(index for index, plan in enumerate(plans) if plan.type == modality)


def _is_active(modality: str, placeholder: str, plans: Sequence[MediaPlan]) -> bool:
    """A placeholder that is none of the model's tokens is ordinary text in a prompt without such an item."""
    return not isinstance(placeholder, PlainPlaceholder) or any(plan.type == modality for plan in plans)


def _check_count(found: int, modality: str, placeholder: str, plans: Sequence[MediaPlan]) -> None:
    given = len(_indices_of(modality, plans))
    if found != given:
        raise RequestError(
            f"the prompt has {found} {modality} placeholder(s), {placeholder}, but {given} {modality}(s) came with it"
        )
