"""The Responses API, judged by OpenAI's SDK and by the chat route."""

import copy
import itertools
import json
import random
import threading

import httpx
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from mirada.runner import sampler
from mirada.server.wire import responses_reply
from tests import tiny
from tests.support.serving import data_url, film, planned, refusal, serving

ASK = {"model": "tiny", "input": "Hello", "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY | {"additionalProperties": False}, "strict": True}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
NO_THOUGHT = {"reasoning": {"effort": "none"}}
EVENT, OWN_EVENT = pydantic.TypeAdapter(ResponseStreamEvent), pydantic.TypeAdapter(responses_reply.ResponseEvent)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build("qwen3_vl", tmp_path_factory.mktemp("responses"), thinking="hybrid")


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder) as served:
        yield served


@pytest.fixture(scope="module")
def post(served):
    with httpx.Client(timeout=60) as client:
        yield lambda **fields: client.post(f"{served.url}/v1/responses", content=json.dumps(ASK | fields))


def whole(reply):
    assert reply.status_code == 200, reply.text
    Response.model_validate(reply.json(), strict=True)
    return reply.json()


def events_of(reply):
    assert reply.status_code == 200, reply.text
    events = []
    for number, block in enumerate(reply.text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        event = json.loads(data.removeprefix("data: "))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        EVENT.validate_python(event, strict=True)
        assert OWN_EVENT.validate_python(event, strict=True) == event
        events.append(event)
    return events


def replayed(events):
    """The final response, once every event has been seen to lead up to it."""
    created, started, *middle, last = events
    assert (created["type"], started["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["output"], last["type"]) == ([], "response." + last["response"]["status"])
    assert [event["output_index"] for event in middle] == sorted(event["output_index"] for event in middle)
    for index, item in enumerate(last["response"]["output"]):
        added, *inner, done = [event for event in middle if event["output_index"] == index]
        assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
        assert (added["item"]["status"], done["item"]) == ("in_progress", item)
        assert {added["item"]["id"], *(event["item_id"] for event in inner)} == {item["id"]}
        if item["type"] == "function_call":
            kind, key, filled = "function_call_arguments", "arguments", item
        else:
            opened, *inner, closed = inner
            kind, key, filled = item["content"][0]["type"], "text", item["content"][0]
            assert (opened["type"], opened["part"]["text"]) == ("response.content_part.added", "")
            assert (closed["type"], closed["part"]) == ("response.content_part.done", filled)
        *deltas, end = inner
        assert [event["type"] for event in inner] == [f"response.{kind}.delta"] * len(deltas) + [
            f"response.{kind}.done"
        ]
        assert "".join(event["delta"] for event in deltas) == end[key] == filled[key]
        assert [entry for event in deltas for entry in event.get("logprobs", [])] == filled.get("logprobs", [])
    return last["response"]


def lasting(value):
    """Without what differs from one request to the next."""
    if isinstance(value, dict):
        passing = ("id", "call_id", "created_at", "timings", "cached_tokens")
        return {key: lasting(item) for key, item in value.items() if key not in passing}
    return list(map(lasting, value)) if isinstance(value, list) else value


def said(response):
    return [(i["type"], i["content"][0]["text"] if "content" in i else i["arguments"]) for i in response["output"]]


LOOSE = WEATHER | {"strict": False}  # A strict tool's grammar would allow no second call.
THOUGHT, CALLED = ("reasoning", "hé"), ("function_call", '{"city": "Oslo"}')


@pytest.mark.parametrize(
    ("text", "fields", "items", "thought"),
    [
        ("", {}, [("message", "")], 0),
        ("é <b", {}, [("message", "é <b")], 0),
        ("<think>\nhé\n</think>\n\néa", {}, [THOUGHT, ("message", "éa")], 5),
        ("<think>\nhé\n</think>\n\nab", {"include_reasoning": False}, [("message", "ab")], 5),
        ("<think>\n\n</think>\n\nab", {}, [("message", "ab")], 2),
        ("<think>a</think>", NO_THOUGHT, [("message", "<think>a</think>")], 0),
        (f"<think>hé</think>a\n{CALL}\nb{CALL}", {}, [THOUGHT, ("message", "a"), CALLED, ("message", "b"), CALLED], 3),
        (f"{CALL}a{CALL}b", {"parallel_tool_calls": False, "tools": [LOOSE]}, [CALLED, ("message", "ab")], 0),
        (CALL, {"tool_choice": "none"}, [("message", CALL)], 0),
    ],
)
def test_a_stream_builds_the_plain_reply(post, say, text, fields, items, thought):
    say(text)
    fields = {"tools": [WEATHER], **LOGPROBS, **fields}
    plain = whole(post(**fields))
    assert (said(plain), plain["status"]) == (items, "completed")
    assert plain["usage"]["output_tokens_details"] == {"reasoning_tokens": thought}
    for part in (item["content"][0] for item in plain["output"] if item["type"] == "message"):
        assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode() == part["text"]
        assert all(len(entry["top_logprobs"]) == 2 for entry in part["logprobs"])
    assert lasting(replayed(events_of(post(stream=True, **fields)))) == lasting(plain)


def test_an_answer_that_is_cut_off_is_incomplete(post, say):
    say("<think>abcdef")
    response = replayed(events_of(post(stream=True, max_output_tokens=4)))
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (said(response), response["output"][0]["status"]) == ([("reasoning", "abc")], "incomplete")
    assert (response["usage"]["output_tokens"], response["usage"]["output_tokens_details"]["reasoning_tokens"]) == (
        4,
        3,
    )


def test_the_request_is_echoed_and_not_stored(post):
    echoed = {"metadata": {"a": "b"}, "instructions": "Be brief. " * 9, "top_p": 0.5, "max_output_tokens": 2}
    _, response = (whole(post(store=True, **echoed)) for _ in range(2))
    assert {key: response[key] for key in echoed} == echoed
    assert response["store"] is False
    assert 0 < response["usage"]["input_tokens_details"]["cached_tokens"] < response["usage"]["input_tokens"]
    assert response["timings"]


def history():
    text = {"type": "input_text", "text": "Look"}
    image = {"type": "input_image", "image_url": data_url(), "detail": "low", "file_id": None}
    answer = [{"type": "output_text", "text": "So", "annotations": [], "logprobs": [], "parsed": None}]
    return [
        {"role": "developer", "content": "Help"},
        {"type": "message", "role": "user", "content": [text, image]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "id": "msg_1", "status": "completed", "role": "assistant", "content": answer},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"type": "function_call_output", "call_id": "a", "output": [text, image | {"detail": "original"}]},
    ]


def test_items_mean_what_a_chat_means(served, post):
    text, video = {"type": "text", "text": "Look"}, film()[0]
    clip, question = video["content"]
    low, high = ({"type": "image_url", "image_url": {"url": data_url(), "detail": d}} for d in ("low", "high"))
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "developer", "content": "Help"},
        {"role": "user", "content": [text, low]},
        {"role": "assistant", "reasoning": "Hm", "content": "SoNo", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [text, high]},
        video,
    ]
    tool = {"type": "function", "function": {key: value for key, value in WEATHER.items() if key != "type"}}
    only_a = {"logit_bias": {str(served.engine.tokenizer.encode("a")[0]): 100}}
    chat = served.post(messages=messages, tools=[tool], max_tokens=3, logprobs=True, **only_a).json()
    fields = {"instructions": "Be brief", "tools": [WEATHER], "max_output_tokens": 3, **LOGPROBS, **only_a}
    response = whole(
        post(input=[*history(), video | {"content": [clip | {"type": "input_video"}, question]}], **fields)
    )
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert planned(response["media"]) == planned(chat["media"])
    ours, theirs = response["output"][0]["content"][0]["logprobs"], chat["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in ours] == pytest.approx([entry["logprob"] for entry in theirs], abs=1e-5)


def test_an_unfinished_message_is_continued(served, post):
    begun = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Well"}]
    response = whole(post(input=[begun[0], begun[1] | {"status": "incomplete"}], max_output_tokens=1))
    plan = served.plan(messages=begun, continue_final_message=True).json()
    assert response["usage"]["input_tokens"] == plan["prompt_tokens"]


def test_the_sdk_makes_a_tool_round_trip(served, say):
    say(f"<think>hm</think>Wait{CALL}")
    with served.sdk.responses.stream(**ASK, tools=[WEATHER], **LOGPROBS) as stream:
        snapshots = {event.type: event.snapshot for event in stream if hasattr(event, "snapshot")}
        first = stream.get_final_response()
    assert list(snapshots.values()) == ["Wait", '{"city": "Oslo"}']
    assert first.output[-1].parsed_arguments == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain"}
    for output in (first.output, [item.model_dump(warnings=False) for item in first.output]):
        items = [{"role": "user", "content": "Hello"}, *output, result]
        second = served.sdk.responses.create(**ASK | {"input": items}, tools=[WEATHER])
        assert second.output_text == "Wait"
        assert second.usage.input_tokens > first.usage.total_tokens


class Verdict(pydantic.BaseModel):
    sunny: bool


def test_the_sdk_parses_a_constrained_answer(served):
    response = served.sdk.responses.parse(**ASK, **NO_THOUGHT, text_format=Verdict, max_output_tokens=200)
    assert isinstance(response.output_parsed, Verdict)
    assert response.text.format.name == "Verdict"


def test_json_object_begins_an_object(post):
    response = whole(post(text={"format": {"type": "json_object"}}, max_output_tokens=8, **NO_THOUGHT))
    assert said(response)[0][1].lstrip().startswith("{")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "weather"}])
