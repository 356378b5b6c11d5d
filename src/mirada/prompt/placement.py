"""Puts media into a prompt's tokens: each placeholder is expanded, and each media token gets a row of a unit."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mirada.core.errors import RequestError
from mirada.core.media import Placement, Unit
from mirada.families.base import PlainPlaceholder
from mirada.prompt.tokenizer import Tokenizer


@dataclass(frozen=True)
class Slot:
    """An item as the prompt sees it."""

    modality: str
    expansion: str


@dataclass(frozen=True)
class Placeholder:
    modality: str
    text: str
    ids: list[int]


@dataclass(frozen=True)
class Expansion:
    """An item's tokens. They may begin with a label and end with a tail, which merge with any text beside them."""

    label: list[int]
    body: list[int]
    tail: list[int]


def expand_text(text: str, placeholders: Mapping[str, str], slots: Sequence[Slot]) -> tuple[str, list[int]]:
    """The expanded text, and the slots' indices in the order of the text. Each modality keeps its own order."""
    placeholders = {modality: text for modality, text in placeholders.items() if _counts(modality, text, slots)}
    for modality, placeholder in placeholders.items():
        _check_count(text.count(placeholder), modality, placeholder, slots)
    queues = {text: _queue(modality, slots) for modality, text in placeholders.items()}
    order: list[int] = []

    def expand(match: re.Match[str]) -> str:
        order.append(queues[match[0]].popleft())
        return slots[order[-1]].expansion

    return re.sub("|".join(map(re.escape, queues)), expand, text) if slots else text, order


def repeat_placeholders(text: str, placeholder: str, markers: Iterable[str], counts: Sequence[int]) -> str:
    """Each so many times, with the two markers around it if it has them. Unchanged unless there is one a count."""
    bare, marker = re.escape(placeholder), "|".join(map(re.escape, filter(None, markers))) or "(?!)"
    if text.count(placeholder) != len(counts):
        return text
    times = iter(counts)
    return re.sub(f"(?:{marker}){bare}(?:{marker})|{bare}", lambda match: match[0] * next(times), text)


def expand_ids(
    ids: list[int],
    placeholders: Sequence[Placeholder],
    slots: Sequence[Slot],
    expansions: Sequence[Expansion],
    tokenizer: Tokenizer,
) -> tuple[list[int], list[int]]:
    """The same for token ids, with the longest spellings first. An item that is already expanded is kept."""
    placeholders = [one for one in placeholders if _counts(one.modality, one.text, slots)]
    texts = {placeholder.modality: placeholder.text for placeholder in placeholders}
    queues = {modality: _queue(modality, slots) for modality in texts}
    found = dict.fromkeys(texts, 0)
    starters = {expansion.body[0] for expansion in expansions} | {placeholder.ids[0] for placeholder in placeholders}

    def stands_at(at: int, expansion: Expansion) -> bool:
        if ids[at : at + len(expansion.body)] != expansion.body:
            return False
        label = tokenizer.decode(expansion.label)
        return tokenizer.decode(ids[max(0, at - len(label.encode())) : at]).endswith(label)

    expanded: list[int] = []
    order: list[int] = []
    at, grew = 0, False
    while at < len(ids):
        modality, read, written = None, ids[at : at + 1], ids[at : at + 1]
        if ids[at] in starters:
            if whole := [queue[0] for queue in queues.values() if queue and stands_at(at, expansions[queue[0]])]:
                index = max(whole, key=lambda index: len(slots[index].expansion))  # a frame may look like an image
                modality, read, written = slots[index].modality, expansions[index].body, expansions[index].body
            elif bare := next((p for p in placeholders if ids[at : at + len(p.ids)] == p.ids), None):
                modality, read = bare.modality, bare.ids
                if queue := queues[modality]:
                    written = expansions[queue[0]].label + expansions[queue[0]].body + expansions[queue[0]].tail
        if modality is not None:
            found[modality] += 1
            if queues[modality]:
                order.append(queues[modality].popleft())
        at += len(read)
        after_one, grew = grew, written != read
        seam = [*expanded[-1:], written[0]]
        expanded[-1:] = (_merged(seam, tokenizer) if grew or after_one else seam) + written[1:]
    for modality, placeholder in texts.items():
        _check_count(found[modality], modality, placeholder, slots)
    return expanded, order


def place(units: Sequence[Unit], indices: np.ndarray) -> list[Placement]:
    """`indices` are those of an item's media tokens. They need not be consecutive, even within a unit.

    A row whose index is -1 has no token.
    """
    placements, first = [], 0
    for unit in units:
        own = indices[first : first + unit.tokens]
        cuts = [0, *(np.flatnonzero((np.diff(own) != 1) | (own[:-1] < 0)) + 1).tolist(), unit.tokens]
        placements += [Placement(int(own[a]), b - a, unit, a) for a, b in itertools.pairwise(cuts) if own[a] >= 0]
        first += unit.tokens
    return placements


def _merged(pair: list[int], tokenizer: Tokenizer) -> list[int]:
    """Line ends on both sides of an expansion's edge become one token, as they do in a text."""
    text = tokenizer.decode(pair)
    return one if text.isspace() and len(one := tokenizer.encode(text, False)) == 1 else pair


def _queue(modality: str, slots: Sequence[Slot]) -> deque[int]:
    return deque(index for index, slot in enumerate(slots) if slot.modality == modality)


def _counts(modality: str, placeholder: str, slots: Sequence[Slot]) -> bool:
    return not isinstance(placeholder, PlainPlaceholder) or bool(_queue(modality, slots))


def _check_count(found: int, modality: str, placeholder: str, slots: Sequence[Slot]) -> None:
    if found != (given := len(_queue(modality, slots))):
        raise RequestError(
            f"the prompt has {found} {modality} placeholder(s), {placeholder}, but {given} {modality}(s) came with it"
        )
