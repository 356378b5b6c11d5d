"""OpenAI's `prediction`, through its SDK and in its batch format."""

import json

import pytest

from mirada.cli.main import run
from mirada.core.sampling import MAX_PREDICTION_BYTES
from tests.support.batching import rows_of
from tests.support.serving import HELLO, refusal, serving

LETTERS = {"allowed_token_ids": list(range(64, 90)), "seed": 0, "temperature": 5, "max_tokens": 40}


@pytest.fixture(scope="module")
def served(tiny_llama):
    with serving(tiny_llama) as served:
        yield served


@pytest.fixture(scope="module")
def answer(served):
    reply = served.chat(extra_body=LETTERS)
    assert reply.usage.completion_tokens_details is None
    return reply.choices[0].message.content


def predicting(content):
    return {"type": "content", "content": content}


def counts(usage):
    details = usage.completion_tokens_details
    return usage.completion_tokens, details.accepted_prediction_tokens, details.rejected_prediction_tokens


def test_every_spelling_gives_the_same_answer_and_counts(served, answer):
    parts = [{"type": "text", "text": text} for text in (answer[:11], answer[11:], "123")]
    for prediction in (predicting(answer + "123"), predicting(parts), answer + "123"):
        reply = served.chat(prediction=prediction, extra_body=LETTERS)
        assert (reply.choices[0].message.content, counts(reply.usage)) == (answer, (40, 40, 3))


@pytest.mark.parametrize(("content", "rejected"), [("12345", 10), ("", 0), ([], 0)])
def test_each_answer_counts_what_it_did_not_use(served, answer, content, rejected):
    reply = served.chat(prediction=predicting(content), n=2, extra_body=LETTERS)
    assert (reply.choices[0].message.content, counts(reply.usage)) == (answer, (80, 0, rejected))


def test_a_stream_counts_as_it_goes(served, answer):
    options = {"include_usage": True, "continuous_usage_stats": True}
    prediction = predicting(answer + "123")
    *chunks, last = served.chat(prediction=prediction, stream=True, stream_options=options, extra_body=LETTERS)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == answer
    assert len(chunks) < 12
    assert all(
        tokens == accepted and not rejected for tokens, accepted, rejected in (counts(c.usage) for c in chunks[:-1])
    )
    assert counts(last.usage) == (40, 40, 3)


@pytest.mark.parametrize(
    ("prediction", "param"),
    [
        ({"type": "file", "content": "a"}, "prediction.type"),
        ({"type": "content"}, "prediction.content"),
        (predicting(3), "prediction.content"),
        (predicting([{"type": "image_url", "text": "a"}]), "prediction.content[0].type"),
        (predicting([{"type": "text", "text": "a" * MAX_PREDICTION_BYTES}] * 2), "prediction"),
        (3, "prediction"),
    ],
)
def test_a_bad_one_is_refused(served, prediction, param):
    assert refusal(served.post(prediction=prediction))["param"] == param


def test_in_a_batch_file(tiny_llama, answer, tmp_path):
    body = {"model": str(tiny_llama), "messages": HELLO, "prediction": predicting(answer), **LETTERS}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    run(["batch", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl"), "--threads", "1"])
    row = rows_of(tmp_path / "out.jsonl")["a"]
    assert row["text"] == answer
    assert row["response"]["body"]["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 40
