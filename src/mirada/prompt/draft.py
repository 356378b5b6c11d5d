"""A prompt that is planned but whose pixels are untouched: enough to know its cost, and to refuse it."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirada.core.errors import RequestError
from mirada.core.prompt import Positions, Prompt
from mirada.core.timings import Timings
from mirada.families.base import Layout, PlacedItem
from mirada.media.video import ProbeChanged
from mirada.prompt.items import Item, Loaded
from mirada.prompt.placement import place

Expanded = tuple[list[int], list[Item]]
"""The token ids before pruning, and the items in their order there."""


@dataclass(frozen=True)
class Room:
    """In tokens."""

    context: int
    kv_cache: int

    @property
    def prompt(self) -> int:
        return min(self.context - 1, self.kv_cache)

    def check(self, tokens: int, exact: bool = True) -> None:
        size = f"the prompt has {'' if exact else 'at least '}{tokens} tokens"
        if tokens >= self.context:
            raise RequestError(f"{size}, but the context (max_model_len) is {self.context}, answer included", "prompt")
        if tokens > self.kv_cache:
            raise RequestError(f"{size}, but the KV cache (kv_cache_memory_bytes) holds {self.kv_cache}", "prompt")


@dataclass
class Draft:
    layout: Layout
    room: Room
    media_ids: Sequence[int]
    expand: Callable[[], Expanded]
    bindings: Sequence[Callable[[], None]]
    """Of uuids to their content."""
    text: str | None
    salt: str | None
    timings: Timings

    def __post_init__(self) -> None:
        self._ids, self._items = self.expand()

    @property
    def tokens(self) -> int:
        return len(self._ids) - sum(item.plan.tokens - item.billed.tokens for item in self._items)

    @property
    def fits(self) -> bool:
        return self.tokens <= self.room.prompt

    @property
    def media_bytes(self) -> int:
        """About what its media holds in memory, at the most."""
        return sum(item.nbytes for item in self._items)

    def report(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.tokens,
            "max_model_len": self.room.context,
            "fits": self.fits,
            "media": [item.billed.report() for item in self._items],
        }

    def token_ids(self) -> list[int]:
        """Touches pixels only where pruning depends on them."""
        return self._ids if self.tokens == len(self._ids) else self.finish().token_ids

    def check(self) -> None:
        """Raises now what `finish` would raise later."""
        self._check_room()
        for item in self._items:
            item.check()

    def shed(self) -> None:
        """Lets go of the files' bytes, which `finish` then fetches again."""
        for item in self._items:
            item.shed()

    def finish(self) -> Prompt:
        """Decoding may contradict a video's probe, a few times at most. The prompt then follows the new plan."""
        with self.timings.stage("prompt_update_time"):
            while True:
                self._check_room()
                with contextlib.suppress(ProbeChanged):
                    prompt = self._assemble()
                    for bind in self.bindings:
                        bind()
                    return prompt
                self._ids, self._items = self.expand()

    def _check_room(self) -> None:
        self.room.check(self.tokens)

    def _assemble(self) -> Prompt:
        loaded = [item.load() for item in self._items]
        prompt = Prompt(
            token_ids=self._ids,
            positions=Positions.consecutive(len(self._ids)),
            media=tuple(item.billed for item in self._items),
            text=self.text,
            cache_salt=self.salt,
            item_of={unit.key: index for index in reversed(range(len(loaded))) for unit in loaded[index].units},
        )
        if self.layout.cross_attends:
            return dataclasses.replace(prompt, context=loaded[0].units[0])
        return self._with_media(prompt, loaded)

    def _with_media(self, prompt: Prompt, loaded: Sequence[Loaded]) -> Prompt:
        media = np.flatnonzero(np.isin(self._ids, self.media_ids))
        places = np.split(media, np.cumsum([item.plan.tokens for item in self._items]))[:-1]
        orders = [self.layout.token_order(item.plan) for item in self._items]
        places = [at if order is None else at[order] for at, order in zip(places, orders, strict=True)]
        whole = [PlacedItem(i.plan, place(x.units, at)) for i, x, at in zip(self._items, loaded, places, strict=True)]
        ids, positions = self._ids, self.layout.positions(len(self._ids), whole)
        placements = [item.placements for item in whole]
        if self.tokens < len(ids):  # the tokens that stay keep the positions that they had
            kept = np.ones(len(ids), bool)
            kept[np.concatenate([at[x.dropped] for x, at in zip(loaded, places, strict=True)])] = False
            moved = np.where(kept, np.cumsum(kept) - 1, -1)
            placements = [place(x.units, moved[at]) for x, at in zip(loaded, places, strict=True)]
            positions = Positions(positions.prompt[:, kept], positions.offset + len(ids) - self.tokens)
            ids = np.array(ids)[kept].tolist()
        in_order = sorted((placement for own in placements for placement in own), key=lambda one: one.start)
        return dataclasses.replace(prompt, token_ids=ids, positions=positions, placements=tuple(in_order))
