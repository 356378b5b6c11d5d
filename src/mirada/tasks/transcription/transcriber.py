"""Transcription as a client of the engine: it cuts a recording into windows, and runs a few of them at a time."""

import asyncio
import contextlib
import functools
import pkgutil
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import Samples
from mirada.core.outputs import RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.engine.engine import Engine
from mirada.engine.generation import GenerateTask
from mirada.families.speech import Speech
from mirada.media.audio.opening import open_audio
from mirada.media.fetch.urls import is_web_url
from mirada.prompt.media.items import naming
from mirada.scheduler.sequence import Constraint
from mirada.tasks.async_request import AsyncRequest, Cancellation
from mirada.tasks.coroutines import in_order
from mirada.tasks.transcription.decoder import WindowDecoder
from mirada.tasks.transcription.detector import detect_speech
from mirada.tasks.transcription.records import Transcription, TranscriptionOptions
from mirada.tasks.transcription.stretch import RATE, SpeechTrack, Stretch, between_pauses, windows
from mirada.tasks.transcription.transcript import Transcript

# So many windows of one recording run at once.
CPU_WINDOWS = 8
GPU_WINDOWS = 64

MOST_NAMED_TIMES = 10

TranscriptionStream = AsyncGenerator[Transcription, None]


class Transcriber:
    """`audio` is a path, URL, bytes or (samples, rate). `keywords` are the fields of `TranscriptionOptions`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @functools.cached_property
    def speech(self) -> Speech:
        """The family's prompts and rules. Raises unless the model transcribes."""
        engine = self.engine
        if engine.layout.speech is None:
            raise RequestError(f"{engine.checkpoint.name} cannot transcribe: it is not a speech-to-text model", "model")
        if engine.layout.sample_rate != RATE:
            problem = f"it hears at {engine.layout.sample_rate} Hz, and the speech detector at {RATE}"
            raise RequestError(f"{engine.checkpoint.name} cannot transcribe: {problem}", "model")
        kind: type[Speech] = pkgutil.resolve_name(engine.layout.speech)
        try:
            return kind(engine.checkpoint, engine.tokenizer, engine.layout.vocabulary_size)
        except CheckpointError as error:
            # The model has loaded, since `generate` does not need what is wrong here.
            raise RequestError(f"{engine.checkpoint.name} cannot transcribe: {error}", "model") from None

    async def transcribe(self, audio: Any, keywords: Mapping[str, Any]) -> Transcription:
        [result] = [result async for result in self.stream(audio, keywords, only_finished=True)]
        return result

    async def stream(self, audio: Any, keywords: Mapping[str, Any], only_finished: bool = False) -> TranscriptionStream:
        """The first output comes once the audio is read, and one more after each window."""
        self.engine.check_health()
        options = TranscriptionOptions.from_keywords(keywords)
        transcript = Transcript()
        decoder = await asyncio.to_thread(self.window_decoder, options, transcript)
        all_windows = await self._read_windows(audio, transcript, options.vad_filter)
        if not only_finished:
            yield transcript.so_far(decoder.language, 0)
        at_once = GPU_WINDOWS if self.engine.on_gpu else CPU_WINDOWS
        async with contextlib.aclosing(in_order(decoder.segments, all_windows, at_once)) as decoded:
            async for window, segments in decoded:
                transcript.extend(segments)
                if not only_finished and window is not all_windows[-1]:
                    yield transcript.so_far(decoder.language, window.times[1])
        yield transcript.so_far(decoder.language, transcript.duration, finished=True)

    async def generate(
        self,
        options: TranscriptionOptions,
        transcript: Transcript,
        samples: Samples,
        tokens: list[int],
        params: SamplingParams,
        new_rules: Callable[[], Constraint | None] | None,
        aligns: bool,
    ) -> RequestOutput:
        """Runs the model once on one window's samples, after the prompt `tokens`."""
        prompt = {
            "prompt_token_ids": tokens,
            "multi_modal_data": {"audio": (samples, self.engine.layout.sample_rate)},
            "cache_salt": options.cache_salt,
            "lora_request": options.lora_request,
        }
        # Such a prompt has no template to render, so it needs no thread to be parsed in.
        parsed = self.engine.prompts.parse(prompt)
        task = GenerateTask(self.engine, params, new_constraint=new_rules, aligns=aligns)
        output = await AsyncRequest(self.engine, task, priority=options.priority).run(parsed)
        transcript.count(output)
        return output

    def window_decoder(self, options: TranscriptionOptions, transcript: Transcript) -> WindowDecoder:
        speech = self.speech
        translate = options.task == "translate"
        if translate and not speech.translates:
            cause = "it knows one language" if len(speech.languages) == 1 else "it writes the language that it hears"
            raise RequestError(f"{self.engine.checkpoint.name} cannot translate: {cause}", "model")
        if options.word_timestamps and not speech.times_words:
            problem = f"{self.engine.checkpoint.name} cannot time words: it has no alignment heads"
            raise RequestError(problem, "word_timestamps")
        return WindowDecoder(
            speech=speech,
            generate=functools.partial(self.generate, options, transcript),
            compute=functools.partial(self.engine.run_in_pool, pool="tensors"),
            tokenizer=self.engine.tokenizer,
            params=options.sampling().clone(max_tokens=options.max_tokens or speech.most_tokens),
            previous_tokens=self._previous_tokens(options.prompt, transcript),
            language=_language_code(speech, options.language),
            translate=translate,
            word_timestamps=options.word_timestamps,
            warn=transcript.warnings.append,
        )

    def _previous_tokens(self, prompt: str | None, transcript: Transcript) -> list[int]:
        """The user's prompt, which may take up to half of the context."""
        if not (prompt and prompt.strip()):
            return []
        if not self.speech.takes_earlier_text:
            raise RequestError(f"{self.engine.checkpoint.name} takes no prompt: it has no token to mark one", "prompt")
        tokens = self.speech.plain(prompt)
        room = max(0, self.engine.prompts.capacity.prompt // 2)
        if len(tokens) <= room:
            return tokens
        transcript.warnings.append(f"the prompt has {len(tokens)} tokens, and only the last {room} are used")
        return tokens[len(tokens) - room :]

    async def _read_windows(self, audio: Any, transcript: Transcript, vad_filter: bool) -> list[Stretch]:
        cancellation = Cancellation(self.engine)

        def read() -> Samples:
            with transcript.timings.stage("media_decode_time"), naming("audio"):
                item = open_audio(audio, RATE, self.engine.settings.limits, cancellation.check)
                samples = audio[0] if _needs_no_conversion(audio) else item.samples(range(item.probe.samples))
                transcript.duration = len(samples) / RATE
                transcript.warnings += item.probe.warnings
                return samples

        def cut() -> list[Stretch]:
            with transcript.timings.stage("media_decode_time"):
                probabilities = detect_speech(samples, cancellation.check)
                track = (SpeechTrack.of_speech if vad_filter else SpeechTrack.of_all)(samples, probabilities)
                if unheard := track.unheard():
                    transcript.warnings.append(_unheard_warning(unheard))
                whole = track.whole()
                if self.speech.times_words:
                    return list(windows(whole, self.speech.seconds))
                long = [window for piece in whole.pieces() for window in windows(piece, self.speech.seconds)]
                return [short for window in long for short in between_pauses(window)]

        with cancellation:
            reading = self.engine.run_in_pool(read, "downloads" if is_web_url(audio) else "decoding")
            samples = await asyncio.wrap_future(reading)
            return await asyncio.wrap_future(self.engine.run_in_pool(cut, "tensors"))


def _unheard_warning(times: list[tuple[float, float]]) -> str:
    """One serves for all, since a film has many."""
    named = [f"between {start:.1f} s and {end:.1f} s" for start, end in times[:MOST_NAMED_TIMES]]
    if len(times) > len(named):
        named.append(f"and in {len(times) - len(named)} more places")
    remedy = "if it is singing or whispering, turn vad_filter off (--no-vad-filter)"
    return f"the detector found no speech in the sound {', '.join(named)}; {remedy}"


def _needs_no_conversion(audio: Any) -> bool:
    """Whether it has samples that can be used where they are. A copy of an hour's is 230 MB."""
    samples = audio[0] if isinstance(audio, tuple | list) else None
    return type(samples) is np.ndarray and samples.ndim == 1 and samples.dtype == np.float32 and audio[1] == RATE


def _language_code(speech: Speech, given: str | None) -> str | None:
    """None if the language has to be detected. A region, as in pt-BR, is ignored."""
    if given is None:
        return speech.default_language
    name = given.strip().lower().replace("_", "-").partition("-")[0]
    code = speech.codes.get(name)
    check.that(code, "language", f"one of {', '.join(sorted(speech.languages))}, or its name in English", given)
    return code
