"""Requests and replies against the types of OpenAI's own package."""

import base64
import json
import typing

import httpx
import pydantic
import pytest
from openai import types
from openai.types import audio, chat, responses

from mirada.server.wire.audio import TranscriptionForm, TranslationForm
from mirada.server.wire.chat import ChatBody
from mirada.server.wire.completions import CompletionBody
from mirada.server.wire.embeddings import EmbeddingBody
from mirada.server.wire.responses import FunctionTool, ReasoningOptions, ResponsesBody, TextFormat, TextOptions
from mirada.server.wire.responses_input import CallOutput, InputMessage, PastCall, PastThought
from mirada.server.wire.sampling import JsonSchemaFormat, StreamOptions
from tests.samples import documents
from tests.samples.recordings import tones, wav
from tests.support.prompting import tiny_folder
from tests.support.serving import HELLO, data_url, photo, serving

CHAT = "/v1/chat/completions"
LOGPROBS = {"logprobs": True, "top_logprobs": 2}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
SOUND, PDF = (base64.b64encode(data).decode() for data in (wav(tones(0.2)), documents.coloured(1)))


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with serving(tiny_folder("qwen2_5_omni", tmp_path_factory)) as served, httpx.Client(base_url=served.url) as client:
        client.timeout = 60
        yield client


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ChatBody, chat.completion_create_params.CompletionCreateParamsStreaming),
        (StreamOptions, chat.ChatCompletionStreamOptionsParam),
        (JsonSchemaFormat, types.shared_params.response_format_json_schema.JSONSchema),
        (CompletionBody, types.completion_create_params.CompletionCreateParamsStreaming),
        (EmbeddingBody, types.EmbeddingCreateParams),
        (TranscriptionForm, audio.transcription_create_params.TranscriptionCreateParamsStreaming),
        (TranslationForm, audio.TranslationCreateParams),
        (ResponsesBody, responses.response_create_params.ResponseCreateParamsStreaming),
        (FunctionTool, responses.FunctionToolParam),
        (ReasoningOptions, types.shared_params.Reasoning),
        (TextOptions, responses.ResponseTextConfigParam),
        (TextFormat, responses.ResponseFormatTextJSONSchemaConfigParam),
        (InputMessage, responses.EasyInputMessageParam),
        (InputMessage, responses.ResponseOutputMessageParam),
        (PastCall, responses.ResponseFunctionToolCallParam),
        (CallOutput, responses.response_input_param.FunctionCallOutput),
        (PastThought, responses.ResponseReasoningItemParam),
    ],
    ids=lambda kind: kind.__name__,
)
def test_every_field_of_a_request_is_taken_ignored_or_refused_on_purpose(ours, theirs):
    known = {field.alias or name for name, field in ours.model_fields.items()} | {*ours.ignored, *ours.refused}
    assert typing.get_type_hints(theirs).keys() - known == set()


def details(kind):
    return typing.get_args(typing.get_type_hints(kind)["detail"])


def test_every_role_and_part_of_a_chat_is_taken(http):
    levels = details(chat.chat_completion_content_part_image_param.ImageURL)
    parts = [
        {"type": "text", "text": "Hello"},
        *({"type": "image_url", "image_url": {"url": data_url(), "detail": detail}} for detail in levels),
        {"type": "input_audio", "input_audio": {"data": SOUND, "format": "wav"}},
        {"type": "file", "file": {"file_data": PDF, "filename": "a.pdf"}},
    ]
    function = {"name": "f", "arguments": "{}"}
    messages = [
        *({"role": role, "content": parts[:1], "name": "me"} for role in ("system", "developer")),
        {"role": "user", "content": [part | BREAKPOINT for part in parts]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], "audio": None},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "content": parts[:1], "tool_call_id": "1"},
        {"role": "assistant", "content": None, "function_call": function},
        {"role": "function", "content": None, "name": "f"},
    ]
    pydantic.TypeAdapter(list[chat.ChatCompletionMessageParam]).validate_python(messages)
    reply = http.post("/v1/plan", json={"messages": messages})
    assert reply.status_code == 200, reply.text
    assert len(reply.json()["media"]) == len(parts) - 1 == 6


def test_every_part_of_a_response_is_taken(http):
    parts = [
        {"type": "input_image", "image_url": data_url(), "detail": detail, "file_id": None}
        for detail in details(responses.ResponseInputImageParam)
    ]
    parts += [
        {"type": "input_file", "file_data": PDF, "filename": "a.pdf", "detail": detail}
        for detail in details(responses.ResponseInputFileParam)
    ]
    content = [part | BREAKPOINT for part in (*parts, {"type": "input_text", "text": "Hello"})]
    reply = http.post("/v1/responses", json={"input": [{"role": "user", "content": content}], "max_output_tokens": 1})
    assert len(responses.Response.model_validate_json(reply.text, strict=True).media) == len(parts) == 7


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": photo(), "n": 2, **LOGPROBS},
        {"messages": HELLO, "stop": [chr(code) for code in range(1, 128)], "max_tokens": 200, **LOGPROBS},
        {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
    ],
)
def test_a_chat_completion_and_its_chunks(http, fields):
    body = {"max_tokens": 60, "temperature": 0, **fields}
    whole = chat.ChatCompletion.model_validate_json(http.post(CHAT, json=body).text, strict=True)
    stream = http.post(CHAT, json=body | {"stream": True, "stream_options": {"include_usage": True}})
    *events, done = (event.removeprefix("data: ") for event in stream.text.strip().split("\n\n"))
    *chunks, last = (chat.ChatCompletionChunk.model_validate_json(event, strict=True) for event in events)
    assert (done, last.choices, last.usage.total_tokens) == ("[DONE]", [], whole.usage.total_tokens)
    assert {(chunk.id, chunk.created, chunk.usage) for chunk in chunks} == {(last.id, last.created, None)}
    for choice in whole.choices:
        own = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert own[0].delta.role == "assistant"
        if choice.logprobs:
            assert [entry for piece in own for entry in piece.logprobs.content] == choice.logprobs.content


def test_a_completion_and_its_chunks(http):
    body = {"prompt": ["a", "b"], "max_tokens": 4, "logprobs": 2, "temperature": 0}
    types.Completion.model_validate_json(http.post("/v1/completions", json=body).text, strict=True)
    events = http.post("/v1/completions", json=body | {"stream": True}).text.split("\n\n")[:-2]
    assert events
    for chunk in (json.loads(event.removeprefix("data: ")) for event in events):
        for choice in chunk["choices"]:  # the package has no type for a chunk, whose reason is null until the last
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        types.Completion.model_validate(chunk, strict=True)


def test_models_and_errors(http):
    [listed] = http.get("/v1/models").json()["data"]
    assert types.Model.model_validate(listed, strict=True).id == http.get("/v1/models/tiny").json()["id"]
    for reply in (http.get("/v1/models/other"), http.get("/none"), http.get(CHAT), http.post(CHAT, json={})):
        assert types.ErrorObject.model_validate(reply.json()["error"], strict=True).type == "invalid_request_error"
