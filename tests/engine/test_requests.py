"""The engine's own interface, and the outputs that a listener gets."""

import dataclasses
import json
import pickle
import queue
import tracemalloc

import pytest

from mirada import LLM, CompletionOutput, RequestError, SamplingParams
from mirada.engine.embedding import EmbedTask
from mirada.engine.engine import Engine
from mirada.engine.generation import GenerateTask
from mirada.output.partial import ListPrefix

pytestmark = pytest.mark.timeout(120)

SAMPLED = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with Engine(tiny_llama, threads=1) as engine:
        yield engine


def prepare(engine, prompt, task, listener, streamed=False):
    planned = engine.prompts.plan_prompt(engine.prompts.parse(prompt))
    return engine.prepare(planned, task, listener, prompt, streamed=streamed)


def every_output(engine, task):
    heard = queue.SimpleQueue()
    engine.submit([prepare(engine, "a", task, heard.put, streamed=True)])
    outputs = [heard.get()]
    while not outputs[-1].finished:
        outputs.append(heard.get())
    return [output.outputs[0] for output in outputs]


def test_seeds_follow_the_order_of_submission_and_not_of_preparation(tiny_llama):
    with LLM(tiny_llama, threads=1) as llm:
        expected = {output.prompt: output.outputs[0].token_ids for output in llm.generate(["a", "b"], SAMPLED)}
    with Engine(tiny_llama, threads=1) as engine:
        heard = queue.SimpleQueue()
        task = GenerateTask(engine, SAMPLED)
        second = prepare(engine, "b", task, heard.put)
        first = prepare(engine, "a", task, heard.put)
        engine.submit([first, second])
        outputs = [heard.get(), heard.get()]
    assert {output.request_id: output.outputs[0].token_ids for output in outputs} == expected


def test_a_model_refuses_a_task_that_it_cannot_do(engine):
    with pytest.raises(RequestError, match="cannot embed"):
        EmbedTask(engine.layout, "tiny")


def test_an_output_that_is_read_late_holds_the_answer_as_it_was(engine):
    *partial, last = every_output(engine, GenerateTask(engine, SAMPLED))
    assert len(partial) == 11
    for count, answer in enumerate(partial, 1):
        assert isinstance(answer, CompletionOutput)
        assert pickle.loads(pickle.dumps(answer)).token_ids == last.token_ids[:count]
        assert json.dumps(answer.token_ids) == json.dumps(last.token_ids[:count])
        assert answer.logprobs == last.logprobs[:count]
        assert dataclasses.replace(answer, index=3).token_ids == dataclasses.asdict(answer)["token_ids"]
        assert last.text.startswith(answer.text)
        # Its lists are its own, so the later outputs do not notice this.
        answer.token_ids.clear()
        assert answer.token_ids == []


@pytest.mark.parametrize("compact", [False, True])
def test_a_stream_does_not_copy_the_answer_for_each_token(engine, compact):
    """To copy it would take 8 bytes for each token so far, which is 4 kB in the mean."""
    [silent] = engine.tokenizer.encode("<|im_start|>", add_special_tokens=False)
    task = GenerateTask(engine, SamplingParams(max_tokens=1000, allowed_token_ids=[silent]), compact=compact)
    tracemalloc.start()
    try:
        answers = every_output(engine, task)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2000 * 1000
    assert [len(answer.token_ids) for answer in answers] == list(range(1, 1001))


def test_a_prefix_reads_like_a_copy_of_the_list():
    items = list(range(5))
    prefix, copy = ListPrefix(items), items.copy()
    items += [5, 6]
    assert list(prefix) == copy
    assert [prefix[index] for index in range(-5, 5)] == copy + copy
    bounds = [None, -9, -2, 0, 3, 9]
    for piece in [slice(start, stop, step) for start in bounds for stop in bounds for step in (None, 2, -1)]:
        assert prefix[piece] == copy[piece]
    with pytest.raises(IndexError):
        prefix[5]
