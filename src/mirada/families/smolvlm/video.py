"""SmolVLM2's video: which frames it sees, and the words that introduce them."""

import dataclasses
import datetime
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mirada.checkpoint.config import Config
from mirada.families.parts.video.frames import FrameOptions
from mirada.families.smolvlm.inputs import TilePlan

_SKIPPED_SECONDS = 1
_LONGEST_SECONDS = 1e13  # A user's metadata may state a length that no timedelta holds.
_BELOW_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


@dataclass(frozen=True, kw_only=True)
class TimedTilePlan(TilePlan):
    clip_seconds: float
    """The length of the whole clip."""


def read_frame_options(processor: Config) -> FrameOptions:
    """The published files have `video_sampling`. Those without it call the most frames `num_frames`."""
    sampling = processor.section("video_sampling")
    options = FrameOptions.read(sampling if sampling.values else processor, fps=1, min_frames=1, max_frames=64)
    return dataclasses.replace(options, num_frames=None, max_frames=options.num_frames or options.max_frames)


def read_frame_edge(processor: Config) -> int:
    """The length to which a frame's longer side is scaled, before the frame is made a square."""
    older = processor.section("video_sampling").section("video_size").count("longest_edge", 4 * 364)
    return processor.section("size").count("longest_edge", older)


def spread_frames(total: int, rate: float, options: FrameOptions) -> Sequence[int]:
    """Evenly from the first frame to the last. A long video goes without its first second and its last."""
    seconds = total / rate
    most = min(options.num_frames or options.max_frames, options.max_frames)
    count = min(options.num_frames or max(round(seconds * options.fps), options.min_frames), most)
    first = 0
    last = total - 1
    # The reference multiplies by the rate here, where one would expect it to divide.
    if seconds - 2 * _SKIPPED_SECONDS > most * options.fps:
        inner = int(_SKIPPED_SECONDS * rate), min(int(total - _SKIPPED_SECONDS * rate), last)
        if inner[0] < inner[1]:
            first, last = inner
    indices: list[int] = np.unique(np.linspace(first, last, count, dtype=int)).tolist()
    return indices


def introduction(frames: int, seconds: float) -> str:
    length = datetime.timedelta(seconds=int(min(seconds, _LONGEST_SECONDS)))
    return f"You are provided the following series of {in_words(frames)} frames from a {length} [H:MM:SS] video.\n"


def in_words(number: int) -> str:
    """A number below a million, in British English."""
    if number < 20:
        return _BELOW_TWENTY[number]
    if number < 100:
        tens, ones = divmod(number, 10)
        return _TENS[tens - 2] + (f"-{in_words(ones)}" if ones else "")
    unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, unit)
    words = f"{in_words(count)} {name}"
    if not rest:
        return words
    return f"{words} and {in_words(rest)}" if rest < 100 else f"{words}, {in_words(rest)}"
