"""A request's media items: planned from their probes, and in the end turned into units, from a cache if possible."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import NO_PIXELS, ImageProbe, MediaPlan, Unit
from mirada.prompt.cache import Record
from mirada.prompt.options import BUDGET, Options
from mirada.prompt.pruning import dropped_count, least_changed
from mirada.prompt.source import Reading, Source

_BISECTIONS = 20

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


@dataclass(frozen=True)
class Loaded:
    units: Sequence[Unit]
    dropped: npt.NDArray[np.int64]


class Item:
    """One that was processed, or encoded, by the user. It is taken as it is."""

    def __init__(self, plan: MediaPlan, units: Sequence[Unit] = ()) -> None:
        self.plan, self._units = plan, units
        """Before pruning."""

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


class RawItem(Item):
    def __init__(self, name: str, source: Source, options: Options, reading: Reading, pruning: float) -> None:
        self._name, self._source, self._options, self._reading, self._pruning = name, source, options, reading, pruning
        self._loaded: tuple[MediaPlan, Loaded] | None = None
        super().__init__(self._plan(options.processor))

    @property
    def billed(self) -> MediaPlan:
        if not (count := dropped_count(self.plan, self._pruning)):
            return self.plan
        warning = f"video_pruning_rate drops {count} of the video's {self.plan.tokens} tokens"
        return dataclasses.replace(self.plan, tokens=self.plan.tokens - count, warnings=(*self.plan.warnings, warning))

    @property
    def nbytes(self) -> int:
        sides = (
            self.plan.size.width * self.plan.size.height,
            self.plan.source_size.width * self.plan.source_size.height,
        )
        return self._source.nbytes + 3 * sides[0] * len(self.plan.timestamps or [0]) + 4 * sides[1]

    def fit(self, tokens: int | None, extra: Cost) -> None:
        layout, own = self._options.layout, self._options.budget

        def fits(plan: MediaPlan) -> bool:
            billed = plan.tokens - dropped_count(plan, self._pruning)
            return (not isinstance(own, int) or billed <= own) and (tokens is None or billed + extra(plan) <= tokens)

        def shrunk(share: float) -> MediaPlan:
            return self._plan(layout.override(self._options.processor, layout.shrunk(whole, share)))

        with naming(self._name):
            self.plan = whole = self._plan(self._options.processor)
            if fits(whole):
                return
            best, low, high = shrunk(0), 0.0, 1.0
            for _ in range(_BISECTIONS):
                if fits(plan := shrunk(middle := (low + high) / 2)):
                    best, low = max(plan, best, key=lambda plan: plan.tokens), middle
                else:
                    high = middle
            if best.tokens < whole.tokens:
                frames = f", {len(best.timestamps)} frames" if best.timestamps else ""
                choice = f"{best.size.width}x{best.size.height}{frames}"
                warning = f"{BUDGET} chose {choice}: {best.tokens} tokens, not {whole.tokens}"
                self.plan = dataclasses.replace(best, warnings=(*best.warnings, warning))
            if isinstance(own, int):
                check.that(self.billed.tokens <= own, BUDGET, f"at least {self.billed.tokens} for this item", own)

    def check(self) -> None:
        with naming(self._name):
            if not self._source.is_sound and not self._recorded()[1]:
                self._source.check()

    def shed(self) -> None:
        self._source.shed()

    def load(self) -> Loaded:
        if self._loaded is None or self._loaded[0] != self.plan:
            with naming(self._name):
                self._loaded = self.plan, self._load()
        return self._loaded[1]

    def _load(self) -> Loaded:
        cache, timings = self._reading.cache, self._reading.timings
        key, record = self._recorded()
        with timings.stage("cache_lookup_time"):
            units = (self._pinned(record) or cache.pixels.get(key)) if record else None
        fresh = not (record and units)
        if not (record and units):
            with timings.stage("hf_processor_time"):
                made = self._options.layout.units(self._source.pictures(self.plan), self.plan)
                units = [keyed(unit, self._reading) for unit in made]
                record = Record.of(units, least_changed(units, dropped_count(self.plan, self._pruning)))
        with timings.stage("cache_lookup_time"):
            self._source.remember()
            if key and fresh:
                cache.put_record(key, record)
                cache.pixels.put(key, units, sum(unit.nbytes for unit in units))
            return Loaded([with_output(unit, self._reading) for unit in units], record.dropped)

    def _recorded(self) -> tuple[bytes | None, Record | None]:
        """The key of this content under this plan, and what it came to before."""
        if not (digest := self._source.digest()):
            return None, None
        key = hashlib.sha256(repr((digest, dataclasses.replace(self.plan, warnings=()), self._pruning)).encode())
        with self._reading.timings.stage("cache_lookup_time"):
            return key.digest(), self._reading.cache.record(key.digest())

    def _pinned(self, record: Record) -> Sequence[Unit] | None:
        """The units, if the output of each is cached."""
        units = []
        for key, tokens in zip(map(bytes, record.keys), record.tokens.tolist(), strict=True):
            if (encoded := self._reading.cache.output(key)) is None:
                return None
            units.append(Unit(NO_PIXELS, tokens, encoded=encoded, known_key=key))
        return units

    def _plan(self, options: Any) -> MediaPlan:
        layout, probe = self._options.layout, self._source.probe
        return layout.plan_image(probe, options) if isinstance(probe, ImageProbe) else layout.plan_video(probe, options)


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
        yield
    except RequestError as error:
        raise RequestError(f"{name}: {error}", name) from None
