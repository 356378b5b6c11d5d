"""The calls and thoughts of Qwen3.5 and Gemma 4 over HTTP, with no parser named."""

import json
import shutil
from dataclasses import dataclass

import httpx
import jsonschema
import pytest

from tests import tiny
from tests.samples.listings import PUBLISHED, needs_published
from tests.server.routes.test_chat_tools import summary, tool
from tests.server.routes.test_responses import events_of, replayed, whole
from tests.support.prompting import tiny_folder
from tests.support.serving import HELLO, serving
from tests.tiny.shared import CHATML, template

STOP = {"type": "object", "properties": {"zip": {"type": "string", "maxLength": 3}}, "required": ["zip"]}
TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Oslo", "12"]},
        "hourly": {"type": "boolean"},
        "stops": {"type": "array", "items": STOP, "maxItems": 2},
    },
    "required": ["city", "hourly", "stops"],
}
TOOLS = [tool("trip", TRIP), tool("stop", STOP)]
ARGUMENTS = '{"city": "12", "hourly": true, "stops": [{"zip": "é"}]}'


@dataclass(frozen=True)
class Dialect:
    recipe: str
    thought: str
    call: str
    end: str
    """The token that follows a call."""


QWEN = Dialect(
    "qwen3_5_text",
    "Hm.\n</think>\n\n",
    "<tool_call>\n<function=trip>\n<parameter=city>\n12\n</parameter>\n<parameter=hourly>\nTrue\n</parameter>\n"
    '<parameter=stops>\n[{"zip": "é"}]\n</parameter>\n</function>\n</tool_call>',
    "<|im_end|>",
)
GEMMA = Dialect(
    "gemma4_text",
    "<|channel>thought\nHm.\n<channel|>",
    '<|tool_call>call:trip{city:<|"|>12<|"|>,hourly:true,stops:[{zip:<|"|>é<|"|>}]}<tool_call|>',
    "<|tool_response>",
)
OPENS_A_THOUGHT = template(
    *CHATML[:2], rf"{CHATML[2]} + '<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '')"
)


def published(dialect, name):
    return pytest.param((dialect, str(PUBLISHED / name / "chat_template.jinja")), id=name, marks=needs_published)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((QWEN, OPENS_A_THOUGHT), id="qwen"),
        pytest.param((GEMMA, None), id="gemma"),
        published(QWEN, "Qwen3.6-27B-NVFP4"),
        published(GEMMA, "gemma-4-E2B-it"),
    ],
)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def dialect(family):
    return family[0]


@pytest.fixture(scope="module")
def served(family, tmp_path_factory):
    dialect, source = family
    folder = shutil.copytree(tiny_folder(dialect.recipe, tmp_path_factory), tmp_path_factory.mktemp("copy") / "model")
    ids = {
        token["content"]: token["id"] for token in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    }
    tiny.edit_json(folder / "generation_config.json", lambda values: values.update(eos_token_id=[ids[dialect.end]]))
    with serving(folder, chat_template=source, hf_overrides={"max_position_embeddings": 4096}) as served:
        yield served


def test_a_thought_and_a_call_come_apart_alike_streamed_and_not(served, dialect, say):
    say(f"{dialect.thought}Wait.{dialect.call}", dialect.end)
    fields = {"tools": TOOLS, "max_tokens": 300, "reasoning_effort": "low"}
    expected = ("Hm.", "Wait.", [("trip", ARGUMENTS)], "tool_calls")
    assert summary(served.chat(**fields).choices[0]) == expected
    with served.sdk.chat.completions.stream(model="tiny", messages=HELLO, **fields) as stream:
        assert summary(stream.get_final_completion().choices[0]) == expected


def test_a_response_is_sent_back_with_its_result_and_the_model_thinks_again(served, dialect, say):
    def post(items, **fields):
        tools = [{"type": "function", **one["function"]} for one in TOOLS]
        body = {"model": "tiny", "input": items, "tools": tools, "reasoning": {"effort": "low"}, **fields}
        return httpx.post(f"{served.url}/v1/responses", json=body, timeout=60)

    say(dialect.thought + dialect.call, dialect.end)
    first = replayed(events_of(post(HELLO, stream=True)))
    thought, call = first["output"]
    assert (thought["content"][0]["text"], call["name"], call["arguments"]) == ("Hm.", "trip", ARGUMENTS)
    assert 3 <= first["usage"]["output_tokens_details"]["reasoning_tokens"] <= 5
    say(f"{dialect.thought}Sunny.", dialect.end)
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "sun"}
    second = whole(post([*HELLO, thought, call, result]))
    assert [item["content"][0]["text"] for item in second["output"]] == ["Hm.", "Sunny."]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "trip"}}])
def test_a_demanded_call_is_enforced_on_a_model_that_talks_nonsense(served, choice):
    # Gemma may think unasked, and this model would never stop.
    unthinking = dict.fromkeys(served.engine.tokenizer.encode("<|channel>", add_special_tokens=False)[:1], -100)
    fields = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none", "max_tokens": 400}
    fields |= {"logit_bias": unthinking} if served.engine.replies.thinks_unasked else {}
    for answer in served.chat(tools=TOOLS, temperature=1, seed=0, n=3, **fields).choices:
        _, text, [(name, arguments)], reason = summary(answer)
        assert (text, reason) == (None, "tool_calls")
        assert choice == "required" or name == "trip"
        jsonschema.validate(json.loads(arguments), {"trip": TRIP, "stop": STOP}[name])


def test_a_strict_call_is_held_to_its_schema_after_a_thought(served, dialect, say):
    # The thought is free to hold what would be a wrong call, and the call is not.
    opening = dialect.call.partition("trip")[0]
    thought = dialect.thought.replace("Hm.", f"{opening}other")
    say(thought + dialect.call.replace("12", "13"), dialect.end)
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    fields = {"tools": strict, "parallel_tool_calls": False, "reasoning_effort": "low", "max_tokens": 400}
    reasoning, _, [(_, arguments)], _ = summary(served.chat(**fields).choices[0])
    assert reasoning == f"{opening}other"
    assert json.loads(arguments)["city"] == "12"
    jsonschema.validate(json.loads(arguments), TRIP)
