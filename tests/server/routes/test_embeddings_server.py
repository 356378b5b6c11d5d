"""/v1/embeddings, through OpenAI's SDK and on the wire."""

import base64

import httpx
import jsonschema
import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

from mirada import LLM
from tests import tiny
from tests.support.serving import data_url, photo, refusal, serving


def showing(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build("clip", tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder, {"max_num_queued_reqs": 8}) as server:
        yield server


@pytest.fixture(scope="module")
def expected(folder):
    with LLM(folder, threads=1) as llm:
        yield lambda prompts: pytest.approx(np.array([one.outputs.embedding for one in llm.embed(prompts)]), abs=1e-5)


def post(served, **body):
    return httpx.post(f"{served.url}/v1/embeddings", json=body, timeout=60)


def vectors(reply):
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data])


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])  # the SDK asks for base64, and decodes it
def test_texts_and_token_ids_one_or_many(served, expected, form):
    texts = ["a cat", "two dogs"]
    ids = [served.engine.tokenizer.encode(text) for text in texts]
    for given, count in ((texts[0], 1), (texts, 2), (ids[0], 1), (ids, 2)):
        reply = served.sdk.embeddings.create(model="tiny", input=given, dimensions=24, user="me", **form)
        assert vectors(reply) == expected(texts[:count])
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids[:count]))


@pytest.mark.parametrize("field", ["messages", "input"])
def test_images_one_or_many_and_texts_among_them(served, expected, field):
    images = [{"multi_modal_data": {"image": data_url(seed)}} for seed in range(2)]
    one = served.sdk.post("/embeddings", cast_to=CreateEmbeddingResponse, body={field: showing(data_url())})
    assert vectors(one) == expected(images[0])
    assert (one.usage.prompt_tokens, one.media[0]["size"]) == (17, [56, 56])
    conversations = [showing(data_url(1)), [{"role": "user", "content": "a cat"}], showing(data_url())]
    many = served.sdk.post("/embeddings", cast_to=CreateEmbeddingResponse, body={field: conversations})
    assert vectors(many) == expected([images[1], "a cat", images[0]])


def test_items_as_sglang_takes_them(served, expected):
    reply = served.sdk.embeddings.create(model="tiny", input=[{"text": "a cat", "image": None}, {"image": data_url()}])
    assert vectors(reply) == expected(["a cat", {"multi_modal_data": {"image": data_url()}}])
    assert "video" in refusal(post(served, input=[{"video": "data:video/mp4;base64,"}]))["message"]


def test_base64_holds_the_same_floats_and_both_fit_the_description(served):
    description = httpx.get(f"{served.url}/openapi.json").json()
    schema = description["paths"]["/v1/embeddings"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    plain, packed = (post(served, messages=showing(data_url()), encoding_format=f).json() for f in ("float", "base64"))
    for reply in (plain, packed):
        jsonschema.validate(reply, schema | {"components": description["components"]})
    decoded = np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4")
    assert decoded.tolist() == plain["data"][0]["embedding"]


def test_a_reply_is_as_openai_describes_and_vllms_defaults_are_taken(served):
    reply = post(served, messages=showing(data_url()), add_special_tokens=False, continue_final_message=False)
    assert len(CreateEmbeddingResponse.model_validate_json(reply.text, strict=True).data) == 1
    assert refusal(post(served, input="a", add_special_tokens=False))["param"] == "add_special_tokens"
    assert httpx.get(f"{served.url}/model_info").json()["is_generation"] is False


def test_truncation_and_metrics(served):
    before = served.metric("prompt_tokens")
    assert post(served, input="a " * 100, truncate_prompt_tokens=-1).json()["usage"]["prompt_tokens"] == 77
    assert served.metric("prompt_tokens") == before + 77
    assert "request_success" in httpx.get(f"{served.url}/metrics").text


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({}, "input", "either input or messages"),
        ({"input": "a", "messages": photo()}, "input", "either input or messages"),
        *(({"input": bad}, "input", "input must be") for bad in ([], 3, {"prompt": "a"})),
        ({"input": ["a", 3]}, "input[1]", "a string or token ids"),
        ({"input": ["a", ""]}, "input[1]", "empty"),
        ({"input": [{"text": "a"}, {}]}, "input[1]", "empty"),
        ({"input": [{"text": "a"}, {"image": {"image_embeds": [0]}}]}, "input[1].image", "a string"),
        ({"input": [{"text": "a"}] * 2049}, "input", "at most 2048"),
        ({"input": [{"text": "a", "image": data_url()}]}, "input", "both text and an image"),
        ({"input": [[]]}, "input", "empty"),
        ({"input": [1.5]}, "input", "integers"),
        ({"input": ["a", "a " * 100]}, "input[1]", "set truncate_prompt_tokens"),
        ({"input": "a", "truncate_prompt_tokens": 78}, "truncate_prompt_tokens", "context of 77"),
        ({"input": ["a"] * 9}, None, "max_num_queued_reqs"),
        ({"input": ["a"] * 2049}, "input", "limit of 2048"),
        ({"input": "a", "dimensions": 8}, "dimensions", "must be 24"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format", "'float' or 'base64'"),
        ({"input": "a", "use_activation": False}, "use_activation", "not supported"),
        ({"messages": photo()}, "messages", "both text and an image"),
        ({"messages": "a"}, "messages", "a list"),
        ({"messages": showing(data_url()) * 2}, "messages", "a prompt of its own"),
    ],
)
def test_a_bad_request_is_refused_by_name(served, body, param, message):
    error = refusal(post(served, **body))
    assert (error["param"], message in error["message"]) == (param, True), error


def test_the_guards_on_files_and_addresses_hold(served, tmp_path):
    (path := tmp_path / "a.png").write_bytes(base64.b64decode(data_url().partition(",")[2]))
    for source in (path.as_uri(), str(path), f"{served.url}/health"):
        assert "allowed" in refusal(post(served, input=[{"image": source}]))["message"]
    for field in ("input", "messages"):
        assert "allowed" in refusal(post(served, **{field: showing(path.as_uri())}))["message"]
        assert "allowed" in refusal(post(served, **{field: [showing(f"{served.url}/health")]}))["message"]


def test_a_model_does_only_its_own_task(served, tiny_llama):
    for path, body in [
        ("/v1/chat/completions", {"messages": photo()}),
        ("/v1/chat/completions", {"messages": photo(), "stream": True}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/responses", {"input": "a"}),
        ("/generate", {"text": "a"}),
    ]:
        assert "cannot generate" in refusal(httpx.post(served.url + path, json=body))["message"]
    assert served.plan(messages=showing(data_url())).json()["prompt_tokens"] == 17
    with serving(tiny_llama) as writer, pytest.raises(openai.BadRequestError, match="cannot embed"):
        writer.sdk.embeddings.create(model="tiny", input="a")
