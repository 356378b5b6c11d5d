"""Every route against the OpenAPI description: a valid request gets its answer, and any other a described refusal."""

import contextlib
import copy
import json
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import jsonschema
import pytest

import mirada
from mirada.server.app import ROUTES
from mirada.server.openapi import describe
from tests.samples.recordings import wav
from tests.samples.speaking import MODEL, tones
from tests.support.prompting import tiny_folder
from tests.support.serving import HELLO, film, photo, serving

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
LOGPROBS = {"logprobs": True, "top_logprobs": 1, "prompt_logprobs": 1, "return_token_ids": True}
THREE_TOKENS = {"max_tokens": 3, "ignore_eos": True}
ODD_VALUES = [True, -1, 0, 1, 2**70, 0.5, "", "a", [], [1], ["a"], [[]], [None], {}, {"a": 1}, {"type": "a"}]

DESCRIPTION = describe(ROUTES)
OPERATIONS = {
    f"{method.upper()} {path}": operation
    for path, methods in DESCRIPTION["paths"].items()
    for method, operation in methods.items()
}


class Example(NamedTuple):
    is_right: Callable[[Any], object]
    """Takes the reply's JSON, or else its text."""
    body: Any = None
    family: str = "smolvlm"


def echoes(reply):
    return [choice["text"].lstrip()[0] for choice in reply["choices"]] == ["a", "b"]


GENERATE = Example(
    lambda reply: len(reply["output_ids"]) == len(reply["meta_info"]["output_token_logprobs"]) == 2,
    {"text": "a", "return_logprob": True, "sampling_params": {"max_new_tokens": 2, "ignore_eos": True}},
)
AUDIO = Example(
    lambda reply: reply["duration"] == pytest.approx(reply["usage"]["seconds"], abs=1),
    {"response_format": "verbose_json", "language": "en", "max_completion_tokens": 4},
    "whisper",
)
EMPTY = Example(lambda text: text == "")
MODEL_INFO = Example(lambda reply: reply["has_image_understanding"] and not reply["has_audio_understanding"])
EXAMPLES = {
    "POST /v1/chat/completions": Example(
        lambda reply: [len(choice["token_ids"]) for choice in reply["choices"]] == [3, 3] and reply["media"],
        {"messages": photo(), "n": 2, "user": "me", **THREE_TOKENS, **LOGPROBS},
    ),
    "POST /v1/plan": Example(
        lambda reply: reply["prompt_tokens"] > reply["media"][0]["tokens"] > 0,
        {"messages": film(fps=1), "stream_options": None},
    ),
    "POST /v1/completions": Example(echoes, {"prompt": ["a", "b"], "echo": True, "logprobs": 1, "max_tokens": 2}),
    "POST /v1/responses": Example(
        lambda reply: reply["output"] and reply["usage"]["output_tokens"] == 3,
        {"input": "Hello", "max_output_tokens": 3, "ignore_eos": True},
    ),
    "POST /v1/embeddings": Example(
        lambda reply: [round(sum(x * x for x in entry["embedding"]), 3) for entry in reply["data"]] == [1, 1],
        {"input": ["a", "b"]},
        "clip",
    ),
    "POST /v1/audio/transcriptions": AUDIO,
    "POST /v1/audio/translations": AUDIO,
    "POST /generate": GENERATE,
    "PUT /generate": GENERATE,
    "POST /abort_request": EMPTY._replace(body={"rid": "unknown"}),
    "POST /tokenize": Example(
        lambda reply: reply["count"] == len(reply["tokens"]) == len(reply["token_strs"]) > 0,
        {"messages": [HELLO[0] | {"name": "me"}], "return_token_strs": True},
    ),
    "POST /detokenize": Example(lambda reply: reply["prompt"], {"tokens": [40]}),
    "GET /v1/models": Example(lambda reply: [model["id"] for model in reply["data"]] == ["tiny"]),
    "GET /v1/models/{model}": Example(lambda reply: (reply["id"], reply["max_model_len"]) == ("tiny", 512)),
    "GET /model_info": MODEL_INFO,
    "GET /get_model_info": MODEL_INFO,
    "GET /playground/model": Example(lambda reply: reply["task"] == "chat" and "image" in reply["takes"]),
    "POST /reset_prefix_cache": Example(lambda reply: reply["success"]),
    "POST /reset_mm_cache": Example(lambda reply: reply["success"]),
    "GET /health": EMPTY,
    "GET /metrics": Example(lambda text: "mirada:num_requests_running" in text),
    "GET /version": Example(lambda reply: reply["version"] == mirada.__version__),
    "GET /openapi.json": Example(lambda reply: reply == DESCRIPTION),
    **{
        f"{method} {path}": example
        for method in ("GET", "POST")
        for path, example in {
            "/ping": EMPTY,
            "/flush_cache": Example(lambda text: "flushed" in text),
            "/start_expert_distribution_record": Example(lambda text: "Recording" in text, family="qwen3_moe"),
            "/stop_expert_distribution_record": Example(lambda text: "Stopped" in text, family="qwen3_moe"),
            "/dump_expert_distribution_record": Example(lambda reply: reply["pools"], family="qwen3_moe"),
        }.items()
    },
}


