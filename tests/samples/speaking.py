"""Recordings of numbered tones, and stand-ins for the detector and for the model, with the faults that Whisper has."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

from mirada.core.outputs import CompletionOutput, Logprob, RequestOutput
from mirada.core.timings import Timings
from mirada.output.alignment import AlignedOutput
from mirada.tasks.transcription import detector
from mirada.tasks.transcription.transcriber import Transcriber

MODEL, RATE = "openai/whisper-tiny", 16_000
END, OPENING, ENGLISH, GERMAN, NO_SPEECH, FIRST_TIME = 50257, 50258, 50259, 50261, 50362, 50364
JFK = Path(__file__).parents[3] / "shared/media/jfk.flac"
JFK_WORDS = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
needs_jfk = pytest.mark.skipif(not JFK.exists(), reason="shared/media/jfk.flac is not here")


def tones(spans, seconds=None):
    """Tone n lasts from one time to the other of spans[n]."""
    samples = np.zeros(round((seconds or spans[-1][1] + 0.5) * RATE), np.float32)
    for number, (start, end) in enumerate(spans):
        at = np.arange(round(start * RATE), round(end * RATE))
        samples[at] = np.geomspace(0.3, 0.1, len(at)) * np.sin(2 * np.pi * (300 + 20 * number) * at / RATE)
    return samples


def vowels(seconds):
    """Syllables of a buzz with moving formants, which Silero takes for speech. Every third second is a pause."""
    time = np.arange(seconds * RATE) / RATE
    pitch = 120 + 25 * np.sin(2 * np.pi * 1.3 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    formants = [500 + 200 * np.sin(2 * np.pi * 3.1 * time), 1500 + 500 * np.sin(2 * np.pi * 2.3 * time), 2600]
    buzz = sum(
        np.sin(harmonic * phase) * sum(1 / (1 + ((harmonic * pitch - formant) / 80) ** 2) for formant in formants)
        for harmonic in range(1, 25)
    )
    return (0.1 * buzz * np.sin(2 * np.pi * 2 * time) ** 2 * (time % 3 < 2)).astype(np.float32)


def take_tones_for_speech(monkeypatch, doubted=slice(0)):
    """Silero knows better. It is not sure of the `doubted` frames of each piece of sound that it is fed."""

    def network(frames, state):
        probabilities = torch.where(frames[:, detector.CONTEXT :].std(dim=1) > 0.03, 0.99, 0.01)
        probabilities[doubted] *= 0.8
        return probabilities, state

    monkeypatch.setattr(detector, "_network", lambda: network)


def _aligned(said):
    """With one head, which goes through each phrase's tokens at an even pace, and looks at the pauses in between."""
    edges, text = [0], 0
    for token in said.token_ids[:-1]:
        if token < FIRST_TIME:
            text += 1
        else:
            edges += [*np.linspace(edges[-1], token - FIRST_TIME, text + 1)[1:], token - FIRST_TIME]
            text = 0
    edges += [1500] * (len(said.token_ids) + 1 - len(edges))
    queries = 200 * np.eye(len(said.token_ids), dtype=np.float16)
    keys = np.eye(len(queries), dtype=np.float16)[np.searchsorted(edges, np.arange(1500), "right") - 1]
    return AlignedOutput(**vars(said), keys=keys[:, None], queries=queries[:, None])


def _tones_in(samples):
    """The start and end of each in steps of 20 ms, and its number."""
    frames = samples[: len(samples) // 320 * 320].reshape(-1, 320).std(axis=1) > 0.05
    found = []
    for start, end in np.flatnonzero(np.diff(frames, prepend=False, append=False)).reshape(-1, 2).tolist():
        tone = samples[start * 320 : end * 320]
        found.append((start, end, round((np.abs(np.fft.rfft(tone)).argmax() * RATE / len(tone) - 300) / 20)))
    return found


@dataclass
class Ear:
    spelling: str = " Tone {}."
    stops_after: int | None = None
    """So many phrases."""
    announces: bool = False
    """Whether it then writes the next phrase's start."""
    last_time_off: float = 0
    loops_if: object = lambda seconds, temperature: False
    no_speech: float = 0.01
    logprob: float = -0.2
    english_from: int | None = None
    """The first tone that is in English. A tone that is asked for in the other language is garbled."""
    prompts: list = field(default_factory=list)

    def install(self, monkeypatch):
        async def generate(transcriber, options, transcript, samples, tokens, params, rules, aligns):
            self.prompts.append(tokens)
            odds = self._odds(samples)
            verdict = {token: Logprob(math.log(share), 2) for token, share in odds.items() if share}
            language = max((GERMAN, ENGLISH), key=odds.get)
            answer, reason, logprob = [language], "length", math.log(odds[language])
            if rules:
                answer, reason = self._answer(transcriber.engine.tokenizer, samples, params, tokens[-2])
                logprob = self.logprob - 1.5 * (max(odds[GERMAN], odds[ENGLISH]) - odds.get(tokens[-2], 0))
            logprobs = [{token: Logprob(logprob, 1)} | verdict for token in answer]
            said = CompletionOutput(0, "", answer, logprob * len(answer), logprobs, reason)
            said = _aligned(said) if aligns else said
            output = RequestOutput("", None, tokens, [verdict] * len(tokens), [said], True, timings=Timings().report())
            transcript.count(output)
            return output

        monkeypatch.setattr(Transcriber, "generate", generate)
        take_tones_for_speech(monkeypatch)
        return self

    def _language(self, number):
        return GERMAN if self.english_from is None or number < self.english_from else ENGLISH

    def _odds(self, samples):
        languages = [self._language(number) for _, _, number in _tones_in(samples)] or [GERMAN]
        odds = {one: (1 - self.no_speech) * languages.count(one) / len(languages) for one in (GERMAN, ENGLISH)}
        return odds | {NO_SPEECH: self.no_speech}

    def _answer(self, tokenizer, samples, params, language):
        if self.loops_if(len(samples) / RATE, params.temperature):
            return [FIRST_TIME, *tokenizer.encode(" again and" * 8, False)], "repetition"
        runs, answer = _tones_in(samples), []
        for start, end, number in runs[: self.stops_after]:
            text = self.spelling.format(number) if language == self._language(number) else " Garbled."
            start = start if answer else min(start, 50)  # as the rules demand
            answer += [FIRST_TIME + start, *tokenizer.encode(text, False), FIRST_TIME + end]
        if self.announces and runs[self.stops_after :]:
            answer.append(FIRST_TIME + runs[self.stops_after][0])
        elif answer and len(runs) > 1:
            answer[-1] += round(self.last_time_off * 50)
        return [*answer, END], "stop"
