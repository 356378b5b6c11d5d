"""Processor options, laid over each other in the order checkpoint, engine, request, part."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.families.base import Layout
from mirada.families.frames import FrameOptions

BUDGET = "max_media_tokens"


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
        if (frames := _frame_options(media_io_kwargs)) and "video" in self.layout.placeholders:
            processor = self.layout.override(processor, frames)
        return Options(self.layout, self.layout.override(processor, given), budget, frames.get("fps"))

    def for_part(self, given: Mapping[str, Any]) -> "Options":
        own = dict(given)
        check.choice("detail", detail := own.pop("detail", "auto"), ("auto", "low", "high"))
        check.that(own.get(BUDGET) != "fit", BUDGET, "a number on a part; 'fit' is for a whole request", "fit")
        processor = self.layout.low_detail(self.processor) if detail == "low" else self.processor
        return Options(self.layout, processor).over(own)


def _frame_options(media_io_kwargs: Any) -> dict[str, Any]:
    reading = present("media_io_kwargs", media_io_kwargs)
    check.names("key of media_io_kwargs", reading, ["video"])
    frames = present("media_io_kwargs.video", reading.get("video"))
    check.names("key of media_io_kwargs.video", frames, FrameOptions.NAMES)
    for name in ("fps", "num_frames"):
        if isinstance(frames.get(name), int | float) and frames[name] == -1:
            del frames[name]  # vLLM's way to leave the choice to the processor
    if "fps" in frames and "num_frames" in frames:  # in vLLM's reader, the smaller count wins
        frames["max_frames"] = frames.pop("num_frames")
    elif "num_frames" in frames:  # it still caps a rate that is given to the processor
        frames.setdefault("max_frames", frames["num_frames"])
    return frames
