"""A request's media items, as they were given and as a prompt holds them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.core.errors import RequestError
from mirada.core.media import NO_PIXELS, MediaPlan, Unit
from mirada.media.memory import within_memory
from mirada.prompt.source import Reading

Cost = Callable[[MediaPlan], int]
"""The tokens that an item costs besides its media tokens."""


@dataclass(frozen=True)
class MediaInput:
    modality: str
    data: Any
    """None where only a uuid was sent."""
    name: str
    """Where the user put it, for messages."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Processor options for this item alone."""
    uuid: Any = None
    sound: "MediaInput | None" = None
    """A video's, where it comes apart from the frames."""
    fetched: bytes | None = None
    """An image's file, once it was read to see whether it is a document."""


@dataclass(frozen=True)
class Loaded:
    units: Sequence[Unit]
    dropped: npt.NDArray[np.int64]


class Item:
    """One that was processed, or encoded, by the user. It is taken as it is."""

    def __init__(self, plan: MediaPlan, units: Sequence[Unit] = ()) -> None:
        self.plan, self._units = plan, units
        """Before pruning."""
        self.shrinks = False

    @property
    def billed(self) -> MediaPlan:
        return self.plan

    @property
    def nbytes(self) -> int:
        return sum(unit.nbytes for unit in self._units)

    def fit(self, tokens: int | None, extra: Cost) -> None:
        """Plans the item anew, as large as its options ask but within `tokens`, or else at its least."""

    def check(self) -> None:
        """Raises now what `load` would raise later."""

    def shed(self) -> None:
        """Lets go of what can be fetched again."""

    def load(self) -> Loaded:
        """Raises `ProbeChanged` if the file is not what it seemed; `fit` then gives the corrected plan."""
        return Loaded(self._units, np.empty(0, np.int64))


def warned(plan: MediaPlan, *warnings: str) -> MediaPlan:
    return dataclasses.replace(plan, warnings=tuple(dict.fromkeys((*plan.warnings, *warnings)))) if warnings else plan


def keyed(unit: Unit, reading: Reading) -> Unit:
    """Hashed here, not in the step loop."""
    with reading.timings.stage("hashing_time"):
        return dataclasses.replace(unit, known_key=dataclasses.replace(unit, salt=reading.salt).key)


def with_output(unit: Unit, reading: Reading) -> Unit:
    with reading.timings.stage("cache_lookup_time"):
        encoded = unit.encoded or reading.cache.output(unit.key)
    return dataclasses.replace(unit, data=NO_PIXELS, encoded=encoded) if encoded else unit


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        with within_memory():
            yield
    except RequestError as error:
        raise RequestError(f"{name}: {error}", name) from None
