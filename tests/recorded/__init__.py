"""What outside references gave for the tiny checkpoints of the families that transformers lacks.

Each file says under "made" how it was made. For a case it holds the length and a checksum of the prompt's ids, a
checksum of all positions, the greedy answer without media tokens, and the logprobs of the last tokens. A change to a
recipe, to its seeded weights or to a case needs the references to be run again.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest

from mirada import SamplingParams
from mirada.verify.answer import answer

PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
SCORED = 16


def recorded(name):
    return json.loads(Path(__file__).with_name(f"{name}.json").read_text())


def scores(llm, prompt):
    [completion] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=1))[
        0
    ].outputs
    return [*completion.token_ids, completion.cumulative_logprob]


def checksum(numbers):
    return zlib.crc32(np.asarray(numbers).astype("<i8").tobytes())


def assert_as_recorded(llm, case, expected, tolerance=1e-3):
    """Gives the largest difference of a logprob."""
    given = answer(llm, case, PARAMS)
    assert [len(given.prompt_ids), checksum(given.prompt_ids)] == expected["prompt"]
    assert checksum(given.positions) == expected["positions"]
    assert given.token_ids == expected["answer"]
    tokens = [*given.prompt_ids, *given.token_ids][-SCORED:]
    logprobs = [entry[token].logprob for entry, token in zip(given.logprobs[-SCORED:], tokens, strict=True)]
    assert logprobs == pytest.approx(expected["logprobs"], abs=tolerance)
    return float(np.abs(np.subtract(logprobs, expected["logprobs"])).max())
