"""What `mirada transcribe` does once its flags are checked, and what it shows meanwhile."""

import asyncio
import contextlib
import dataclasses
import json
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from mirada.batch.job import Answerer
from mirada.batch.models.select import ModelChoice
from mirada.batch.output.results import ResultTarget
from mirada.batch.records import Input, Json, Task
from mirada.cli.commands.file_job import FileJob
from mirada.cli.terminal import note, print_file, progress
from mirada.core.checks import show
from mirada.tasks.transcription.formats import SUBTITLES, TEXT_FORMATS
from mirada.tasks.transcription.records import Segment, Transcription, TranscriptionOptions, Word

SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}


def to_stdout(audio: Any, choice: ModelChoice, options: TranscriptionOptions, format: str) -> None:
    started = time.perf_counter()
    from mirada.engine.engine import Engine
    from mirada.tasks.transcription.transcriber import Transcriber

    async def follow(transcriber: Transcriber) -> Transcription:
        timed = options.word_timestamps or (format in SUBTITLES and transcriber.speech.times_words)
        with progress("s") as show_progress:
            async for result in transcriber.stream(audio, vars(options) | {"word_timestamps": timed}):
                show_progress("Transcribing", result.progress, result.duration)
        return result

    with Engine(choice.model, **choice.settings) as engine:
        note(f"Loaded in {time.perf_counter() - started:.1f} s.")
        started = time.perf_counter()
        result = asyncio.run(follow(Transcriber(engine)))
    print_file(_written(result, format))
    for warning in result.warnings:
        note(f"Warning: {warning}")
    heard = f"Language: {result.language}." if result.segments else "No speech was heard."
    note(f"{heard} {result.duration:.1f} s of sound in {time.perf_counter() - started:.1f} s.")


class RecordingsJob(FileJob):
    """A row keeps the whole transcription, so that a later run writes another format without the model."""

    command = "transcribe"
    inputs = "recordings"
    items = "recordings"
    task = Task()

    def __init__(self, choice: ModelChoice, options: TranscriptionOptions, format: str) -> None:
        self._choice = choice
        self._options = options
        self._format = format
        self.suffix = SUFFIXES[format]
        given = {name: value for name, value in vars(options).items() if value is not None}
        del given["word_timestamps"]  # Words are timed whenever the model can.
        self.settings = choice.recorded() | given

    @contextlib.asynccontextmanager
    async def answerer(self, job_input: Input) -> AsyncIterator[Answerer]:
        from mirada.batch.models.recordings import RecordingAnswerer
        from mirada.engine.engine import Engine

        # A job hears each recording once, so this cache would only fill the memory.
        with Engine(self._choice.model, **{"mm_processor_cache_gb": 0} | self._choice.settings) as engine:
            yield RecordingAnswerer(engine, self._options)

    def review(self, target: ResultTarget, rows: Iterator[Json]) -> str | None:
        [row] = rows
        if row["error"]:
            problem = f"{show(target.name)} was not transcribed"
            note(f"Warning: {problem}: {row['error']}")
            return problem
        for warning in row["warnings"] + ([] if row["text"] else ["no speech was heard"]):
            note(f"Warning: {show(target.name)}: {warning}")
        return None

    def pieces(self, target: ResultTarget, rows: Iterator[Json]) -> Iterator[str]:
        [row] = rows
        keeps_words = self._options.word_timestamps or self._format in SUBTITLES
        segments = []
        for fields in row["json"]["segments"]:
            words = [Word(**word) for word in fields["words"]] if keeps_words and fields["words"] else None
            segments.append(Segment(**fields | {"words": words}))
        yield _written(Transcription(**row["json"] | {"segments": segments}), self._format)


def _written(result: Transcription, format: str) -> str:
    return json.dumps(dataclasses.asdict(result)) + "\n" if format == "json" else TEXT_FORMATS[format](result)
