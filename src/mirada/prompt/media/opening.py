"""From one input of a request to its items: a file is opened and probed, and processed values are read."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import MediaPlan, Unit
from mirada.families.precomputed import is_precomputed, read_precomputed
from mirada.media.video.opening import is_jpeg_frames, timed_jpeg_frames
from mirada.prompt.media.context import MediaContext
from mirada.prompt.media.items import MediaInput, MediaItem, ProcessedItem, naming, with_warnings
from mirada.prompt.media.options import MediaOptions
from mirada.prompt.media.raw_item import RawItem
from mirada.prompt.media.stages.content import open_content
from mirada.prompt.media.stages.cutting import with_cached_output, with_key
from mirada.prompt.media.stages.pages import PageReader
from mirada.prompt.media.stages.readers import AudioReader, ImageReader, MediaReader, VideoReader
from mirada.prompt.media.uuids import UuidBinding, data_of

_READERS: Mapping[str, type[MediaReader[Any]]] = {"image": ImageReader, "video": VideoReader, "audio": AudioReader}


@dataclass(frozen=True)
class OpenedInput:
    items: Sequence[MediaItem]
    """There is one, unless a dict of processed values describes several."""
    bindings: Sequence[UuidBinding]


@dataclass(frozen=True)
class _ProcessedValues:
    """Values that the user has processed, once they are read. A uuid stands for this."""

    items: Sequence[tuple[MediaPlan, Sequence[Unit]]]


def open_input(given: MediaInput, options: MediaOptions, context: MediaContext, pruning_rate: float) -> OpenedInput:
    """`options` are those of the request."""
    with naming(given.name):
        data = data_of(given, context)
        if _is_processed(data, options):
            return _open_processed(given, data, options, context, pruning_rate)
        return _open_raw(given, data, options, context, pruning_rate)


def _open_raw(
    given: MediaInput, data: Any, options: MediaOptions, context: MediaContext, pruning_rate: float
) -> OpenedInput:
    part_options = dict(given.options)
    jpeg_url = data if given.modality == "video" and is_jpeg_frames(data) else None
    if jpeg_url:
        fps = part_options.pop("fps", options.reader_fps)
        with context.timings.stage("fetch_time"):
            data = timed_jpeg_frames(jpeg_url, fps, context.limits)
    options = options.for_part(part_options)
    warnings = []
    if given.modality == "video" and options.stated_fps and _lacks_metadata(data):
        data = data, {"fps": options.stated_fps}
        warnings.append(f"the frames have no metadata, so fps, {options.stated_fps:g}, is taken as their rate")

    reader = _probe(given, data, options, context)
    if jpeg_url:
        # The URL states no rate, so a later request may give it another.
        bindings = [UuidBinding(given, context, lambda: (jpeg_url, len(jpeg_url)))]
    else:
        bindings = [UuidBinding(given, context, functools.partial(_snapshot, reader))]
    soundtrack = None
    if given.sound:
        soundtrack = _probe_soundtrack(given.sound, options, context)
        bindings.append(UuidBinding(given.sound, context, functools.partial(_snapshot, soundtrack)))
    item = RawItem(given.name, reader, soundtrack, options, context, pruning_rate, warnings)
    return OpenedInput([item], bindings)


def _probe(given: MediaInput, data: Any, options: MediaOptions, context: MediaContext) -> MediaReader[Any]:
    layout = options.layout
    hears = given.modality == "audio" or (given.modality == "video" and layout.wants_sound(options.processor))
    if given.sound and not hears:
        raise RequestError("the video comes with audio, but the processor's options do not ask for its sound")
    if isinstance(data, PageReader):
        return data
    content = open_content(given.modality, data, context, given.fetched)
    rate = layout.sample_rate if hears and not given.sound else None
    return _READERS[given.modality](content, context, rate)


def _probe_soundtrack(given: MediaInput, options: MediaOptions, context: MediaContext) -> AudioReader:
    with naming(given.name):
        data = data_of(given, context)
        if _is_processed(data, options):
            raise RequestError("a video's sound is a file or (samples, rate), not processed values")
        return AudioReader(open_content("audio", data, context), context, options.layout.sample_rate)


def _lacks_metadata(video: Any) -> bool:
    if isinstance(video, list):
        return bool(video) and not isinstance(video[-1], Mapping | None)
    return getattr(video, "ndim", None) == 4


def _snapshot(reader: MediaReader[Any]) -> tuple[Any, int]:
    content = reader.snapshot()
    return content, len(content) if isinstance(content, bytes) else reader.nbytes


def _is_processed(data: Any, options: MediaOptions) -> bool:
    return isinstance(data, _ProcessedValues) or is_precomputed(options.layout, data)


def _open_processed(
    given: MediaInput, data: Any, options: MediaOptions, context: MediaContext, pruning_rate: float
) -> OpenedInput:
    unusable = [*given.options, "audio"] if given.sound else given.options
    check.names("option for processed media", unusable, ())
    if isinstance(data, _ProcessedValues):
        values = data
    else:
        with context.timings.stage("media_decode_time"):
            values = _ProcessedValues(read_precomputed(options.layout, given.modality, data))

    items = []
    nbytes = 0
    for plan, units in values.items:
        if plan.type == "video" and pruning_rate:
            plan = with_warnings(plan, "video_pruning_rate does not apply to processed media")
        if plan.type == "video" and options.layout.wants_sound(options.processor):
            plan = with_warnings(plan, "a processed video has no sound, so only its pictures are used")
        items.append(ProcessedItem(plan, [with_cached_output(with_key(unit, context), context) for unit in units]))
        nbytes += sum(unit.nbytes for unit in units)
    return OpenedInput(items, [UuidBinding(given, context, lambda: (values, nbytes))])
