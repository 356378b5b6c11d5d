"""transformers' own language model behind the server: streams, stops, grammars, aborts and failures."""

import contextlib
import http.client
import json
import threading

import pytest
import torch

from mirada.fallback.stepping import Continuation
from tests.support.serving import GREEDY, HELLO, photo, refusal, serving, wait_until

ENDLESS = {"max_tokens": 1500, "extra_body": {"ignore_eos": True}, "stream": True}


@pytest.fixture(scope="module")
def served(built):
    with serving(built("lfm2_vl"), device="cpu") as served:
        yield served


def held_caches(served):
    return served.engine.budgets.caches[0].kind.running


def test_a_stream_equals_the_plain_reply_and_stops_alike(served):
    options = {"logit_bias": dict.fromkeys(map(str, served.engine.tokenizer.encode("abcdefgh", False)), 30), "seed": 1}
    options["temperature"] = 2
    text = served.chat(photo(), **options).choices[0].message.content
    assert len(text) == GREEDY["max_tokens"]
    stop = text[6:9]
    chunks = list(served.chat(photo(), stream=True, stop=stop, **options))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_grammar_holds_for_each_answer(served):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [1, 22]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reply = served.chat(photo(), response_format=form, n=3, temperature=1, seed=0, max_tokens=100)
    assert [json.loads(choice.message.content)["a"] in (1, 22) for choice in reply.choices] == [True] * 3


def test_a_prediction_does_not_change_the_answer(served):
    text = served.chat(photo()).choices[0].message.content
    predicted = served.chat(photo(), prediction={"type": "content", "content": text[:4] + "wrong"})
    assert predicted.choices[0].message.content == text


def test_the_plan_is_what_is_billed(served):
    assert served.plan(messages=photo()).json()["prompt_tokens"] == served.chat(photo()).usage.prompt_tokens


def test_requests_progress_together_and_one_that_is_left_frees_its_cache(served):
    with served.chat(HELLO, **ENDLESS) as stream:
        next(iter(stream))
        assert served.chat(photo(1), max_tokens=3).usage.completion_tokens
        assert len(held_caches(served)) == 1
    wait_until(lambda: not held_caches(served))


def test_a_stream_goes_on_beside_an_encoder_which_stops_when_its_client_leaves(served, monkeypatch):
    tower = served.engine.loop.runner._model.transformers.module.model.vision_tower
    began = threading.Event()
    ended = threading.Event()

    def endless(*args, **keywords):
        began.set()
        try:
            while True:
                torch.nn.functional.linear(torch.ones(1, 1), torch.ones(1, 1))
        finally:
            ended.set()

    monkeypatch.setattr(tower, "forward", endless)
    body = json.dumps({"messages": photo(2), **GREEDY})
    with contextlib.closing(http.client.HTTPConnection(served.url.removeprefix("http://"))) as client:
        client.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        began.wait()
        assert served.chat(max_tokens=3).usage.completion_tokens
        assert not ended.is_set()
    ended.wait()


def test_an_error_of_the_model_fails_only_its_request(served, monkeypatch):
    prefill = Continuation.prefill

    def failing(self, tensors, all_logits=False):
        if tensors["input_ids"].shape[1] > 500:
            raise IndexError("index out of\nrange")
        return prefill(self, tensors, all_logits)

    monkeypatch.setattr(Continuation, "prefill", failing)
    with served.chat(HELLO, **ENDLESS) as stream:
        chunks = iter(stream)
        next(chunks)
        error = refusal(served.post(messages=[{"role": "user", "content": "a" * 500}]))
        assert error["message"].endswith("the model fails on this prompt: IndexError: index out of range")
        assert len(held_caches(served)) == 1
    assert served.chat().usage.completion_tokens