@pytest.fixture(scope="module")
def client_for(tmp_path_factory):
    """Starts a family's server when it is first needed."""
    clients = {}

    def client(family):
        if family not in clients:
            # Only a listed host is ever looked up, so no URL that is made up here leaves this process.
            settings = {"allowed_media_domains": ["never-used.invalid"]}
            settings |= {"max_model_len": 512} if family == "smolvlm" else {}
            # The tiny random Whisper lacks the tokens that a transcription needs.
            model = MODEL if family == "whisper" else tiny_folder(family, tmp_path_factory)
            served = stack.enter_context(serving(model, **settings))
            clients[family] = stack.enter_context(httpx.Client(base_url=served.url, timeout=60))
        return clients[family]

    with contextlib.ExitStack() as stack:
        yield client


def send(client, name, body):
    method, path = name.split()
    if "multipart/form-data" in OPERATIONS[name].get("requestBody", {}).get("content", {}):
        form = {key: value if isinstance(value, str) else json.dumps(value) for key, value in body.items()}
        return client.request(method, path, data=form, files={"file": wav(tones([(0.5, 1)]))})
    return client.request(method, path.format(model="tiny"), json=body)


def closed(components):
    """The description lets a reply gain fields in later releases. Here, a field that it lacks is a fault."""
    components = copy.deepcopy(components)
    for schema in components["schemas"].values():
        schema.setdefault("additionalProperties", False)
    return components


COMPONENTS = closed(DESCRIPTION["components"])


def validator(schema):
    return jsonschema.Draft202012Validator(schema | {"components": COMPONENTS})


def described_content(name, reply):
    """The reply's JSON, events or text, once its status, type and body have been found in the description."""
    responses = OPERATIONS[name]["responses"]
    assert str(reply.status_code) in responses, reply.text
    content = responses[str(reply.status_code)]["content"]
    if not content:
        assert reply.content == b""
        return ""
    media_type = reply.headers["content-type"].partition(";")[0]
    schema = content[media_type]["schema"]
    if media_type == "text/event-stream":
        return described_events(schema, reply.text)
    value = reply.json() if media_type == "application/json" else reply.text
    validator(schema).validate(value)
    return value


def described_events(schema, text):
    values = []
    for lines in text.removesuffix("\n\n").split("\n\n"):
        event = dict(line.split(": ", 1) for line in lines.splitlines())
        validator(schema).validate(event)
        if event["data"] != "[DONE]":
            values.append(json.loads(event["data"]))
            validator(schema["properties"]["data"]["anyOf"][-1]["contentSchema"]).validate(values[-1])
    return values


def test_every_route_has_an_example():
    assert EXAMPLES.keys() == OPERATIONS.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_valid_request_gets_the_right_answer_as_described(client_for, name):
    example = EXAMPLES[name]
    reply = send(client_for(example.family), name, example.body)
    assert reply.status_code == 200, reply.text
    assert example.is_right(described_content(name, reply)), reply.text
    if request := OPERATIONS[name].get("requestBody", {}).get("content", {}).get("application/json"):
        validator(request["schema"]).validate(example.body)
        if name != "POST /abort_request":  # Its fields are all optional, and its reply is empty.
            answer = OPERATIONS[name]["responses"]["200"]["content"]["application/json"]
            assert not validator(request["schema"]).is_valid({}) and not validator(answer["schema"]).is_valid({})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("POST /v1/chat/completions", {}),
        ("POST /v1/completions", {"prompt": "a", "echo": False, "stream_options": {"include_usage": True}}),
        ("POST /v1/responses", {}),
        ("POST /generate", {"text": ["a", "b"]}),
        ("POST /v1/audio/transcriptions", {"response_format": "json"}),
    ],
)
def test_each_event_of_a_stream_is_as_described(client_for, name, changes):
    example = EXAMPLES[name]
    reply = send(client_for(example.family), name, example.body | changes | {"stream": True})
    assert (reply.status_code, reply.headers["content-type"].partition(";")[0]) == (200, "text/event-stream")
    events = described_content(name, reply)
    assert events and not any("error" in event for event in events)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if EXAMPLES[name].body and name.startswith("POST")])
def test_an_odd_value_in_any_field_gets_only_a_described_reply(client_for, name):
    example = EXAMPLES[name]
    [content] = OPERATIONS[name]["requestBody"]["content"].values()
    fields = COMPONENTS["schemas"][content["schema"]["$ref"].rpartition("/")[2]]["properties"]
    body = example.body | ({"messages": HELLO} if "messages" in example.body else {})
    rng = random.Random(name)
    statuses = set()
    for field in [*fields, "unknown"]:
        reply = send(client_for(example.family), name, body | {field: rng.choice(ODD_VALUES)})
        described_content(name, reply)
        statuses.add(reply.status_code)
    assert 400 in statuses and max(statuses) < 500


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_schemathesis_finds_no_failure(client_for, tmp_path):
    url = client_for("smolvlm").base_url.join("/openapi.json")
    command = [Path(sys.executable).with_name("schemathesis"), "run", str(url), "--checks", CHECKS]
    options = ["--max-examples=100", "--seed=1", "--request-timeout=60", "--suppress-health-check=all", "--no-color"]
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    print(result.stdout[-6000:])
    assert result.returncode == 0
