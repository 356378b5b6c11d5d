"""A transcription as plain text or subtitles."""

import html
import re
from collections.abc import Callable

from mirada.engine.transcription.records import Segment, Transcription

_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
# SubRip has no escapes. An invisible joiner keeps players from reading a tag, an override or a cue's times.
_SRT_MARKUP = re.compile(r"(?<=[<{])|(?<=--)(?=>)")


def _text(result: Transcription) -> str:
    return result.text + "\n"


def _srt(result: Transcription) -> str:
    lines = [_SRT_MARKUP.sub("\u2060", _one_line(segment)) for segment in result.segments]
    cues = zip(result.segments, lines, strict=True)
    return "".join(f"{number}\n{_times(segment, ',')}\n{line}\n\n" for number, (segment, line) in enumerate(cues, 1))


def _vtt(result: Transcription) -> str:
    cues = (f"{_times(segment, '.')}\n{html.escape(_one_line(segment), False)}\n\n" for segment in result.segments)
    return "WEBVTT\n\n" + "".join(cues)


def _one_line(segment: Segment) -> str:
    return _BLANKS.sub(" ", segment.text).strip()


def _times(segment: Segment, point: str) -> str:
    counts = (round(seconds * 1000) for seconds in (segment.start, segment.end))
    clocks = (f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}" for ms in counts)
    return " --> ".join(clocks)


TEXT_FORMATS: dict[str, Callable[[Transcription], str]] = {"text": _text, "srt": _srt, "vtt": _vtt}
