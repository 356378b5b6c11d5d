"""An item that the engine processes itself: planned from its probe, and turned into units, from a cache if possible."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from mirada.core.checks import check_request as check
from mirada.core.media import NO_PIXELS, AudioProbe, ImageProbe, MediaPlan, Unit
from mirada.media.video import ProbeChanged
from mirada.prompt.cache import Record
from mirada.prompt.items import Cost, Item, Loaded, keyed, naming, warned, with_output
from mirada.prompt.options import BUDGET, Options
from mirada.prompt.pruning import dropped_count, least_changed
from mirada.prompt.source import Reading, Source

_BISECTIONS = 20
# Part of each record's key. Raise it when a file comes to other pixels or samples than in the last release, so that no
# disk cache serves the earlier reading. Units are keyed by their content, so unchanged ones are still found.
_READER_REVISION = 2
_UNHEARD = "the video's sound is left out, since this model takes no audio"

T = TypeVar("T")


def _until_settled(planning: Callable[[], T]) -> T:
    """The frames that a layout asks about may contradict the probe, and so every plan that was made from it."""
    while True:
        with contextlib.suppress(ProbeChanged):
            return planning()


class RawItem(Item):
    def __init__(
        self,
        name: str,
        source: Source,
        options: Options,
        reading: Reading,
        pruning: float,
        track: Source | None,
        warnings: Sequence[str],
    ) -> None:
        """`track` stands in for a video's own sound, and `warnings` are about how a video was given."""
        self._name, self._source, self._options, self._reading, self._pruning = name, source, options, reading, pruning
        self._track, self._sources = track, [source, track] if track else [source]
        self._warnings = warnings
        self._loaded: tuple[MediaPlan, Loaded] | None = None
        super().__init__(_until_settled(lambda: self._plan(options.processor)))
        self.shrinks = self.plan.type != "audio"

    @property
    def billed(self) -> MediaPlan:
        if self._pruning and self.plan.type == "video" and self.plan.sound is not None:
            return warned(self.plan, "video_pruning_rate does not apply to a video with sound")
        if not (count := dropped_count(self.plan, self._pruning)):
            return warned(self.plan, *self._source.found)
        warning = f"video_pruning_rate drops {count} of the video's {self.plan.tokens} tokens"
        return warned(dataclasses.replace(self.plan, tokens=self.plan.tokens - count), warning)

    @property
    def nbytes(self) -> int:
        sides = (
            self.plan.size.width * self.plan.size.height,
            self.plan.source_size.width * self.plan.source_size.height,
        )
        pictures = 3 * sides[0] * len(self.plan.timestamps or [0]) + 4 * sides[1]
        return sum(source.nbytes for source in self._sources) + pictures + 8 * len(self.plan.sound or ())

    def fit(self, tokens: int | None, extra: Cost) -> None:
        _until_settled(lambda: self._fit(tokens, extra))

    def _fit(self, tokens: int | None, extra: Cost) -> None:
        layout, own = self._options.layout, self._options.budget

        def fits(plan: MediaPlan) -> bool:
            billed = plan.tokens - dropped_count(plan, self._pruning)
            return (not isinstance(own, int) or billed <= own) and (tokens is None or billed + extra(plan) <= tokens)

        def shrunk(share: float) -> MediaPlan:
            return self._plan(layout.override(self._options.processor, layout.shrunk(whole, share)))

        def largest_that_fits() -> MediaPlan:
            best, low, high = shrunk(0), 0.0, 1.0
            for _ in range(_BISECTIONS):
                if fits(plan := shrunk(middle := (low + high) / 2)):
                    best, low = max(plan, best, key=lambda plan: plan.tokens), middle
                else:
                    high = middle
            return best

        with naming(self._name):
            self.plan = whole = self._plan(self._options.processor)
            if fits(whole):
                return
            if self.shrinks and (best := largest_that_fits()).tokens < whole.tokens:
                frames = f", {len(best.timestamps)} frames" if best.timestamps else ""
                choice = f"{best.size.width}x{best.size.height}{frames}"
                self.plan = warned(best, f"{BUDGET} chose {choice}: {best.tokens} tokens, not {whole.tokens}")
            if isinstance(own, int):
                check.that(self.billed.tokens <= own, BUDGET, f"at least {self.billed.tokens} for this item", own)

    def check(self) -> None:
        with naming(self._name):
            if (source := self._sources[-1]).unchecked and not self._recorded()[1]:
                source.check(self._span())

    def shed(self) -> None:
        self._loaded = None
        for source in self._sources:
            source.shed()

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
                units = [keyed(unit, self._reading) for unit in self._made()]
                record = Record.of(units, least_changed(units, dropped_count(self.plan, self._pruning)))
        with timings.stage("cache_lookup_time"):
            for source in self._sources:
                source.remember()
            # An item with warnings from decoding is decoded each time, so that they are never lost.
            if key and fresh and not self._source.found:
                cache.put_record(key, record)
                cache.pixels.put(key, units, sum(unit.nbytes for unit in units))
            return Loaded([with_output(unit, self._reading) for unit in units], record.dropped)

    def _made(self) -> Iterator[Unit]:
        layout = self._options.layout
        if self.plan.type != "audio":
            yield from layout.units(self._source.pictures(self.plan.timestamps or ()), self.plan)
        if (span := self._span()) is not None:
            yield from layout.sound_units(self._sources[-1].samples(span), self.plan)

    def _span(self) -> range | None:
        """The plan's samples, counted in the whole recording."""
        probe, span = self._source.probe, self.plan.sound
        if span is None or not isinstance(probe, AudioProbe):
            return span
        first = self._options.heard(probe).start
        return range(first + span.start, first + span.stop)

    def _recorded(self) -> tuple[bytes | None, Record | None]:
        """The key of this content under this plan, and what it came to before."""
        digests = [source.digest() for source in self._sources]
        if not all(digests):
            return None, None
        plan = dataclasses.replace(self.plan, warnings=(), sound=self._span())
        key = hashlib.sha256(repr((_READER_REVISION, *digests, plan, self._pruning)).encode())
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
        if isinstance(probe, ImageProbe):
            plan = layout.plan_image(probe, options)
            return warned(dataclasses.replace(plan, page=probe.page), *probe.warnings) if probe.page else plan
        if isinstance(probe, AudioProbe):
            part = dataclasses.replace(probe, samples=len(self._options.heard(probe)))
            return warned(layout.plan_audio(part, options), *probe.warnings)
        if self._track and isinstance(self._track.probe, AudioProbe):
            probe = dataclasses.replace(probe, sound=self._track.probe)
        plan = layout.plan_video(dataclasses.replace(probe, ask=self._source.ask), options)
        if probe.has_sound and "audio" not in layout.placeholders:
            plan = warned(plan, _UNHEARD)
        return warned(plan, *self._warnings, *(probe.sound.warnings if probe.sound else ()))
