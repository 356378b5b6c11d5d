"""From one entry of a request to its items, whether it is a file, a uuid, or values that the user has processed."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.media import MediaPlan, Unit
from mirada.families.precomputed import is_precomputed, read_precomputed
from mirada.media.stamp import Stamp
from mirada.media.video import is_jpeg_frames, timed_jpeg_frames
from mirada.prompt.items import Item, MediaInput, RawItem, keyed, naming, with_output
from mirada.prompt.options import Options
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


def open_entry(given: MediaInput, options: Options, reading: Reading, pruning: float) -> Opened:
    key, own = (given.modality, given.uuid, reading.salt), dict(given.options)

    def binding(snapshot: Callable[[], tuple[Any, int]]) -> Callable[[], None]:
        named = given.uuid is not None and given.data is not None
        return lambda: reading.cache.uuids.put(key, *snapshot()) if named else None

    with naming(given.name):
        reading.go_on()
        data = given.data if given.data is not None or given.uuid is None else _cached(key, reading)
        if isinstance(data, _Processed) or is_precomputed(options.layout, data):
            check.names("option for processed media", own, ())
            with reading.timings.stage("media_decode_time"):
                if not isinstance(data, _Processed):
                    data = _Processed(read_precomputed(options.layout, given.modality, data))
            size = sum(unit.nbytes for _, units in data.entries for unit in units)
            return Opened(_items_of(data, reading, pruning), binding(lambda: (data, size)))
        frames = None
        if given.modality == "video" and is_jpeg_frames(data):
            with reading.timings.stage("fetch_time"):
                frames = timed_jpeg_frames(data, own.pop("fps", options.reader_fps), reading.limits)
        own_options, source = options.for_part(own), Source(given.modality, frames or data, reading)
        item = RawItem(given.name, source, own_options, reading, pruning)
        return Opened([item], binding(lambda: (data, len(data)) if frames else (source.snapshot(), source.nbytes)))


def _cached(key: tuple[str, str, str | None], reading: Reading) -> Any:
    data = reading.cache.uuids.get(key)
    if data is None or (isinstance(data, Stamp) and not data.holds()):
        raise RequestError(f"the uuid {show(key[1])} is not cached; send the data with it")
    return data


def _items_of(processed: _Processed, reading: Reading, pruning: float) -> list[Item]:
    items = []
    for plan, units in processed.entries:
        if pruning and plan.type == "video":
            warning = "video_pruning_rate does not apply to processed media"
            plan = dataclasses.replace(plan, warnings=(*plan.warnings, warning))
        items.append(Item(plan, [with_output(keyed(unit, reading), reading) for unit in units]))
    return items
