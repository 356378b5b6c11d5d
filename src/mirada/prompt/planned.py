"""A prompt that is planned but not decoded: enough to know its cost, and to refuse it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from mirada.core.adapters import Adapter
from mirada.core.prompt import Positions, Prompt
from mirada.core.timings import Timings
from mirada.families.base import Layout
from mirada.media.video.item import ProbeChanged
from mirada.prompt.capacity import PromptCapacity
from mirada.prompt.media.items import MediaItem
from mirada.prompt.media.opening import OpenedInput
from mirada.prompt.placement import with_placements

T = TypeVar("T")


class TokenPlan(NamedTuple):
    token_ids: list[int]
    """With every placeholder expanded, and before pruning."""
    items: list[MediaItem]
    """In the order in which they stand among the tokens."""


@dataclass
class PlannedPrompt:
    layout: Layout
    capacity: PromptCapacity
    media_ids: Sequence[int]
    """The ids of the tokens that encoder output replaces."""
    inputs: Sequence[OpenedInput]
    make_plan: Callable[[], TokenPlan]
    """Plans each item from its present probe, and expands the placeholders."""
    text: str | None
    salt: str | None
    timings: Timings
    adapter: Adapter | None = field(default=None, kw_only=True)
    _plan: TokenPlan = field(init=False)

    def __post_init__(self) -> None:
        self._replanning(lambda: None, is_planned=False)

    def _replanning(self, work: Callable[[], T], is_planned: bool = True) -> T:
        """Runs `work` under a plan that holds. This is the only place where media goes back to an earlier stage.

        Decoding may show that a video lacks frames or has larger ones, or that a file has changed since its probe.
        All the items are then planned again, since they share a budget. A video is corrected only a few times.
        """
        while True:
            try:
                if not is_planned:
                    self._plan = self.make_plan()  # This decodes too, for a layout that plans from a video's pixels.
                return work()
            except ProbeChanged:
                is_planned = False
                for opened in self.inputs:
                    for item in opened.items:
                        item.probe_again()

    @property
    def tokens(self) -> int:
        """After pruning."""
        pruned = sum(item.plan.tokens - item.billed.tokens for item in self._plan.items)
        return len(self._plan.token_ids) - pruned

    @property
    def fits(self) -> bool:
        return self.tokens <= self.capacity.prompt

    @property
    def media_bytes(self) -> int:
        """About what its media holds in memory, at the most."""
        return sum(item.nbytes for item in self._plan.items)

    def report(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.tokens,
            "max_model_len": self.capacity.context,
            "fits": self.fits,
            "media": [item.billed.report() for item in self._plan.items],
        }

    def token_ids(self) -> list[int]:
        """Media is decoded only where pruning depends on it."""
        if self.tokens == len(self._plan.token_ids):
            return self._plan.token_ids
        return self.finish().token_ids

    def check(self) -> None:
        """Raises now what `finish` would raise later."""
        self._replanning(self._check)

    def release_files(self) -> None:
        """Lets go of the files' bytes, which `finish` then fetches again."""
        for item in self._plan.items:
            item.release_files()

    def finish(self) -> Prompt:
        """Decodes and cuts the media, and gives the prompt that is ready to run."""
        with self.timings.stage("prompt_update_time"):
            prompt = self._replanning(self._assemble)
            for opened in self.inputs:
                for binding in opened.bindings:
                    binding.store()
            return prompt

    def _check(self) -> None:
        self.capacity.check(self.tokens)
        for item in self._plan.items:
            item.check()

    def _assemble(self) -> Prompt:
        self.capacity.check(self.tokens)
        plan = self._plan
        loaded = [item.load() for item in plan.items]
        item_of: dict[bytes, int] = {}
        for index, item_units in enumerate(loaded):
            for unit in item_units.units:
                item_of.setdefault(unit.key, index)
        prompt = Prompt(
            token_ids=plan.token_ids,
            positions=Positions.consecutive(len(plan.token_ids)),
            media=tuple(item.billed for item in plan.items),
            text=self.text,
            cache_salt=self.salt,
            item_of=item_of,
            adapter=self.adapter,
        )
        if self.layout.cross_attends:
            return dataclasses.replace(prompt, context=loaded[0].units[0])
        return with_placements(prompt, self.layout, self.media_ids, [item.plan for item in plan.items], loaded)
