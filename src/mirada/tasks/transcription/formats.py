"""A transcription as plain text or subtitles."""

import html
import re
from collections.abc import Callable

from mirada.tasks.transcription.records import Segment, Transcription

_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
# SubRip has no escapes. An invisible joiner keeps players from reading a tag, an override or a cue's times.
_SRT_MARKUP = re.compile(r"(?<=[<{])|(?<=--)(?=>)")


def _text(result: Transcription) -> str:
    return result.text + "\n"


def _srt(result: Transcription) -> str:
    cues = []
    for number, segment in enumerate(result.segments, 1):
        line = _SRT_MARKUP.sub("\u2060", _one_line(segment))
        cues.append(f"{number}\n{_times(segment, ',')}\n{line}\n\n")
    return "".join(cues)


def _vtt(result: Transcription) -> str:
    cues = []
    for segment in result.segments:
        line = html.escape(_one_line(segment), quote=False)
        cues.append(f"{_times(segment, '.')}\n{line}\n\n")
    return "WEBVTT\n\n" + "".join(cues)


def _one_line(segment: Segment) -> str:
    return _BLANKS.sub(" ", segment.text).strip()


def _times(segment: Segment, decimal_mark: str) -> str:
    return f"{_clock(segment.start, decimal_mark)} --> {_clock(segment.end, decimal_mark)}"


def _clock(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"


TEXT_FORMATS: dict[str, Callable[[Transcription], str]] = {"text": _text, "srt": _srt, "vtt": _vtt}
