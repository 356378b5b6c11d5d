"""Processor options, laid over each other in the order checkpoint, engine, request, part."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.media import WHITE, AudioProbe, Colour
from mirada.families.base import Layout
from mirada.families.frames import FrameOptions
from mirada.media.document import MAX_DPI, page_ranges

BUDGET = "max_media_tokens"
DOCUMENT_KEYS = ("pages", "dpi")
_BACKGROUND = "rgba_background_color"
_ENDS = ("start", "end")


def present(name: str, values: Any) -> dict[str, Any]:
    """Null means absent."""
    check.that(values is None or isinstance(values, Mapping), name, "a dict", values)
    return {key: value for key, value in (values or {}).items() if value is not None}


@dataclass(frozen=True)
class Options:
    layout: Layout
    processor: Any
    """In the family's own form."""
    budget: int | Literal["fit"] | None = None
    """For all of a prompt's media together, or on a part for that item."""
    reader_fps: Any = None
    """The `fps` of the nearest `media_io_kwargs`, where vLLM's clients state the rate of JPEG frames."""
    stated_fps: Any = None
    """The nearest `fps` of any kind. It is taken as the rate of frames that come without metadata."""
    start: float = 0
    end: float = math.inf
    """In seconds: the part of a recording that is heard. A video's are among the family's options."""
    document: Mapping[str, Any] = field(default_factory=dict)
    """Some of DOCUMENT_KEYS."""
    background: Colour = WHITE
    """What shows through an image's transparent pixels."""

    def over(self, mm_processor_kwargs: Any, media_io_kwargs: Any = None) -> "Options":
        """With those of the engine, of a request or of a part laid over these."""
        given, processor = present("mm_processor_kwargs", mm_processor_kwargs), self.processor
        if isinstance(rates := given.get("fps"), list | tuple):  # qwen_vl_utils gives one for each video
            same = all(isinstance(rate, int | float) and rate == rates[0] for rate in rates)
            check.that(same, "fps", "one rate for all videos; a video's part can have its own", rates)
            given = present("mm_processor_kwargs", given | {"fps": next(iter(rates), None)})
        budget = given.pop(BUDGET, self.budget)
        valid = budget is None or (budget >= 1 if is_int(budget) else isinstance(budget, str) and budget == "fit")
        check.that(valid, BUDGET, "a number of tokens or 'fit'", budget)
        reading = present("media_io_kwargs", media_io_kwargs)
        check.names("key of media_io_kwargs", reading, ["image", "video", "audio", "file"])
        frames, takes = _frame_options(reading.get("video")), self.layout.placeholders
        if frames and "video" in takes:
            processor = self.layout.override(processor, frames)
        ends = {"start": self.start, "end": self.end} | _ends(reading.get("audio"), given)
        if "audio" in takes and "video" not in takes:
            given = {name: value for name, value in given.items() if name not in _ENDS}
        document = {**self.document, **document_options(reading.get("file"))}
        processor = self.layout.override(processor, given)
        rate, background = given.get("fps", frames.get("fps", self.stated_fps)), _background(reading.get("image"))
        return Options(
            self.layout,
            processor,
            budget,
            frames.get("fps"),
            rate,
            **ends,
            document=document,
            background=background or self.background,
        )

    def for_part(self, given: Mapping[str, Any]) -> "Options":
        own = dict(given)
        check.choice("detail", detail := own.pop("detail", "auto"), ("auto", "low", "high", "original"))
        check.that(own.get(BUDGET) != "fit", BUDGET, "a number on a part; 'fit' is for a whole request", "fit")
        processor = self.layout.low_detail(self.processor) if detail == "low" else self.processor
        return dataclasses.replace(self, processor=processor, budget=None).over(own)

    def heard(self, probe: AudioProbe) -> range:
        """The samples from `start` up to `end`: at least one."""
        check.that(self.start < self.end, "start", f"before end, {self.end:g}", self.start)
        seconds = probe.samples / probe.rate
        check.that(self.start < seconds, "start", f"before the end of the audio, at {seconds:g} seconds", self.start)
        first = min(round(self.start * probe.rate), probe.samples - 1)
        return range(first, max(first + 1, round(min(self.end, seconds) * probe.rate)))


def document_options(given: Any) -> dict[str, Any]:
    options = present("media_io_kwargs.file", given)
    check.names("key of media_io_kwargs.file", options, DOCUMENT_KEYS)
    if "pages" in options:
        page_ranges(options["pages"])
    if "dpi" in options:
        check.number("dpi", options["dpi"], 1, MAX_DPI)
    return options


def _background(reading: Any) -> Colour | None:
    reading = present("media_io_kwargs.image", reading)
    check.names("key of media_io_kwargs.image", reading, [_BACKGROUND])
    if (colour := reading.get(_BACKGROUND)) is None:
        return None
    valid = isinstance(colour, list | tuple) and len(colour) == 3 and all(is_int(c) and 0 <= c <= 255 for c in colour)
    check.that(valid, _BACKGROUND, "three integers from 0 to 255", colour)
    red, green, blue = map(int, colour)
    return red, green, blue


def _ends(reading: Any, given: Mapping[str, Any]) -> dict[str, float]:
    """From media_io_kwargs.audio and the processor's options. Every file goes through PyAV, whatever audio_backend."""
    reading = present("media_io_kwargs.audio", reading)
    check.names("key of media_io_kwargs.audio", reading, (*_ENDS, "audio_backend"))
    ends = {name: value for name, value in {**reading, **given}.items() if name in _ENDS}
    for name, value in ends.items():
        check.number(name, value, 0)
    return ends


def _frame_options(reading: Any) -> dict[str, Any]:
    frames = present("media_io_kwargs.video", reading)
    check.names("key of media_io_kwargs.video", frames, FrameOptions.NAMES)
    for name in ("fps", "num_frames"):
        if isinstance(frames.get(name), int | float) and frames[name] == -1:
            del frames[name]  # vLLM's way to leave the choice to the processor
    if "fps" in frames and "num_frames" in frames:  # in vLLM's reader, the smaller count wins
        frames["max_frames"] = frames.pop("num_frames")
    elif "num_frames" in frames:  # it still caps a rate that is given to the processor
        frames.setdefault("max_frames", frames["num_frames"])
    return frames
