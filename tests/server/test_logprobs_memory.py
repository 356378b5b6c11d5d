"""The server keeps logprobs packed, and spells them only as it sends them."""

import json
import tracemalloc

import httpx
import pytest

from mirada import LLM, SamplingParams
from tests.support.serving import HELLO, serving

TOKENS = 400
PROMPT = [40 + index % 200 for index in range(TOKENS)]
LONG = {"ignore_eos": True, "seed": 0}


@pytest.fixture(scope="module")
def served(tiny_llama):
    """A chunk of a prompt has its logprobs as objects for a moment, so chunks are short."""
    with serving(tiny_llama, max_num_batched_tokens=32) as running:
        yield running


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "n": 8, "max_tokens": 50, "logprobs": True, "top_logprobs": 20}),
        ("/v1/completions", {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 20, "stream": True}),
        ("/generate", {"input_ids": PROMPT, "return_logprob": True, "top_logprobs_num": 20, "logprob_start_len": 0}),
    ],
)
def test_a_token_takes_under_3_kb(served, path, body):
    body = body | ({"sampling_params": {"max_new_tokens": 0}} if path == "/generate" else LONG)
    with httpx.Client(base_url=served.url, timeout=60) as client:
        expected = len(client.post(path, json=body).content)
        tracemalloc.start()
        try:
            with client.stream("POST", path, json=body) as reply:
                size = sum(map(len, reply.iter_raw()))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert reply.status_code == 200 and size == pytest.approx(expected, abs=500)
    assert peak < 3000 * TOKENS


def test_a_long_reply_has_the_logprobs_that_python_gives(served, tiny_llama):
    fields = {"max_tokens": 70, "logprobs": 20, "prompt_logprobs": 20, **LONG}
    with LLM(tiny_llama, threads=1) as llm:
        [output] = llm.generate({"prompt_token_ids": PROMPT[:100]}, SamplingParams(**fields))
    reply = httpx.post(f"{served.url}/v1/completions", json={"prompt": PROMPT[:100], **fields}, timeout=60)
    [choice], [answer] = json.loads(reply.content)["choices"], output.outputs
    assert isinstance(answer.logprobs, list)
    chosen = [entries[token].logprob for token, entries in zip(answer.token_ids, answer.logprobs, strict=True)]
    assert choice["logprobs"]["token_logprobs"] == chosen
    assert choice["prompt_logprobs"][1:] == [
        {
            str(token): {"logprob": e.logprob, "rank": e.rank, "decoded_token": e.decoded_token}
            for token, e in at.items()
        }
        for at in output.prompt_logprobs[1:]
    ]
