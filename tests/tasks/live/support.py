"""A stand-in for the model that goes on from a forced beginning, and mishears a tone that is cut off."""

import dataclasses

import numpy as np

from mirada.core.outputs import Logprob
from mirada.tasks.transcription.transcriber import Transcriber
from tests.samples.speaking import FIRST_TIME, RATE, Ear


def install_ear(monkeypatch, **faults):
    """Its `seconds` are the lengths of the sounds that it has heard."""
    ear = Ear(**faults).install(monkeypatch)
    ear.seconds = []
    from_the_start = Transcriber.generate

    async def generate(transcriber, options, transcript, samples, tokens, params, rules, aligns):
        ear.seconds.append(len(samples) / RATE)
        first = next((place for place, token in enumerate(tokens) if token >= FIRST_TIME), len(tokens))
        output = await from_the_start(transcriber, options, transcript, samples, tokens[:first], params, rules, aligns)
        [said] = output.outputs
        if not rules:
            return output
        answer = said.token_ids[len(tokens) - first :]
        if len(answer) > 3 and np.abs(samples[-160:]).max() > 0.05:
            answer[-4] = transcriber.engine.tokenizer.encode(" wrong", False)[0] + len(ear.seconds) % 2
        logprobs = [{token: Logprob(ear.logprob, 1)} for token in answer]
        return dataclasses.replace(output, outputs=[dataclasses.replace(said, token_ids=answer, logprobs=logprobs)])

    monkeypatch.setattr(Transcriber, "generate", generate)
    return ear


def text_of(count):
    return " ".join(f"Tone {number}." for number in range(count))
