"""From one entry of a request to its items, whether it is a file, a uuid, or values that the user has processed."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.media import MediaPlan, Unit
from mirada.families.precomputed import is_precomputed, read_precomputed
from mirada.media.document import Document
from mirada.media.sources import is_source
from mirada.media.stamp import Stamp
from mirada.media.video import is_jpeg_frames, timed_jpeg_frames
from mirada.prompt.items import Item, MediaInput, keyed, naming, warned, with_output
from mirada.prompt.options import Options
from mirada.prompt.pages import Page, fetch, pages_of
from mirada.prompt.raw_item import RawItem
from mirada.prompt.source import Reading, Source

MAX_UUID_LENGTH = 1024


@dataclass(frozen=True)
class Opened:
    items: Sequence[Item]
    """One, unless a dict of processed values describes several."""
    bind: Callable[[], None]
    """Makes the entry's uuid stand for its content. Called once the prompt is known to be good."""


@dataclass(frozen=True)
class _Processed:
    entries: Sequence[tuple[MediaPlan, Sequence[Unit]]]


def with_earlier_data(media: Sequence[MediaInput], salt: str | None, sent: dict[Any, Any]) -> list[MediaInput]:
    """A uuid may refer to data earlier in the same call, which is not cached yet. `sent` keeps track of that."""
    resolved = []
    for given in media:
        if given.uuid is not None:
            valid = isinstance(given.uuid, str) and len(given.uuid) <= MAX_UUID_LENGTH
            check.that(valid, f"{given.name}: uuid", f"a string of at most {MAX_UUID_LENGTH} characters", given.uuid)
            key = given.modality, given.uuid, salt
            if given.data is not None:
                sent[key] = given.data
            elif key in sent:
                given = dataclasses.replace(given, data=sent[key], uuid=None)
        resolved.append(given)
    return resolved


def with_pages(media: Sequence[MediaInput], options: Options, reading: Reading) -> list[MediaInput]:
    """A document gives way to its pages, which all have its name."""
    entries: list[MediaInput] = []
    for given in media:
        with naming(given.name):
            entries += _pages_or_itself(given, options, reading) if given.modality == "image" else [given]
        reading.limits.check("items", len(entries), f"the prompt has at least {len(entries)} media items")
    return entries


def _pages_or_itself(given: MediaInput, options: Options, reading: Reading) -> list[MediaInput]:
    origin = _data_of(given, reading)
    if not (is_source(origin) or isinstance(origin, Document)):
        return [given]
    data, own, uuid = fetch(origin, reading), dict(given.options), None if given.data is None else given.uuid
    if not (pages := pages_of(origin, data, own, options, reading)):
        return [dataclasses.replace(given, data=origin, options=own, uuid=uuid, fetched=data)]
    return [MediaInput("image", page, given.name, own, uuid if page is pages[0] else None) for page in pages]


def open_entry(given: MediaInput, options: Options, reading: Reading, pruning: float) -> Opened:
    own, layout = dict(given.options), options.layout
    with naming(given.name):
        data = _data_of(given, reading)
        if isinstance(data, _Processed) or is_precomputed(layout, data):
            check.names("option for processed media", [*own, *["audio"] * bool(given.sound)], ())
            with reading.timings.stage("media_decode_time"):
                if not isinstance(data, _Processed):
                    data = _Processed(read_precomputed(layout, given.modality, data))
            size = sum(unit.nbytes for _, units in data.entries for unit in units)
            return Opened(_items_of(data, options, reading, pruning), _binding(given, reading, lambda: (data, size)))
        frames = None
        if given.modality == "video" and is_jpeg_frames(data):
            with reading.timings.stage("fetch_time"):
                frames = timed_jpeg_frames(data, own.pop("fps", options.reader_fps), reading.limits)
        options, warnings = options.for_part(own), []
        if given.modality == "video" and options.stated_fps and _lacks_metadata(data):
            data = data, {"fps": options.stated_fps}
            warnings.append(f"the frames have no metadata, so fps, {options.stated_fps:g}, is taken as their rate")
        hears = given.modality == "audio" or (given.modality == "video" and layout.wants_sound(options.processor))
        if given.sound and not hears:
            raise RequestError("the video comes with audio, but the processor's options do not ask for its sound")
        rate = layout.sample_rate if hears and not given.sound else None
        source = (
            data if isinstance(data, Page) else Source(given.modality, frames or data, reading, rate, given.fetched)
        )
        binds = [_binding(given, reading, lambda: (data, len(data)) if frames else _kept(source))]
        track = None
        if given.sound:
            track = _open_track(given.sound, options, reading)
            binds.append(_binding(given.sound, reading, lambda: _kept(track)))
        item = RawItem(given.name, source, options, reading, pruning, track, warnings)

    def bind() -> None:
        for one in binds:
            one()

    return Opened([item], bind)


def _lacks_metadata(video: Any) -> bool:
    if isinstance(video, list):
        return bool(video) and not isinstance(video[-1], Mapping | None)
    return getattr(video, "ndim", None) == 4


def _open_track(given: MediaInput, options: Options, reading: Reading) -> Source:
    with naming(given.name):
        data = _data_of(given, reading)
        if isinstance(data, _Processed) or is_precomputed(options.layout, data):
            raise RequestError("a video's sound is a file or (samples, rate), not processed values")
        return Source("audio", data, reading, options.layout.sample_rate)


def _data_of(given: MediaInput, reading: Reading) -> Any:
    reading.go_on()
    if given.data is not None:
        return given.data
    if given.uuid is None:
        raise RequestError("it is None, and has no uuid to stand for it")
    data = reading.cache.uuids.get((given.modality, given.uuid, reading.salt))
    if data is None or (isinstance(data, Stamp) and not data.holds()):
        raise RequestError(f"the uuid {show(given.uuid)} is not cached; send the data with it")
    return data


def _kept(source: Source) -> tuple[Any, int]:
    snapshot = source.snapshot()
    return snapshot, len(snapshot) if isinstance(snapshot, bytes) else source.nbytes


def _binding(given: MediaInput, reading: Reading, snapshot: Callable[[], tuple[Any, int]]) -> Callable[[], None]:
    key, named = (given.modality, given.uuid, reading.salt), given.uuid is not None and given.data is not None
    return lambda: reading.cache.uuids.put(key, *snapshot()) if named else None


def _items_of(processed: _Processed, options: Options, reading: Reading, pruning: float) -> list[Item]:
    items = []
    for plan, units in processed.entries:
        if pruning and plan.type == "video":
            plan = warned(plan, "video_pruning_rate does not apply to processed media")
        if plan.type == "video" and options.layout.wants_sound(options.processor):
            plan = warned(plan, "a processed video has no sound, so only its pictures are used")
        items.append(Item(plan, [with_output(keyed(unit, reading), reading) for unit in units]))
    return items
