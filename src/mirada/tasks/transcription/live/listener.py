"""Writes down speech as it arrives. An utterance is heard again and again as it grows, and once more at its end."""

import asyncio
import dataclasses
import functools
from collections.abc import AsyncGenerator, Callable

from mirada.core.media import Samples
from mirada.scheduler.sequence import Constraint
from mirada.tasks.transcription.answer import WindowAnswer, doubted_by_both, read_answer, with_measurements
from mirada.tasks.transcription.decoder import LEFT_OVER
from mirada.tasks.transcription.languages import likeliest
from mirada.tasks.transcription.live.agreement import Agreement
from mirada.tasks.transcription.live.utterances import Utterance, UtteranceCutter
from mirada.tasks.transcription.records import Transcription, TranscriptionOptions
from mirada.tasks.transcription.stretch import RATE, Stretch
from mirada.tasks.transcription.transcriber import Transcriber
from mirada.tasks.transcription.transcript import Transcript, needs_space

# These are in seconds.
STEP = 0.6
"""An utterance is heard again once it has grown by so much, or later if the model is still busy."""
TELLS_LANGUAGE = 2.5
"""A shorter utterance is taken to be in the language of the one before."""

SURE_OF_LANGUAGE = 0.8
"""Above this probability, even a short one tells its language."""
PROMPT_MARKS = 8
"""Room for the tokens that a family puts around the user's prompt."""


class Listener:
    """One serves one stream, at 16 kHz, in constant memory. Making one blocks, and raises if the options are bad."""

    def __init__(self, transcriber: Transcriber, options: TranscriptionOptions, warn: Callable[[str], None]) -> None:
        self._engine = transcriber.engine
        self._warn = warn
        self._costs = Transcript()
        """It is given no segments, so it does not grow."""
        self._decoder = transcriber.window_decoder(options, self._costs)
        self._cutter = UtteranceCutter(self._decoder.speech.seconds, options.vad_filter)
        self._agreement = Agreement(self._engine.tokenizer.decode)
        self._detects_language = self._decoder.language is None
        self._knows_language = not self._detects_language
        self._language = self._decoder.language or next(iter(self._decoder.speech.languages))
        """That of the latest utterance. Until one is known, any serves to ask the model what it hears."""
        self._last_character = ""
        while self._costs.warnings:
            warn(self._costs.warnings.pop(0))

    async def hear(self, samples: Samples, is_last: bool = False) -> AsyncGenerator[str, None]:
        """The text that these samples settle. The pieces of all calls join into the transcript."""
        self._engine.check_health()
        self._costs.duration += len(samples) / RATE

        def cut() -> list[Utterance]:
            return self._cutter.feed(samples) + (self._cutter.finish() if is_last else [])

        for utterance in await asyncio.wrap_future(self._engine.run_in_pool(cut, "tensors")):
            if text := self._spaced(not self._agreement.sent, await self._rest_of(utterance)):
                yield text
            self._agreement = Agreement(self._engine.tokenizer.decode)
        unfinished = None if is_last else self._cutter.unfinished(STEP)
        if unfinished and (text := self._spaced(not self._agreement.sent, await self._settled_in(unfinished.sound))):
            yield text

    def totals(self) -> Transcription:
        """The duration, the language and the counts of tokens so far, without any text."""
        return self._costs.so_far(self._language if self._knows_language else None, self._costs.duration)

    async def _settled_in(self, sound: Stretch) -> str:
        # What is forced shares the context with the user's prompt, and has to leave room for the answer.
        room = (self._engine.prompts.capacity.prompt - len(self._decoder.previous_tokens) - PROMPT_MARKS) * 3 // 4
        answer = await self._answer_in_its_language(sound)
        if not answer:
            return ""
        assert answer.output
        is_doubtful = answer.loops or answer.is_invented(suspected=True)
        if not self._agreement.sent:
            is_doubtful = is_doubtful or doubted_by_both(sound, answer.text_logprobs)
        if is_doubtful or len(answer.output.token_ids) > room:
            return ""
        return self._agreement.settle(answer.output.token_ids, _text_tokens(answer), self._cutter.is_paused)

    async def _answer_in_its_language(self, sound: Stretch) -> WindowAnswer | None:
        """None while the language is unclear. It can change until the utterance's first word is sent."""
        if self._agreement.sent or not self._detects_language:
            return await self._answer(sound)
        answer = None
        if self._decoder.question:
            odds = await self._decoder.ask_language(sound, self._decoder.question)
        else:
            answer = await self._answer(sound)
            odds = answer.languages or {self._language: 0}
        heard = likeliest(odds)
        if odds[heard] > SURE_OF_LANGUAGE or sound.seconds > TELLS_LANGUAGE:
            self._knows_language = True
            if heard != self._language:
                self._language = heard
                answer = None
        if not (self._knows_language and heard == self._language):
            return None
        return answer or await self._answer(sound)

    async def _rest_of(self, utterance: Utterance) -> str:
        """The text of a finished utterance that has not been sent."""
        sound = utterance.sound
        if self._agreement.sent:
            answer = await self._answer(sound)
            end = answer.phrases[-1].end if answer.phrases else 0
            stops_early = answer.unfinished or (end is not None and sound.part(end).speech_seconds() >= LEFT_OVER)
            if answer.ended and not (answer.loops or stops_early):
                return self._agreement.rest(self._engine.tokenizer.decode(_text_tokens(answer))).rstrip()

        # It is heard as a window of a file is, with all the remedies for a bad answer.
        tells_language = self._decoder.question is not None or sound.seconds > TELLS_LANGUAGE
        is_open = self._detects_language and not self._agreement.sent and (tells_language or not self._knows_language)
        decoder = dataclasses.replace(
            self._decoder,
            language=None if is_open else self._language,
            warn=lambda warning: self._warn(f"counted from {utterance.offset:.1f} s, {warning}"),
        )
        transcript = Transcript()
        segments = await decoder.segments(sound)
        transcript.extend(segments)
        if segments and is_open and tells_language:
            self._language = segments[-1].language
            self._knows_language = True
        indent = " " if self._agreement.sent.startswith(" ") else ""
        return self._agreement.rest(indent + transcript.so_far(None, 0).text)

    async def _answer(self, sound: Stretch) -> WindowAnswer:
        """The model goes on from what has been sent, which is part of the answer that is returned."""
        decoder = self._decoder
        forced = self._agreement.forced
        prompt = [*decoder.speech.prompt(self._language, decoder.translate, decoder.previous_tokens), *forced]
        params = with_measurements(decoder.speech, prompt, decoder.params)
        if forced:
            # The language is settled and the sound is speech, so the prompt's costly logprobs would tell nothing.
            params = params.clone(prompt_logprobs=None)
        output = await decoder.generate(sound.samples, prompt, params, functools.partial(self._rules, forced), False)
        [written] = output.outputs
        whole = dataclasses.replace(written, token_ids=[*forced, *written.token_ids])
        output = dataclasses.replace(output, outputs=[whole])
        return read_answer(decoder.speech, decoder.tokenizer.decode, output, params.temperature)

    def _rules(self, forced: list[int]) -> Constraint | None:
        rules = self._decoder.speech.rules()
        if rules:
            for token in forced:
                rules.advance(token)
        return rules

    def _spaced(self, begins_utterance: bool, text: str) -> str:
        if begins_utterance and (text := text.lstrip()):
            text = " " + text if self._last_character and needs_space(self._last_character, text[0]) else text
        self._last_character = text[-1:] or self._last_character
        return text


def _text_tokens(answer: WindowAnswer) -> list[int]:
    return [token for phrase in answer.phrases for token in phrase.tokens]
