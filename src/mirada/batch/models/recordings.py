"""Answers items that are recordings, from an engine in this process."""

import asyncio
import dataclasses

from mirada.batch import asking
from mirada.batch.file_cache import size_of
from mirada.batch.flow import MemoryBudget
from mirada.batch.records import Item, Json, Row, usage
from mirada.engine.engine import Engine
from mirada.media.fetch.sources import content_of
from mirada.media.fetch.urls import is_web_url
from mirada.tasks.transcription.records import TranscriptionOptions
from mirada.tasks.transcription.transcriber import Transcriber

RECORDINGS_AT_ONCE = 16
FILE_TO_SAMPLES = 16  # A compressed recording is about this much larger once it is decoded.


class RecordingReader:
    def __init__(self, engine: Engine) -> None:
        self.transcriber = Transcriber(engine)
        self._engine = engine
        self._memory = MemoryBudget()

    async def row(self, item: Item, options: Json) -> Row:
        """Its `json` is the whole `Transcription`."""
        source = asking.recording_of(item)
        limits = self._engine.settings.limits
        fetching = self._engine.run_in_pool(
            lambda: content_of(source, limits), "downloads" if is_web_url(source) else "decoding"
        )
        content = await asyncio.wrap_future(fetching)
        async with self._memory.holding(FILE_TO_SAMPLES * size_of(content)):
            result = await self.transcriber.transcribe(content, options)
        return Row(
            text=result.text,
            json=dataclasses.asdict(result),
            finish_reason="stop",
            warnings=result.warnings,
            usage=usage(result.num_prompt_tokens, result.num_output_tokens) | {"seconds": result.duration},
            timings=result.timings,
        )


class RecordingAnswerer:
    """For `mirada transcribe`. Words are timed whenever the model can, since subtitles may be asked for later."""

    max_in_flight = RECORDINGS_AT_ONCE

    def __init__(self, engine: Engine, options: TranscriptionOptions) -> None:
        self._reader = RecordingReader(engine)
        timed = self._reader.transcriber.speech.times_words or options.word_timestamps
        self._options = vars(options) | {"word_timestamps": timed}

    async def answer(self, item: Item) -> Row:
        return await self._reader.row(item, self._options)
