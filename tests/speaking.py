"""Recordings of numbered tones, and a stand-in for the model that hears them, with the faults that Whisper has."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from mirada.core.outputs import CompletionOutput, Logprob, RequestOutput
from mirada.core.timings import Timings
from mirada.engine.transcription.transcriber import Transcriber

MODEL, RATE = "openai/whisper-tiny", 16_000
END, OPENING, GERMAN, NO_SPEECH, FIRST_TIME = 50257, 50258, 50261, 50362, 50364
JFK = Path(__file__).parents[2] / "shared/media/jfk.flac"
JFK_WORDS = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
needs_jfk = pytest.mark.skipif(not JFK.exists(), reason="shared/media/jfk.flac is not here")


def tones(spans, seconds=None):
    """Tone n lasts from one time to the other of spans[n]. It fades, or it would be taken for hum."""
    samples = np.zeros(round((seconds or spans[-1][1] + 0.5) * RATE), np.float32)
    for number, (start, end) in enumerate(spans):
        at = np.arange(round(start * RATE), round(end * RATE))
        samples[at] = np.geomspace(0.3, 0.1, len(at)) * np.sin(2 * np.pi * (300 + 20 * number) * at / RATE)
    return samples


@dataclass
class Ear:
    spelling: str = " Tone {}."
    stops_after: int | None = None
    """So many phrases."""
    announces: bool = False
    """Whether it then writes the next phrase's start."""
    last_time_off: float = 0
    loops_if: object = lambda seconds, temperature: False
    prompts: list = field(default_factory=list)

    def install(self, monkeypatch):
        async def ask(engine, options, transcript, samples, tokens, params, rules):
            self.prompts.append(tokens)
            answer, reason = self._answer(engine.get_tokenizer(), samples, params) if rules else ([GERMAN], "length")
            verdict = {NO_SPEECH: Logprob(math.log(0.01), 2)}
            said = CompletionOutput(0, "", answer, -0.2 * len(answer), [verdict] * len(answer), reason)
            output = RequestOutput("", None, tokens, [verdict] * len(tokens), [said], True, timings=Timings().report())
            transcript.count(output)
            return output

        monkeypatch.setattr(Transcriber, "_ask", ask)
        return self

    def _answer(self, tokenizer, samples, params):
        if self.loops_if(len(samples) / RATE, params.temperature):
            return [FIRST_TIME, *tokenizer.encode(" again and" * 8, False)], "repetition"
        frames = samples[: len(samples) // 320 * 320].reshape(-1, 320).std(axis=1) > 0.05
        runs = np.flatnonzero(np.diff(frames, prepend=False, append=False)).reshape(-1, 2).tolist()
        answer = []
        for start, end in runs[: self.stops_after]:
            tone = samples[start * 320 : end * 320]
            number = round((np.abs(np.fft.rfft(tone)).argmax() * RATE / len(tone) - 300) / 20)
            start = start if answer else min(start, 50)  # as the rules demand
            answer += [FIRST_TIME + start, *tokenizer.encode(self.spelling.format(number), False), FIRST_TIME + end]
        if self.announces and runs[self.stops_after :]:
            answer.append(FIRST_TIME + runs[self.stops_after][0])
        elif answer and len(runs) > 1:
            answer[-1] += round(self.last_time_off * 50)
        return [*answer, END], "stop"
