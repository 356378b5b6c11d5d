"""A request's media items, as they were given and as a prompt holds them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.core.errors import RequestError
from mirada.core.media import MediaPlan, Unit
from mirada.media.memory import within_memory

LabelTokens = Callable[[MediaPlan], int]
"""Counts the tokens that an item costs besides its media tokens: the markers and labels around them."""


@dataclass(frozen=True)
class MediaInput:
    """One entry of a request's media, untouched."""

    modality: str
    data: Any
    """None where only a uuid was sent."""
    name: str
    """Where the user put it, for messages."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Processor options for this item alone."""
    uuid: Any = None
    sound: "MediaInput | None" = None
    """A video's sound, where it comes apart from the frames."""
    fetched: bytes | None = None
    """An image's file, once it was read to see whether it is a document."""


@dataclass(frozen=True)
class ItemUnits:
    """What an item comes to under its plan."""

    units: Sequence[Unit]
    dropped: npt.NDArray[np.int64]
    """[dropped tokens]: the indices, among the item's tokens, of those that pruning takes out."""


class MediaItem:
    """What a prompt asks of each of its items. The defaults are for an item whose plan cannot change."""

    plan: MediaPlan
    """Before pruning. It is known once `fit` has run."""
    shrinks = False
    """Whether `fit` can make it smaller."""

    @property
    def billed(self) -> MediaPlan:
        """The plan as the user is told it: after pruning, and with all warnings."""
        return self.plan

    @property
    def nbytes(self) -> int:
        """About what the item takes in memory, at the most."""
        raise NotImplementedError

    def probe_again(self) -> None:
        """Corrects the item's probe by what decoding has found. `fit` must follow."""

    def fit(self, most_tokens: int | None, label_tokens: LabelTokens) -> None:
        """Plans the item as large as its options ask but within `most_tokens`, or else at its least."""

    def check(self) -> None:
        """Raises now what `load` would raise later."""

    def release_files(self) -> None:
        """Lets go of what can be fetched again."""

    def load(self) -> ItemUnits:
        raise NotImplementedError


class ProcessedItem(MediaItem):
    """An item that the user has processed or encoded. It is taken as it is."""

    def __init__(self, plan: MediaPlan, units: Sequence[Unit]) -> None:
        self.plan = plan
        self._units = units

    @property
    def nbytes(self) -> int:
        return sum(unit.nbytes for unit in self._units)

    def load(self) -> ItemUnits:
        return ItemUnits(self._units, np.empty(0, np.int64))


def with_warnings(plan: MediaPlan, *warnings: str) -> MediaPlan:
    """The plan with these warnings after its own. None stands twice."""
    if not warnings:
        return plan
    return dataclasses.replace(plan, warnings=tuple(dict.fromkeys((*plan.warnings, *warnings))))


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts an item's name before each refusal that is raised within."""
    try:
        with within_memory():
            yield
    except RequestError as error:
        raise RequestError(f"{name}: {error}", name) from None
