"""Structured output, tools and thinking over HTTP, through OpenAI's SDK and through LangChain."""

import json
from typing import Literal

import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests import tiny
from tests.support.serving import HELLO, photo, refusal, serving


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: Literal["Oslo", "Lima"]
    hourly: bool


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters or Weather.model_json_schema()}}


def call(name, city):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}", "hourly": true}}}}\n</tool_call>'


TOOLS = [tool("weather"), tool("climate")]
TWO_CALLS = f"<think>\nTwo cities.\n</think>\n\nOne moment.\n{call('weather', 'Oslo')}\n{call('climate', 'Lima')}"
FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "w", "schema": Weather.model_json_schema() | {"additionalProperties": False}},
}
DIRECT = {"max_tokens": 300, "reasoning_effort": "none"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(tiny.build("qwen3_vl", tmp_path_factory.mktemp("tools"), thinking="hybrid")) as served:
        yield served


def summary(choice):
    message = choice.message
    calls = [(one.function.name, one.function.arguments) for one in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content, calls, choice.finish_reason


def test_thinking_text_and_calls_come_apart_alike_streamed_and_not(served, say):
    say(TWO_CALLS)
    [whole] = ChatCompletion.model_validate(served.post(tools=TOOLS, max_tokens=400).json(), strict=True).choices
    calls = [("weather", '{"city": "Oslo", "hourly": true}'), ("climate", '{"city": "Lima", "hourly": true}')]
    assert summary(whole) == ("Two cities.", "One moment.", calls, "tool_calls")
    assert len({one.id for one in whole.message.tool_calls}) == 2
    with served.sdk.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS, max_tokens=400) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict(), strict=True)
        assert summary(stream.get_final_completion().choices[0]) == summary(whole)


@pytest.mark.parametrize(("text", "content"), [(call("weather", "Oslo"), None), ("<think>Hm</think>", None), ("", "")])
def test_no_content_is_spelled_alike_streamed_and_not(served, say, text, content):
    say(text)
    assert served.chat(tools=TOOLS, max_tokens=200).choices[0].message.content == content
    with served.sdk.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS, max_tokens=200) as stream:
        assert stream.get_final_completion().choices[0].message.content == content


@pytest.mark.parametrize(
    ("fields", "thought", "calls", "reason"),
    [
        ({"parallel_tool_calls": False}, "Two cities.", 1, "tool_calls"),
        ({"tool_choice": "none"}, "Two cities.", 0, "stop"),
        ({"extra_body": {"include_reasoning": False}}, None, 2, "tool_calls"),
        ({"max_tokens": 75}, "Two cities.", 1, "length"),
    ],
)
def test_what_a_request_may_leave_out(served, say, fields, thought, calls, reason):
    say(TWO_CALLS)
    found = summary(served.chat(tools=TOOLS, **{"max_tokens": 400} | fields).choices[0])
    assert (found[0], len(found[2]), found[3]) == (thought, calls, reason)


@pytest.mark.parametrize("seed", range(3))
def test_a_demanded_call_is_enforced_on_a_model_that_talks_nonsense(served, seed):
    named = {"type": "function", "function": {"name": "climate"}}
    for choice, names in [("required", {"weather", "climate"}), (named, {"climate"})]:
        fields = {"tool_choice": choice, "parallel_tool_calls": False, "temperature": 1, "seed": seed}
        _, text, [(name, arguments)], reason = summary(served.chat(photo(), tools=TOOLS, **DIRECT, **fields).choices[0])
        assert (text, reason) == (None, "tool_calls") and name in names
        Weather.model_validate_json(arguments, strict=True)


def test_a_format_binds_after_the_thinking(served, say):
    say('<think>\nNot {JSON.\n</think>\n\n{"city": "Lima", "hourly": false}')
    message = (
        served.sdk.chat.completions.parse(model="tiny", messages=HELLO, response_format=Weather).choices[0].message
    )
    assert (message.reasoning, message.parsed) == ("Not {JSON.", Weather(city="Lima", hourly=False))


def test_a_format_leaves_the_model_free_to_call_a_tool(served, say, monkeypatch):
    fields = {"tools": TOOLS, "response_format": FORMAT, **DIRECT}
    opening = served.engine.tokenizer.encode("{")[0]
    Weather.model_validate_json(served.chat(**fields, logit_bias={opening: 100}).choices[0].message.content)
    say(call("weather", "Oslo"))
    assert served.chat(**fields).choices[0].message.tool_calls[0].function.name == "weather"


@pytest.mark.parametrize(
    ("fields", "valid"),
    [
        ({"response_format": FORMAT}, Weather.model_validate_json),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, ("yes", "no").__contains__),
        ({"regex": "[0-9]{4}"}, lambda text: len(text) == 4 and text.isdecimal()),
        ({"ebnf": 'root ::= "a" | "b"'}, ("a", "b").__contains__),
    ],
)
def test_each_spelling_of_a_constraint(served, fields, valid):
    choices = served.post(**fields, **DIRECT, n=3, temperature=1, seed=0).json()["choices"]
    assert all(valid(choice["message"]["content"]) and choice["finish_reason"] == "stop" for choice in choices)


def test_a_loop_is_stopped_on_request(served):
    fields = {"logit_bias": {"40": 100}, "repetition_detection": {"max_pattern_size": 2, "min_count": 5}}
    reply = served.post(**fields).json()
    ending = reply["choices"][0]["finish_reason"], reply["choices"][0]["stop_reason"]
    assert (ending, reply["usage"]["completion_tokens"]) == (("repetition", "repetition_detected"), 5)


SCHEMA_FIELD = "response_format.json_schema.schema"
UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": {}}}, "tool_choice.allowed_tools"),
        ({"tools": TOOLS, "tool_choice": "required", "regex": "a"}, "tool_choice"),
        ({"tools": [tool("f", UNENFORCEABLE)], "tool_choice": "required"}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": UNENFORCEABLE}}}, SCHEMA_FIELD),
        ({"response_format": {"type": "json_schema"}}, SCHEMA_FIELD),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": FORMAT, "regex": "a"}, "regex"),
        ({"regex": "("}, "regex"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_spelled_it(served, fields, param, stream):
    error = refusal(served.post(**fields, stream=stream))
    assert error["param"] == param and all(name in error["message"] for name in param.split(".", 1))
    assert "Value error" not in error["message"]


@pytest.fixture
def langchain(served):
    return ChatOpenAI(model="tiny", base_url=f"{served.url}/v1", api_key="unused", temperature=0, **DIRECT)


def test_langchain_asks_about_an_image(served, langchain):
    question = [HumanMessage(photo()[0]["content"])]
    expected = served.chat(photo(), **DIRECT).choices[0].message.content
    assert langchain.invoke(question).content == expected
    assert "".join(chunk.content for chunk in langchain.stream(question)) == expected


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(langchain, method):
    assert isinstance(langchain.with_structured_output(Weather, method=method).invoke("Where?"), Weather)


def test_langchain_calls_a_tool_and_sends_back_its_result(served, langchain, say):
    say(call("Weather", "Lima"))
    model = langchain.bind_tools([Weather])
    first = model.invoke("Is it warm in Lima?")
    [made] = first.tool_calls
    assert (made["name"], made["args"]) == ("Weather", {"city": "Lima", "hourly": True})
    say("It is.")
    second = model.invoke(["Is it warm in Lima?", first, ToolMessage(json.dumps({"c": 28}), tool_call_id=made["id"])])
    assert second.content == "It is."
    assert second.usage_metadata["input_tokens"] > first.usage_metadata["total_tokens"]
