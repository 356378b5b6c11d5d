"""`mirada transcribe`"""

import glob
import os
from typing import Any, Literal

from mirada.cli.flags import Switch, check_settings, given, with_flags
from mirada.cli.question import naming_file
from mirada.cli.stdin import STDIN, read_stdin
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.media.fetch.urls import is_web_url
from mirada.tasks.transcription.records import TranscriptionOptions

DEFAULT_MODEL = "openai/whisper-base"
ANY_RATE = 16_000


@with_flags(Settings, "Engine settings")
def transcribe(
    file: str,
    /,
    *more: str,
    output: str | None = None,
    model: str = DEFAULT_MODEL,
    format: Literal["text", "srt", "vtt", "json"] | None = None,
    language: str | None = None,
    translate: Switch = False,
    prompt: str | None = None,
    word_timestamps: Switch = False,
    vad_filter: bool = True,
    temperature: float = 0.0,
    overwrite: Switch = False,
    force: Switch = False,
    **flags: Any,
) -> None:
    """Write down the speech in recordings or videos.

    Example: mirada transcribe talk.mp4 --format srt > talk.srt
    Example: mirada transcribe lectures --output subtitles

    Parameters
    ----------
    file
        A file, a folder or a glob. Without --output, it may be a URL, or - for stdin.
    more
        More files, folders or globs.
    output
        A folder, or for one recording a file such as talk.srt. Run it again to go on where it stopped.
    model
        A hub name or a folder.
    format
        Plain text, subtitles, or JSON with the language and the segments. By default text on stdout, srt in a
        folder, and for a file what it ends in.
    language
        The language that is spoken, as a code (de) or in English (german). By default it is detected.
    translate
        Write the text in English.
    prompt
        Text whose style and spellings the transcript should follow.
    word_timestamps
        Give each word its times, in the format json.
    vad_filter
        Let the model hear only what the detector takes for speech. Singing needs it off.
    temperature
        0 takes the likeliest tokens.
    overwrite
        Replace files that this job did not write, or that were edited since. If the model or its settings have
        changed, start anew.
    force
        Resume although the model or its settings have changed, and keep what is done.
    """
    import asyncio

    from mirada.batch.inputs.folders import RECORDINGS, read_files
    from mirada.batch.models.select import ModelChoice
    from mirada.cli.commands import transcribe_run
    from mirada.cli.commands.file_job import Destination
    from mirada.cli.commands.transcribe_live import whole_or_live

    options = TranscriptionOptions(
        language=language,
        task="translate" if translate else "transcribe",
        prompt=prompt,
        word_timestamps=word_timestamps,
        vad_filter=vad_filter,
        temperature=temperature,
    )
    settings = check_settings(flags)
    choice = ModelChoice(model, given(Settings, flags))
    if output is None:
        is_glob = glob.has_magic(file) and not (is_web_url(file) or os.path.exists(file))  # noqa: PTH110
        if more or is_glob or os.path.isdir(file):  # noqa: PTH112
            raise SettingError("say where the transcripts go: --output FOLDER")
        content: Any = file
        if file == STDIN and format in (None, "text"):
            content = whole_or_live(model, options, choice.settings, settings.limits)
        elif file == STDIN:
            content = read_stdin(settings.limits)
        if content is not None:
            audio = _checked(content, "stdin" if file == STDIN else file, settings)
            transcribe_run.to_stdout(audio, choice, options, format or "text")
        return
    if any(name == STDIN or is_web_url(name) for name in (file, *more)):
        raise SettingError("--output is for files and folders; for stdin or a URL, redirect stdout with >")
    destination = Destination.of(output, format, {suffix: name for name, suffix in transcribe_run.SUFFIXES.items()})
    job = transcribe_run.RecordingsJob(choice, options, format or destination.format or "srt")
    asyncio.run(job.run(read_files([file, *more], None, RECORDINGS), destination, overwrite, force))


def _checked(source: Any, name: str, settings: Settings) -> Any:
    """The file's content. A bad one is refused here, before the wait for the model."""
    from mirada.media.audio.opening import open_audio
    from mirada.media.fetch.sources import content_of

    with naming_file(name):
        content = content_of(source, settings.limits)
        open_audio(content, ANY_RATE, settings.limits)
    return content
