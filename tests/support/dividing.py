"""What the tests of worker processes share."""

import subprocess
import time

import pytest

from mirada import SamplingParams
from tests.support.driving import noise, scores

BASE = {"device": "cpu", "dtype": "float32", "threads": 1, "max_num_batched_tokens": 24}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=3)
ENDLESS = SamplingParams(max_tokens=400, ignore_eos=True)
PARAMS = [
    GREEDY.clone(prompt_logprobs=1),
    GREEDY.clone(temperature=0.8, seed=3, repetition_penalty=1.3, frequency_penalty=0.4),
    GREEDY.clone(structured_outputs={"regex": "[a-f]{9}"}),
    GREEDY.clone(max_tokens=5, n=2),
    GREEDY,
]
EXPERTS = {"enable_expert_parallel": True}
OVERLAP = {"enable_dbo": True, "dbo_decode_token_threshold": 1, "dbo_prefill_token_threshold": 1}


def conversations(sees):
    def one(text, *seeds):
        images = [{"type": "image_pil", "image_pil": noise(seed, 64 + 32 * seed, 64)} for seed in seeds if sees]
        return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]

    shared = "A beginning that fills more than one block. "
    return [one("Hi", 0), one(shared + "One", 1, 2), one("b" * 70), one(shared + "Two"), one(shared + "Three", 0)]


def assert_same(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert [one.token_ids for one in output.outputs] == [one.token_ids for one in wanted.outputs]
        for got, entry in zip(scores(output), scores(wanted), strict=True):
            assert got == pytest.approx(entry, abs=1e-4)
        for got, entry in list(zip(output.prompt_logprobs or (), wanted.prompt_logprobs or (), strict=True))[1:]:
            assert [got[token].logprob for token in entry] == pytest.approx(
                [v.logprob for v in entry.values()], abs=1e-4
            )


def workers(llm, replica=None):
    groups = {loop.runner.group for number, loop in enumerate(llm.engine.loops) if replica in (None, number)}
    return [handle._child.pid for group in groups for handle in group.handles]


def is_running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(status) and not status.startswith("Z")


def until_gone(pids):
    for _ in range(300):
        if not any(map(is_running, pids)):
            return
        time.sleep(0.1)
    raise AssertionError("a worker was left behind")
