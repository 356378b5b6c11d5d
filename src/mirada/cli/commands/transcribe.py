"""`mirada transcribe`"""

import dataclasses
import json
import sys
import time
from typing import TYPE_CHECKING, Any, Literal

from mirada.cli.flags import Switch, check_settings, given, with_flags
from mirada.cli.question import naming_file
from mirada.cli.terminal import harmless, note, progress
from mirada.core.config.settings import Settings
from mirada.tasks.transcription.formats import TEXT_FORMATS
from mirada.tasks.transcription.records import Transcription, TranscriptionOptions

if TYPE_CHECKING:
    from mirada.tasks.transcription.transcriber import TranscriptionStream

DEFAULT_MODEL = "openai/whisper-base"
ANY_RATE = 16_000


@with_flags(Settings, "Engine settings")
def transcribe(
    file: str,
    /,
    *,
    model: str = DEFAULT_MODEL,
    format: Literal["text", "srt", "vtt", "json"] = "text",
    language: str | None = None,
    translate: Switch = False,
    prompt: str | None = None,
    temperature: float = 0.0,
    **flags: Any,
) -> None:
    """Write down the speech in a recording or a video.

    Example: mirada transcribe talk.mp4 --format srt > talk.srt

    Parameters
    ----------
    file
        A path or a URL.
    model
        A hub name or a folder.
    format
        Plain text, subtitles, or JSON with the language and the segments.
    language
        The language that is spoken, as a code (de) or in English (german). By default it is detected.
    translate
        Write the text in English.
    prompt
        Text whose style and spellings the transcript should follow.
    temperature
        0 takes the likeliest tokens.
    """
    import asyncio

    task = "translate" if translate else "transcribe"
    options = TranscriptionOptions(language=language, task=task, prompt=prompt, temperature=temperature)
    audio = _checked(file, check_settings(flags))

    started = time.perf_counter()
    from mirada.tasks.async_llm import AsyncLLM

    with AsyncLLM(model, **given(Settings, flags)) as engine:
        note(f"Loaded in {time.perf_counter() - started:.1f} s.")
        started = time.perf_counter()
        result = asyncio.run(_follow(engine.transcribe(audio, **dataclasses.asdict(options))))
    text = json.dumps(dataclasses.asdict(result)) + "\n" if format == "json" else TEXT_FORMATS[format](result)
    print(harmless(text) if sys.stdout.isatty() else text, end="")
    for warning in result.warnings:
        note(f"Warning: {warning}")
    heard = f"Language: {result.language}." if result.segments else "No speech was heard."
    note(f"{heard} {result.duration:.1f} s of sound in {time.perf_counter() - started:.1f} s.")


def _checked(file: str, settings: Settings) -> Any:
    """The file's content. A bad one is refused here, before the wait for the model."""
    from mirada.media.audio.opening import open_audio
    from mirada.media.fetch.sources import content_of

    with naming_file(file):
        content = content_of(file, settings.limits)
        open_audio(content, ANY_RATE, settings.limits)
    return content


async def _follow(results: "TranscriptionStream") -> Transcription:
    with progress("s") as show:
        async for result in results:
            show("Transcribing", result.progress, result.duration)
    return result
