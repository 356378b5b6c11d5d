"""Transcriptions and translations."""

import contextlib
import dataclasses
import json
import math
import time
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from mirada.core.checks import check_request as check
from mirada.server.context import RequestContext
from mirada.server.errors import ErrorReply, with_error_event
from mirada.server.http.transport import EventStream, json_response
from mirada.server.route import Route
from mirada.server.service import Service
from mirada.server.wire.audio import (
    TokensUsed,
    TranscriptionEvent,
    TranscriptionForm,
    TranscriptionReply,
    TranscriptionSegment,
    TranslationForm,
)
from mirada.server.wire.shared import finite
from mirada.tasks.transcription.formats import SUBTITLES, TEXT_FORMATS
from mirada.tasks.transcription.records import Segment, Transcription, TranscriptionOptions
from mirada.tasks.transcription.transcriber import TranscriptionStream

SAMPLE_BYTES = 4
SEEKS_PER_SECOND = 100
MOST_HEADER_WARNINGS = 10

_OPTIONS = [
    field.name for field in dataclasses.fields(TranscriptionOptions) if field.name in TranscriptionForm.model_fields
]


async def transcriptions(service: Service, context: RequestContext, form: TranscriptionForm) -> Response:
    """Writes down the speech in a recording."""
    return await _AudioReplyWriter(service, context, form, "transcribe").response()


async def translations(service: Service, context: RequestContext, form: TranslationForm) -> Response:
    """Writes down the speech in a recording in English."""
    return await _AudioReplyWriter(service, context, form, "translate").response()


class _AudioReplyWriter:
    def __init__(self, service: Service, context: RequestContext, form: TranscriptionForm, task: str) -> None:
        self._service = service
        self._context = context
        self._form = form
        self._task = task
        self._times_words = "word" in (form.timestamp_granularities or ())
        self._model = service.name_for(form.model)
        self._created = int(time.time())

    async def response(self) -> Response:
        kind = self._form.response_format
        if self._times_words:
            check.that(kind == "verbose_json", "response_format", "verbose_json to give the times of words", kind)
        if self._form.stream:
            check.that(kind in ("json", "text"), "response_format", "json or text in a stream", kind)
            return EventStream(with_error_event(self._events()))
        [result] = [result async for result in self._progress() if result.finished]
        if kind in TEXT_FORMATS:
            # The body has no place for warnings. As JSON they are ASCII on one line.
            warnings = result.warnings[:MOST_HEADER_WARNINGS]
            if more := len(result.warnings) - len(warnings):
                warnings.append(f"there are {more} more warnings, which the format json gives")
            headers = {"x-warnings": json.dumps(warnings)} if warnings else None
            return Response(TEXT_FORMATS[kind](result), headers=headers, media_type="text/plain")
        return json_response(self._whole(result))

    async def _progress(self) -> TranscriptionStream:
        service = self._service
        file = self._form.file
        self._context.reserve(1)
        options = {"task": self._task, "lora_request": service.adapter_for(self._model), **self._form.given(*_OPTIONS)}
        timed = self._times_words or (
            self._form.response_format in SUBTITLES and service.transcriber.speech.times_words
        )
        results = service.transcriber.stream(file, {**options, "word_timestamps": timed})
        async with contextlib.aclosing(results):
            result = await anext(results)
            self._context.reserve_bytes(
                len(file) + round(result.duration * service.engine.layout.sample_rate) * SAMPLE_BYTES
            )
            yield result
            async for result in results:
                if result.finished:
                    self._context.note_transcription(result)
                yield result

    def _whole(self, result: Transcription) -> TranscriptionReply:
        reply: TranscriptionReply = {
            "text": result.text,
            "usage": {"type": "duration", "seconds": math.ceil(result.duration)},
            "warnings": result.warnings,
            "timings": result.timings,
        }
        if self._form.response_format == "verbose_json":
            reply["task"] = self._task
            reply["duration"] = result.duration
            reply["language"] = self._service.language_name("en" if self._task == "translate" else result.language)
            reply["segments"] = [_segment(number, segment) for number, segment in enumerate(result.segments)]
        if self._times_words:
            words = [word for segment in result.segments for word in segment.words or ()]
            reply["words"] = [{"word": word.word.strip(), "start": word.start, "end": word.end} for word in words]
        return reply

    async def _events(self) -> AsyncGenerator[list[TranscriptionEvent], None]:
        """A delta for each segment."""
        sent = 0
        async with contextlib.aclosing(self._progress()) as progress:
            async for result in progress:
                texts = [segment.text for segment in result.segments[sent:]]
                if texts and not sent:
                    texts[0] = texts[0].lstrip()
                sent += len(texts)
                events = [self._event(text, None, type="transcript.text.delta", delta=text) for text in texts]
                if result.finished:
                    last = {"usage": _tokens(result), "warnings": result.warnings, "timings": result.timings}
                    events.append(self._event("", "stop", type="transcript.text.done", text=result.text, **last))
                yield events

    def _event(self, content: str, finish_reason: str | None, **fields: Any) -> Any:
        kind = "translation" if self._task == "translate" else "transcription"
        chunk = {"id": f"{kind}-{self._context.id}", "object": f"{kind}.chunk", "created": self._created}
        choice = {"delta": {"content": content}, "finish_reason": finish_reason}
        return {**fields, **chunk, "model": self._model, "choices": [choice]}


def _tokens(result: Transcription) -> TokensUsed:
    read = result.num_prompt_tokens
    written = result.num_output_tokens
    return {"type": "tokens", "input_tokens": read, "output_tokens": written, "total_tokens": read + written}


def _segment(number: int, segment: Segment) -> TranscriptionSegment:
    return {
        "id": number,
        "seek": round(segment.window_start * SEEKS_PER_SECOND),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": segment.temperature,
        "avg_logprob": finite(segment.avg_logprob),
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    }


_EVENT = TranscriptionEvent | ErrorReply
ROUTES = [
    Route(
        "POST", "/v1/audio/transcriptions", transcriptions, TranscriptionForm, TranscriptionReply, _EVENT, or_text=True
    ),
    Route("POST", "/v1/audio/translations", translations, TranslationForm, TranscriptionReply, _EVENT, or_text=True),
]
