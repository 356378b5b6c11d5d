"""Launching a step before the last one's tokens are in changes no answer."""

import pytest
import torch

from mirada import LLM, SamplingParams
from mirada.core.step import AWAITED
from mirada.core.structured import StructuredOutputsParams
from mirada.ops.interface import Ops
from mirada.runner.runner import Runner
from tests.support.driving import metric, noise, with_images

USUAL = SamplingParams(max_tokens=24, seed=3, ignore_eos=True, logprobs=1)


@pytest.fixture
def events(monkeypatch):
    """Each launch and each wait, with the step's chunks."""
    log, run, wait = [], Runner.run, Runner.wait
    monkeypatch.setattr(Runner, "run", lambda self, step: log.append(("run", step.chunks)) or run(self, step))
    monkeypatch.setattr(Runner, "wait", lambda self, it: log.append(("wait", it.step.chunks)) or wait(self, it))
    return log


def engine(folder, ahead, monkeypatch, **settings):
    monkeypatch.setattr(Ops, "steps_ahead", ahead)
    return LLM(folder, device="cpu", dtype="float32", threads=1, **settings)


def summary(outputs):
    """What must be equal, and the logprobs, which must be close."""
    answers = [answer for output in outputs for answer in output.outputs]
    entries = [entry for answer in answers for entry in answer.logprobs or ()]
    entries += [entry for output in outputs for entry in (output.prompt_logprobs or [])[1:]]
    exact = [(a.token_ids, a.text, a.finish_reason, a.stop_reason) for a in answers], [list(e) for e in entries]
    return exact, torch.tensor([value.logprob for entry in entries for value in entry.values()])


@pytest.mark.parametrize("kernels", ["reference", ""])
def test_every_kind_of_request_gets_the_same_answer(tiny_smolvlm, kernels, monkeypatch, events):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    with engine(tiny_smolvlm, 0, monkeypatch) as llm:
        [[free]] = [output.outputs for output in llm.generate("Once", USUAL)]
        runner = llm.engine.loop.runner
        token_bytes = sum(map(runner.ops.cache_bytes_per_token, runner._decoder.cache_kinds))
    letters = [letter for letter in free.text[3:] if letter.isascii() and letter.isalpha()]
    changes = [
        {"stop_token_ids": [free.token_ids[9]]},
        {"stop": letters[:1]},
        {"stop_token_ids": free.token_ids[:12], "min_tokens": 7},
        {"bad_words": letters},
        {"repetition_penalty": 1.5, "frequency_penalty": 2, "allowed_token_ids": list(range(70, 80))},
        {"structured_outputs": StructuredOutputsParams(regex="(ab|cd){5}x")},
        {"n": 3, "logprobs": 3, "top_k": 5},
        {"max_tokens": 1},
        {"max_tokens": None, "temperature": 0},
    ]
    prompts = ["Once"] * len(changes) + ["A longer prompt. " * 3, with_images("<image>?", noise(0, 48, 20))]
    params = [USUAL.clone(**change) for change in changes] + [USUAL.clone(prompt_logprobs=2), USUAL]
    settings = {"max_model_len": 96, "kv_cache_memory_bytes": 128 * token_bytes, "max_num_batched_tokens": 16}
    results = []
    for ahead in (0, 1):
        events.clear()
        with engine(tiny_smolvlm, ahead, monkeypatch, **settings) as llm:
            outputs = llm.generate(prompts, params, priority=[index % 3 for index in range(len(prompts))])
            assert metric(llm, "num_preemptions") > 0
            assert metric(llm, "generation_tokens") == sum(len(a.token_ids) for o in outputs for a in o.outputs)
        assert [output.outputs[0].finish_reason for output in outputs[:2]] == ["stop", "stop"]
        assert any(AWAITED in chunk.token_ids for _, chunks in events for chunk in chunks) == ahead
        assert max(chunk.end for _, chunks in events for chunk in chunks) <= 96
        results.append(summary(outputs))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("change", [{}, {"structured_outputs": StructuredOutputsParams(regex="[a-z]{40}")}])
def test_only_the_first_token_is_waited_for_and_nothing_runs_past_the_last(tiny_llama, change, monkeypatch, events):
    with engine(tiny_llama, 1, monkeypatch) as llm:
        llm.generate({"prompt_token_ids": [5]}, USUAL.clone(max_tokens=4, **change))
    order = [f"{event} {chunk.end}" for event, chunks in events for chunk in chunks]
    assert order == ["run 1", "wait 1", "run 2", "run 3", "wait 2", "run 4", "wait 3", "wait 4"]
