"""Runs a recording's windows on the engine, a few at a time."""

import asyncio
import contextlib
import functools
import pkgutil
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.media import Samples
from mirada.core.outputs import RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.engine.engine import Engine
from mirada.engine.mailbox import Mailbox
from mirada.engine.request import Request
from mirada.engine.transcription.listening import Listener
from mirada.engine.transcription.records import Transcription, TranscriptionOptions
from mirada.engine.transcription.stretch import Stretch, windows
from mirada.engine.transcription.tasks import in_order
from mirada.engine.transcription.transcript import Transcript
from mirada.families.speech import Speech
from mirada.media.audio import open_audio
from mirada.media.urls import is_web_url
from mirada.prompt.items import naming
from mirada.scheduler.sequence import Constraint

CPU_WINDOWS, GPU_WINDOWS = 8, 64  # of one recording, at once

Transcriptions = AsyncGenerator[Transcription, None]


class Transcriber(Engine):
    """What `LLM.transcribe` and `AsyncLLM.transcribe` share."""

    @functools.cached_property
    def _speech(self) -> Speech:
        if (name := self._layout.speech) is None:
            raise RequestError(f"{self._checkpoint.name} cannot transcribe: it is not a speech-to-text model", "model")
        speech: Speech = pkgutil.resolve_name(name)(self._checkpoint, self._tokenizer, self._vocabulary)
        return speech

    async def _transcribe(self, audio: Any, given: dict[str, Any], streamed: bool) -> Transcriptions:
        self._loop.check_health()
        options, transcript = TranscriptionOptions.from_keywords(given), Transcript()
        listener = await asyncio.to_thread(self._listener, options, transcript)
        cut = await self._read(audio, transcript)
        if streamed:
            yield transcript.so_far(listener.language, 0)
        at_once = GPU_WINDOWS if self._on_gpu else CPU_WINDOWS
        async with contextlib.aclosing(in_order(listener.segments, cut, at_once)) as heard:
            async for window, segments in heard:
                transcript.extend(segments)
                if streamed and window is not cut[-1]:
                    yield transcript.so_far(listener.language, window.times[1])
        yield transcript.so_far(listener.language, transcript.duration, finished=True)

    def _listener(self, options: TranscriptionOptions, transcript: Transcript) -> Listener:
        speech, translate = self._speech, options.task == "translate"
        if translate and not speech.translates:
            raise RequestError(f"{self._checkpoint.name} cannot translate: it knows one language", "model")
        earlier = speech.plain(options.prompt) if options.prompt and options.prompt.strip() else []
        if len(earlier) > (room := max(0, self._prompts.room.prompt // 2)):
            transcript.warnings.append(f"the prompt has {len(earlier)} tokens, and only the last {room} are used")
            earlier = earlier[len(earlier) - room :]
        ask = functools.partial(self._ask, options, transcript)
        language, warn = _language(speech, options.language), transcript.warnings.append
        return Listener(speech, ask, self._tokenizer.decode, options.sampling(), language, translate, earlier, warn)

    async def _read(self, audio: Any, transcript: Transcript) -> list[Stretch]:
        rate, left = self._layout.sample_rate, threading.Event()

        def go_on() -> None:
            self._loop.check_health()
            if left.is_set():
                raise CancelledError

        def read() -> list[Stretch]:
            with transcript.timings.stage("media_decode_time"), naming("audio"):
                item = open_audio(audio, rate, self.settings.limits, go_on)
                samples = audio[0] if _is_ready(audio, rate) else item.samples(range(item.probe.samples))
                transcript.duration = len(samples) / rate
                transcript.warnings += item.probe.warnings
                return list(windows(samples, rate, self._speech.seconds))

        try:
            return await asyncio.wrap_future(self._in_pool(read, is_web_url(audio)))
        finally:
            left.set()

    async def _ask(
        self,
        options: TranscriptionOptions,
        transcript: Transcript,
        samples: Samples,
        tokens: list[int],
        params: SamplingParams,
        rules: Constraint | None,
    ) -> RequestOutput:
        mailbox, media = Mailbox(), {"audio": (samples, self._layout.sample_rate)}
        given = {"prompt_token_ids": tokens, "multi_modal_data": media, "cache_salt": options.cache_salt}

        def prepare() -> Request:
            parsed = self._prompts.parse(given)
            prompt = self._prompts.draft(parsed).finish()
            request = self._request(prompt, parsed.timings, params, None, mailbox.put, options.priority)
            request.completions[0].sequence.constraint = rules
            return request

        request = await asyncio.wrap_future(self._in_pool(prepare))
        try:
            self._loop.submit([request])
            transcript.count(output := await mailbox.take())
            return output
        finally:
            self._loop.abort(request)


def _is_ready(audio: Any, rate: int) -> bool:
    """Whether it has samples that can be used where they are. A copy of an hour's is 230 MB."""
    samples = audio[0] if isinstance(audio, tuple | list) else None
    return type(samples) is np.ndarray and samples.ndim == 1 and samples.dtype == np.float32 and audio[1] == rate


def _language(speech: Speech, given: str | None) -> str | None:
    """Its code, or None if it has to be detected. A region, as in pt-BR, is ignored."""
    if given is None:
        return speech.default_language
    code = speech.codes.get(given.strip().lower().replace("_", "-").partition("-")[0])
    check.that(code, "language", f"one of {', '.join(sorted(speech.languages))}, or its name in English", given)
    return code
