"""Processor options, laid over each other in the order checkpoint, engine, request, part."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.media import WHITE, AudioProbe, Colour
from mirada.families.base import Layout
from mirada.families.parts.video.frames import FrameOptions
from mirada.media.document.item import MAX_DPI, page_ranges

BUDGET = "max_media_tokens"
DOCUMENT_KEYS = ("pages", "dpi")
_BACKGROUND = "rgba_background_color"
_ENDS = ("start", "end")


def present(name: str, values: Any) -> dict[str, Any]:
    """A copy of the dict without its null values, since null means absent. `name` is for the refusal."""
    check.that(values is None or isinstance(values, Mapping), name, "a dict", values)
    return {key: value for key, value in (values or {}).items() if value is not None}


@dataclass(frozen=True)
class MediaOptions:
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
    """`pages` and `dpi`, where they are given."""
    background: Colour = WHITE
    """What shows through an image's transparent pixels."""

    def over(self, mm_processor_kwargs: Any, media_io_kwargs: Any = None) -> "MediaOptions":
        """These options, with those of the engine, of a request or of a part laid over them."""
        given = _with_one_fps(present("mm_processor_kwargs", mm_processor_kwargs))
        budget = given.pop(BUDGET, self.budget)
        _check_budget(budget)
        media_io = present("media_io_kwargs", media_io_kwargs)
        check.names("key of media_io_kwargs", media_io, ["image", "video", "audio", "file"])
        modalities = self.layout.placeholders

        processor = self.processor
        frames = _frame_options(media_io.get("video"))
        if frames and "video" in modalities:
            processor = self.layout.override(processor, frames)
        ends = _audio_ends(media_io.get("audio"), given)
        if "audio" in modalities and "video" not in modalities:
            # Only a layout that takes video knows these two names.
            given = {name: value for name, value in given.items() if name not in _ENDS}
        document = {**self.document, **document_options(media_io.get("file"))}
        return MediaOptions(
            layout=self.layout,
            processor=self.layout.override(processor, given),
            budget=budget,
            reader_fps=frames.get("fps"),
            stated_fps=given.get("fps", frames.get("fps", self.stated_fps)),
            start=ends.get("start", self.start),
            end=ends.get("end", self.end),
            document=document,
            background=_background(media_io.get("image")) or self.background,
        )

    def for_part(self, given: Mapping[str, Any]) -> "MediaOptions":
        """A request's options, with those of one part of a message laid over them. The request's budget is left out."""
        return self._for_part(given) if given else self._for_plain_part

    @functools.cached_property
    def _for_plain_part(self) -> "MediaOptions":
        return self._for_part({})

    def _for_part(self, given: Mapping[str, Any]) -> "MediaOptions":
        own = dict(given)
        detail = own.pop("detail", "auto")
        check.choice("detail", detail, ("auto", "low", "high", "original"))
        check.that(own.get(BUDGET) != "fit", BUDGET, "a number on a part; 'fit' is for a whole request", "fit")
        processor = self.layout.low_detail(self.processor) if detail == "low" else self.processor
        return dataclasses.replace(self, processor=processor, budget=None).over(own)

    def heard(self, probe: AudioProbe) -> range:
        """The samples from `start` up to `end`: at least one."""
        check.that(self.start < self.end, "start", f"before end, {self.end:g}", self.start)
        seconds = probe.samples / probe.rate
        check.that(self.start < seconds, "start", f"before the end of the audio, at {seconds:g} seconds", self.start)
        first = min(round(self.start * probe.rate), probe.samples - 1)
        stop = round(min(self.end, seconds) * probe.rate)
        return range(first, max(first + 1, stop))


def document_options(given: Any) -> dict[str, Any]:
    options = present("media_io_kwargs.file", given)
    check.names("key of media_io_kwargs.file", options, DOCUMENT_KEYS)
    if "pages" in options:
        page_ranges(options["pages"])
    if "dpi" in options:
        check.number("dpi", options["dpi"], 1, MAX_DPI)
    return options


def _with_one_fps(given: dict[str, Any]) -> dict[str, Any]:
    """qwen_vl_utils gives a list, with a rate for each video."""
    rates = given.get("fps")
    if not isinstance(rates, list | tuple):
        return given
    all_equal = all(isinstance(rate, int | float) and rate == rates[0] for rate in rates)
    check.that(all_equal, "fps", "one rate for all videos; a video's part can have its own", rates)
    if rates:
        return given | {"fps": rates[0]}
    return {name: value for name, value in given.items() if name != "fps"}


def _check_budget(budget: Any) -> None:
    is_count = is_int(budget) and budget >= 1
    is_fit = isinstance(budget, str) and budget == "fit"
    check.that(budget is None or is_count or is_fit, BUDGET, "a number of tokens or 'fit'", budget)


def _background(image_io: Any) -> Colour | None:
    options = present("media_io_kwargs.image", image_io)
    check.names("key of media_io_kwargs.image", options, [_BACKGROUND])
    colour = options.get(_BACKGROUND)
    if colour is None:
        return None
    is_triple = isinstance(colour, list | tuple) and len(colour) == 3
    valid = is_triple and all(is_int(level) and 0 <= level <= 255 for level in colour)
    check.that(valid, _BACKGROUND, "three integers from 0 to 255", colour)
    red, green, blue = map(int, colour)
    return red, green, blue


def _audio_ends(audio_io: Any, processor_kwargs: Mapping[str, Any]) -> dict[str, float]:
    """`start` and `end`, where either dict has them. Every file goes through PyAV, whatever audio_backend says."""
    options = present("media_io_kwargs.audio", audio_io)
    check.names("key of media_io_kwargs.audio", options, (*_ENDS, "audio_backend"))
    ends = {name: value for name, value in {**options, **processor_kwargs}.items() if name in _ENDS}
    for name, value in ends.items():
        check.number(name, value, 0)
    return ends


def _frame_options(video_io: Any) -> dict[str, Any]:
    """Translates the options of vLLM's video reader into the processor's."""
    frames = present("media_io_kwargs.video", video_io)
    check.names("key of media_io_kwargs.video", frames, FrameOptions.NAMES)
    for name in ("fps", "num_frames"):
        if isinstance(frames.get(name), int | float) and frames[name] == -1:
            del frames[name]  # This is vLLM's way to leave the choice to the processor.
    if "fps" in frames and "num_frames" in frames:
        frames["max_frames"] = frames.pop("num_frames")  # In vLLM's reader, the smaller count wins.
    elif "num_frames" in frames:
        frames.setdefault("max_frames", frames["num_frames"])  # It still caps a rate that is given to the processor.
    return frames
