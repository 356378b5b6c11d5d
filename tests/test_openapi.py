"""The OpenAPI description, tried by schemathesis: no request gives a 500, and every reply is as described."""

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
    with serving(tiny_smolvlm, max_model_len=512) as served:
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


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_schemathesis_finds_no_failure(served, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json", "--checks", CHECKS]
    options = ["--max-examples=100", "--seed=1", "--request-timeout=60", "--suppress-health-check=all", "--no-color"]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    print(result.stdout[-6000:])
    assert result.returncode == 0
