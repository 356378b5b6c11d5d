"""The OpenAPI description, tried by schemathesis: no request gives a 500, and every reply is as described."""

import json
import subprocess
import sys
from pathlib import Path

import httpx
import jsonschema
import pytest

from tests.serving import HELLO, film, photo, serving

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
LOGPROBS = {"logprobs": True, "top_logprobs": 1, "prompt_logprobs": 1, "return_token_ids": True}


@pytest.fixture(scope="module")
def served(tiny_smolvlm):
    # Only a listed host is ever looked up, so no URL that the fuzzer makes up leaves this process.
    with serving(tiny_smolvlm, max_model_len=512, allowed_media_domains=["never-used.invalid"]) as served:
        yield served


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": photo(), "max_tokens": 3, "n": 2, "user": "me", **LOGPROBS}),
        ("/v1/plan", {"messages": film(fps=1), "stream_options": None}),
        ("/v1/completions", {"prompt": ["a", "b"], "echo": True, "logprobs": 1, "max_tokens": 2}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 3}),
        ("/generate", {"text": "a", "return_logprob": True, "sampling_params": {"max_new_tokens": 2}}),
        ("/tokenize", {"messages": [HELLO[0] | {"name": "me"}], "return_token_strs": True}),
        ("/detokenize", {"tokens": [40]}),
    ],
)
def test_a_request_that_works_and_its_reply_are_as_described(served, path, body):
    description = httpx.get(f"{served.url}/openapi.json").json()
    operation, reply = description["paths"][path]["post"], httpx.post(served.url + path, json=body, timeout=60)
    assert reply.status_code == 200
    for value, part in ((body, operation["requestBody"]), (reply.json(), operation["responses"]["200"])):
        schema = part["content"]["application/json"]["schema"] | {"components": description["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)
        assert not jsonschema.Draft202012Validator(schema).is_valid({})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": photo(), "max_tokens": 3, "n": 2, **LOGPROBS}),
        ("/v1/completions", {"prompt": "a", "logprobs": 1, "max_tokens": 2, "stream_options": {"include_usage": True}}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 3}),
        ("/generate", {"text": ["a", "b"], "return_logprob": True, "sampling_params": {"max_new_tokens": 2}}),
    ],
)
def test_each_event_of_a_stream_is_as_described(served, path, body):
    description = httpx.get(f"{served.url}/openapi.json").json()
    schema = description["paths"][path]["post"]["responses"]["200"]["content"]["text/event-stream"]["schema"]
    data = schema["properties"]["data"]["anyOf"][-1]["contentSchema"] | {"components": description["components"]}
    reply = httpx.post(served.url + path, json=body | {"stream": True}, timeout=60)
    for lines in reply.text.removesuffix("\n\n").split("\n\n"):
        event = dict(line.split(": ", 1) for line in lines.splitlines())
        jsonschema.Draft202012Validator(schema).validate(event)
        if event["data"] != "[DONE]":
            jsonschema.Draft202012Validator(data).validate(json.loads(event["data"]))


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_schemathesis_finds_no_failure(served, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json", "--checks", CHECKS]
    options = ["--max-examples=100", "--seed=1", "--request-timeout=60", "--suppress-health-check=all", "--no-color"]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    print(result.stdout[-6000:])
    assert result.returncode == 0
