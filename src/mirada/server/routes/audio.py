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
from mirada.engine.transcription.formats import TEXT_FORMATS
from mirada.engine.transcription.records import Segment, Transcription, TranscriptionOptions
from mirada.engine.transcription.transcriber import Transcriptions
from mirada.server.call import Call
from mirada.server.errors import ErrorReply, with_error_event
from mirada.server.route import Route
from mirada.server.service import Service
from mirada.server.transport import EventStream, json_response
from mirada.server.wire.audio import (
    SpokenEvent,
    SpokenSegment,
    SpokenText,
    TokensUsed,
    TranscriptionForm,
    TranslationForm,
)
from mirada.server.wire.shared import finite

SAMPLE_BYTES = 4
SEEKS_PER_SECOND = 100
MOST_HEADER_WARNINGS = 10

_OPTIONS = [field.name for field in dataclasses.fields(TranscriptionOptions) if field.name != "task"]


async def transcriptions(service: Service, call: Call, form: TranscriptionForm) -> Response:
    """Writes down the speech in a recording."""
    return await _Reply(service, call, form, "transcribe").response()


async def translations(service: Service, call: Call, form: TranslationForm) -> Response:
    """Writes down the speech in a recording in English."""
    return await _Reply(service, call, form, "translate").response()


class _Reply:
    def __init__(self, service: Service, call: Call, form: TranscriptionForm, task: str) -> None:
        self._service, self._call, self._form, self._task = service, call, form, task
        self._model, self._created = service.name_for(form.model), int(time.time())

    async def response(self) -> Response:
        kind = self._form.response_format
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

    async def _progress(self) -> Transcriptions:
        service, file = self._service, self._form.file
        self._call.reserve(1)
        results = service.transcribe(file, task=self._task, **self._form.given(*_OPTIONS))
        async with contextlib.aclosing(results):
            result = await anext(results)
            self._call.hold(len(file) + round(result.duration * service.layout.sample_rate) * SAMPLE_BYTES)
            yield result
            async for result in results:
                if result.finished:
                    self._call.note_transcription(result)
                yield result

    def _whole(self, result: Transcription) -> SpokenText:
        reply: SpokenText = {
            "text": result.text,
            "usage": {"type": "duration", "seconds": math.ceil(result.duration)},
            "warnings": result.warnings,
            "timings": result.timings,
        }
        if self._form.response_format == "verbose_json":
            reply["task"], reply["duration"] = self._task, result.duration
            reply["language"] = self._service.language_name("en" if self._task == "translate" else result.language)
            reply["segments"] = [_segment(number, segment) for number, segment in enumerate(result.segments)]
        return reply

    async def _events(self) -> AsyncGenerator[list[SpokenEvent], None]:
        """A delta for each segment."""
        sent = 0
        async with contextlib.aclosing(self._progress()) as progress:
            async for result in progress:
                texts = [s.text if number else s.text.lstrip() for number, s in enumerate(result.segments[sent:], sent)]
                sent += len(texts)
                events = [self._event(text, None, type="transcript.text.delta", delta=text) for text in texts]
                if result.finished:
                    last = {"usage": _tokens(result), "warnings": result.warnings, "timings": result.timings}
                    events.append(self._event("", "stop", type="transcript.text.done", text=result.text, **last))
                yield events

    def _event(self, content: str, finish_reason: str | None, **fields: Any) -> Any:
        kind = "translation" if self._task == "translate" else "transcription"
        chunk = {"id": f"{kind}-{self._call.id}", "object": f"{kind}.chunk", "created": self._created}
        choice = {"delta": {"content": content}, "finish_reason": finish_reason}
        return {**fields, **chunk, "model": self._model, "choices": [choice]}


def _tokens(result: Transcription) -> TokensUsed:
    read, written = result.num_prompt_tokens, result.num_output_tokens
    return {"type": "tokens", "input_tokens": read, "output_tokens": written, "total_tokens": read + written}


def _segment(number: int, segment: Segment) -> SpokenSegment:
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


ROUTES = [
    Route("POST", f"/v1/audio/{handler.__name__}", handler, form, SpokenText, SpokenEvent | ErrorReply, or_text=True)
    for handler, form in ((transcriptions, TranscriptionForm), (translations, TranslationForm))
]