def test_a_call_is_enforced(post, choice):
    fields = {"tools": [WEATHER], "tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 200}
    response = whole(post(**fields, **NO_THOUGHT))
    assert [json.loads(item["arguments"]) for item in response["output"]] == [{"city": "Oslo"}]
    assert response["tool_choice"] == choice


def asking(*parts):
    return {"instructions": "Help", "input": [*history()[2:5], {"role": "user", "content": list(parts)}]}


BAD_IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
REFUSED = [
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"background": True}, "background"),
    ({"truncation": "auto"}, "truncation"),
    ({"input": None}, "input"),
    ({"input": []}, "input"),
    ({"input": [{}] * 10_001}, "input"),
    ({"metadata": dict.fromkeys(range(257), "a")}, "metadata"),
    ({"tools": [WEATHER | {"parameters": {"properties": {"a": {"type": "no"}}}}], "tool_choice": "required"}, "tools"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"top_logprobs": 10**6}, "top_logprobs"),
    ({"tools": [{"type": "web_search", "filters": {}}]}, "tools[0].type"),
    ({"tools": [WEATHER, WEATHER]}, "tools[1].name"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
    ({"tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "text.format.schema"),
    ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
    ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role"),
    ({"input": [{"type": "function_call", "call_id": "a", "name": "b"}]}, "input[0].arguments"),
    ({"input": [{"type": "function_call_output", "call_id": "a", "output": [BAD_IMAGE]}]}, "input[0].output[0]"),
    ({"input": [*history()[2:5], {"role": "assistant", "content": [BAD_IMAGE]}]}, "input[3].content[0]"),
    (asking({"type": "input_text", "text": "a"}, BAD_IMAGE), "input[3].content[1]"),
    (asking({"type": "input_text", "text": 1}), "input[3].content[0].text"),
    (asking({"type": "input_image", "file_id": "file_1"}), "input[3].content[0].file_id"),
    (asking({"type": "input_file", "file_id": "file_1"}), "input[3].content[0].file_id"),
    (asking({"type": "image_embeds", "image_embeds": "AAAA"}), "input[3].content[0]"),
]


@pytest.mark.parametrize(("fields", "param"), REFUSED)
def test_a_refusal_names_the_field_as_the_client_did(post, fields, param):
    error = refusal(post(stream=True, **fields))
    assert error["param"] == param
    assert all(step in error["message"] for step in param.split("."))
    assert "messages[" not in error["message"]


def test_a_quoted_value_is_not_respelled(post):
    assert "'max_tokens'" in refusal(post(tool_choice={"type": "function", "name": "max_tokens"}))["message"]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_no_damaged_request_gives_a_500(post):
    rng, odd = random.Random(0), [None, True, -1, 1e300, 10**400, "", "\ud800", [], [None], [[]], {}, {"type": []}]
    form = {"format": {"type": "json_schema", "name": "a", "schema": CITY}}
    valid = {"input": history(), "tools": [WEATHER], "text": form, "metadata": {"a": "b"}, "instructions": "a"}
    valid |= {"tool_choice": "auto", "top_p": 1, "seed": 1, "stop": ["a"], **LOGPROBS, **NO_THOUGHT}
    statuses = set()
    for _ in range(150):
        fields = copy.deepcopy(valid)
        parent, key = rng.choice(list(places(fields)))
        parent[key] = rng.choice(odd)
        reply = post(max_output_tokens=1, **fields)
        statuses.add(reply.status_code)
        if reply.status_code != 400:
            whole(reply)
        else:
            assert "messages" not in (refusal(reply)["param"] or "")
    assert statuses == {200, 400}


def test_an_engine_failure_ends_the_stream_with_a_failed_response(folder, monkeypatch):
    def broken(*arguments):
        if next(steps) == 5:
            begun.wait(30)
            raise RuntimeError("broken")
        return real(*arguments)

    begun, steps, real = threading.Event(), itertools.count(), sampler.sample
    monkeypatch.setattr(sampler, "sample", broken)
    fields = ASK | {"stream": True, "ignore_eos": True}
    with serving(folder) as own, httpx.stream("POST", f"{own.url}/v1/responses", json=fields, timeout=60) as reply:
        begun.set()
        reply.read()
    response = replayed(events_of(reply))
    assert (response["status"], response["error"]["code"]) == ("failed", "server_error")
