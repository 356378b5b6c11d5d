"""An item that the engine processes itself: it is planned, and then decoded and cut unless a cache has the result."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

from mirada.core.media import NO_PIXELS, MediaPlan, Unit
from mirada.prompt.media.cache import Probe, UnitRecord
from mirada.prompt.media.context import MediaContext
from mirada.prompt.media.items import ItemUnits, LabelTokens, MediaItem, naming, with_warnings
from mirada.prompt.media.options import MediaOptions
from mirada.prompt.media.pruning import dropped_count, least_changed
from mirada.prompt.media.stages.cutting import cut_pictures, cut_sound, with_cached_output
from mirada.prompt.media.stages.planning import MediaPlanner
from mirada.prompt.media.stages.readers import AudioReader, ImageReader, MediaReader, VideoReader

READER_REVISION = 2
"""Part of each record's key. Raise it when a file comes to other pixels or samples than in the last release, so that no
disk cache serves the earlier reading. Units are keyed by their content, so unchanged ones are still found."""


class RawItem(MediaItem):
    def __init__(
        self,
        name: str,
        reader: MediaReader[Any],
        soundtrack: AudioReader | None,
        options: MediaOptions,
        context: MediaContext,
        pruning_rate: float,
        video_warnings: Sequence[str],
    ) -> None:
        """`soundtrack` stands in for a video's own sound, and `video_warnings` are about how a video was given."""
        self._name = name
        self._reader = reader
        self._soundtrack = soundtrack
        self._readers = [reader, soundtrack] if soundtrack else [reader]
        self._options = options
        self._context = context
        self._pruning_rate = pruning_rate
        self._video_warnings = video_warnings
        self._loaded: ItemUnits | None = None
        self._loaded_plan: MediaPlan | None = None
        self.shrinks = not isinstance(reader, AudioReader)

    # ---- Probe and plan

    def probe_again(self) -> None:
        with naming(self._name):
            for reader in self._readers:
                reader.probe_again()

    def fit(self, most_tokens: int | None, label_tokens: LabelTokens) -> None:
        planner = MediaPlanner(self._probe(), self._options, self._pruning_rate, self._video_warnings)
        with naming(self._name):
            self.plan = planner.plan(most_tokens, label_tokens)

    def _probe(self) -> Probe:
        if not isinstance(self._reader, VideoReader):
            return self._reader.probe
        sound = self._soundtrack.probe if self._soundtrack else self._reader.probe.sound
        return dataclasses.replace(self._reader.probe, sound=sound, ask=self._reader.ask)

    @property
    def billed(self) -> MediaPlan:
        plan = self.plan
        if self._pruning_rate and plan.type == "video" and plan.sound is not None:
            return with_warnings(plan, "video_pruning_rate does not apply to a video with sound")
        dropped = dropped_count(plan, self._pruning_rate)
        if not dropped:
            return with_warnings(plan, *self._reader.warnings)
        warning = f"video_pruning_rate drops {dropped} of the video's {plan.tokens} tokens"
        return with_warnings(dataclasses.replace(plan, tokens=plan.tokens - dropped), warning)

    @property
    def nbytes(self) -> int:
        plan = self.plan
        frames = len(plan.timestamps) if plan.timestamps else 1
        resized = 3 * plan.size.width * plan.size.height * frames
        one_at_full_size = 4 * plan.source_size.width * plan.source_size.height
        samples_and_features = 8 * len(plan.sound or ())
        return sum(reader.nbytes for reader in self._readers) + resized + one_at_full_size + samples_and_features

    # ---- Decode and cut

    def load(self) -> ItemUnits:
        """The units are kept, since a prompt that is planned again for another item's sake loads each item anew."""
        if self._loaded is None or self._loaded_plan != self.plan:
            with naming(self._name):
                self._loaded = self._from_cache_or_file()
            self._loaded_plan = self.plan
        return self._loaded

    def _decode_and_cut(self) -> list[Unit]:
        layout = self._options.layout
        units = []
        if not isinstance(self._reader, AudioReader):
            pictures = self._reader.pictures(self.plan.timestamps or ())
            units += cut_pictures(pictures, self.plan, layout, self._context)
        span = self._sound_span()
        if span is not None:
            samples = (self._soundtrack or self._reader).samples(span)
            units += cut_sound(samples, self.plan, layout, self._context)
        return units

    def _sound_span(self) -> range | None:
        """The plan's samples, counted from the start of the whole recording."""
        span = self.plan.sound
        if span is None or not isinstance(self._reader, AudioReader):
            return span
        first = self._options.heard(self._reader.probe).start
        return range(first + span.start, first + span.stop)

    def check(self) -> None:
        """Decodes an image or a sound that may have damage. Damage in a video's frames would only change its plan."""
        reader = self._soundtrack or self._reader
        span = self._sound_span()
        if reader.has_decoded_before or not (span or isinstance(reader, ImageReader)):
            return
        with naming(self._name):
            if self._find_record(self._record_key()):
                return
            if span:
                reader.samples(span)
            elif isinstance(reader, ImageReader):
                reader.decode()

    def release_files(self) -> None:
        self._loaded = None
        for reader in self._readers:
            reader.release_file()

    # ---- The caches, which let a known item skip those two stages

    def _from_cache_or_file(self) -> ItemUnits:
        timings = self._context.timings
        key = self._record_key()
        cached = self._find_units(key)
        if cached:
            loaded = cached
        else:
            with timings.stage("hf_processor_time"):
                units = self._decode_and_cut()
                loaded = ItemUnits(units, least_changed(units, dropped_count(self.plan, self._pruning_rate)))
        with timings.stage("cache_lookup_time"):
            for reader in self._readers:
                reader.cache_probe()
            # An item with warnings from decoding is decoded each time, so that they are never lost.
            if key and not cached and not self._reader.warnings:
                self._context.cache.put_units(key, loaded.units, loaded.dropped)
            return ItemUnits([with_cached_output(unit, self._context) for unit in loaded.units], loaded.dropped)

    def _record_key(self) -> bytes | None:
        """The key of this content under this plan, or None if the content has no digest or a record would not pay."""
        is_its_own_unit = self.plan.type == "image" and self.plan.units == 1 and self.plan.size == self.plan.source_size
        if self._reader.is_given and is_its_own_unit:
            return None  # Its digest would hash the very pixels that the unit's key does.
        digests = [reader.digest() for reader in self._readers]
        if not all(digests):
            return None
        plan = dataclasses.replace(self.plan, warnings=(), sound=self._sound_span())
        return hashlib.sha256(repr((READER_REVISION, *digests, plan, self._pruning_rate)).encode()).digest()

    def _find_record(self, key: bytes | None) -> UnitRecord | None:
        if key is None:
            return None
        with self._context.timings.stage("cache_lookup_time"):
            return self._context.cache.record(key)

    def _find_units(self, key: bytes | None) -> ItemUnits | None:
        """The units with the encoder's output, or failing that with their pixels."""
        record = self._find_record(key)
        if record is None:
            return None
        with self._context.timings.stage("cache_lookup_time"):
            units = self._encoded_units(record) or self._context.cache.pixels.get(key)
        return ItemUnits(units, record.dropped) if units else None

    def _encoded_units(self, record: UnitRecord) -> Sequence[Unit] | None:
        """None unless the output of every unit is cached."""
        units = []
        for own_key, tokens in zip(map(bytes, record.keys), record.tokens.tolist(), strict=True):
            key = self._context.output_key(own_key)
            encoded = self._context.cache.output(key)
            if encoded is None:
                return None
            units.append(Unit(NO_PIXELS, tokens, encoded=encoded, known_key=key))
        return units
