"""A transcription as plain text or subtitles."""

import html
import re
from collections.abc import Callable

from mirada.tasks.transcription.records import Transcription
from mirada.tasks.transcription.subtitles import Cue, cues

SUBTITLES = ("srt", "vtt")
"""The formats that are cut from words, and so are best made with their times."""
# SubRip has no escapes. An invisible joiner keeps players from reading a tag, an override or a cue's times.
_SRT_MARKUP = re.compile(r"(?<=[<{])|(?<=--)(?=>)")


def _text(result: Transcription) -> str:
    return result.text + "\n"


def _srt(result: Transcription) -> str:
    written = []
    for number, cue in enumerate(cues(result.segments, result.duration), 1):
        text = _SRT_MARKUP.sub("\u2060", "\n".join(cue.lines))
        written.append(f"{number}\n{_times(cue, ',')}\n{text}\n\n")
    return "".join(written)


def _vtt(result: Transcription) -> str:
    written = []
    for cue in cues(result.segments, result.duration):
        text = html.escape("\n".join(cue.lines), quote=False)
        written.append(f"{_times(cue, '.')}\n{text}\n\n")
    return "WEBVTT\n\n" + "".join(written)


def _times(cue: Cue, decimal_mark: str) -> str:
    return f"{_clock(cue.start, decimal_mark)} --> {_clock(cue.end, decimal_mark)}"


def _clock(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"


TEXT_FORMATS: dict[str, Callable[[Transcription], str]] = {"text": _text, "srt": _srt, "vtt": _vtt}
