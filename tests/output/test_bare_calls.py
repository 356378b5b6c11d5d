"""Llama 3's calls, which have no tags, and `strict` tools in an answer that need not call any."""

import json
import random

import llguidance
import pytest

from mirada.core.structured import StructuredOutputsParams
from mirada.output.grammar.lark import as_lark, either
from mirada.output.replies import Arguments, Call, Content, ReplyFormat
from mirada.output.replies.format import TOOL_FORMATS
from tests import tiny
from tests.output.test_tool_grammar import TOKENIZER
from tests.support.serving import HELLO, serving
from tests.tiny.replies import BARE_CALLS

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "fg", "parameters": SCHEMA}},
]
CALL, F = '{"name": "f", "parameters": {"a": 1}}', ("f", '{"a": 1}')


def read(chunks, parser="llama3_json"):
    reader = ReplyFormat(TOOL_FORMATS[parser], None).reader("", TOOLS)
    pieces = [piece for chunk in chunks for piece in reader.feed(chunk)] + reader.finish()
    calls = [
        (call.name, "".join(one.text for one in pieces if isinstance(one, Arguments) and one.index == call.index))
        for call in pieces
        if isinstance(call, Call)
    ]
    return "".join(piece.text for piece in pieces if isinstance(piece, Content)), calls


def matcher(grammar):
    found = llguidance.LLMatcher(TOKENIZER, grammar + '\n%llguidance {"no_forcing": true}', log_level=0)
    assert not found.is_error(), found.get_error()
    return found


def allows(grammar, text):
    found = matcher(grammar)
    return found.consume_tokens(list(text.encode())) and found.is_accepting()


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (CALL, "", [F]),
        (f"<|python_tag|>{CALL}; {CALL}\n{CALL}", "", [F, F, F]),
        (f"A set {{1}}. Let me see.\n\n{CALL}", "A set {1}. Let me see.", [F]),
        ('{\n "type": "function",\n "name": "f",\n "arguments": {"a": 1}\n}', "", [F]),
        ('{"name": "fg"}', "", [("fg", "{}")]),
        ('{"name": "f", "parameters": {"a', "", [("f", '{"a')]),
        ('{"name": "Bob", "age": 3}', None, []),
        (f' {{"steps": [{CALL}]}}', None, []),
        ('So {"type": "cat"} {"name": "f', None, []),
    ],
)
def test_an_answer_is_read_alike_however_it_is_split(text, content, calls):
    for chunks in (text, *([text[:cut], text[cut:]] for cut in range(len(text) + 1))):
        assert read(chunks) == (text if content is None else content, calls)


def test_a_response_format_can_stand_beside_calls():
    person = {"type": "object", "properties": {"name": {"type": "string"}}, "additionalProperties": False}
    grammar = either(as_lark(StructuredOutputsParams(json=person)), TOOL_FORMATS["llama3_json"].grammar(TOOLS, True))
    for text in ('{"name": "Bob"}', '{"name":"f"}', '{\n  "name": "fox"\n}', "{}", CALL, f"{CALL}; {CALL}"):
        assert allows(grammar, text), text
    assert not allows(grammar, CALL.replace("1", "3"))


@pytest.mark.parametrize("parser", ["hermes", "glm45", "qwen3_coder", "llama3_json"])
def test_a_strict_tool_binds_its_calls_and_nothing_else(parser):
    replies = ReplyFormat(TOOL_FORMATS[parser], None)
    write, grammar = replies.tools.write, replies.strict_grammar(TOOLS, parallel=True)
    good, loose = write("f", {"a": 1}), write("fg", {"b": [3]})
    for text in ("", 'No <tool, {"name": "Bob"}', good, f"Well.\n{good}\n{loose}\nDone."):
        assert allows(grammar, text), text
    for bad in ({"a": 3}, {}, {"a": 1, "b": 1}):
        assert not allows(grammar, write("f", bad))
        assert not allows(grammar, f"Well. {good}\n{write('f', bad)}")
    assert not allows(replies.strict_grammar(TOOLS, parallel=False), f"{good}\n{good}")
    assert replies.strict_grammar(TOOLS[1:], parallel=True) is None


@pytest.mark.parametrize("parser", ["hermes", "glm45", "qwen3_coder", "llama3_json"])
def test_whatever_is_read_as_a_strict_call_is_valid(parser):
    replies, rng, count = ReplyFormat(TOOL_FORMATS[parser], None), random.Random(0), 0
    start = matcher(replies.strict_grammar(TOOLS, parallel=True))
    calls = [replies.tools.write("f", {"a": value}) for value in (1, 3)]
    words = [
        *calls,
        *calls,
        "{",
        " ",
        "<",
        "x",
        '{ "type":"function",\n"name":"f"',
        "<tool_call>f",
        ', "parameters": 3}',
    ]
    for _ in range(400):
        text, found = "".join(rng.choices(words, k=rng.randrange(1, 4))), start.deep_copy()
        data = list(text.encode())
        if found.validate_tokens(data) == len(data) and found.consume_tokens(data) and found.is_accepting():
            for _, arguments in read([text], parser)[1]:
                assert json.loads(arguments) == {"a": 1}, text
                count += 1
    assert count > 20


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tiny.build("llama", tmp_path_factory.mktemp("bare"))
    (folder / "chat_template.jinja").write_text(BARE_CALLS)
    with serving(folder) as served:
        yield served


def test_the_template_says_that_calls_are_bare(served, say):
    say(CALL)
    loose = [{"type": "function", "function": {"name": "f"}}]
    with served.sdk.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS[:1], max_tokens=99) as stream:
        streamed = stream.get_final_completion()
    for [choice] in (served.chat(tools=loose, max_tokens=99).choices, streamed.choices):
        [call] = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == F
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


def test_a_strict_tool_is_enforced_under_auto(served, say):
    say("No call.")
    assert served.chat(tools=TOOLS, max_tokens=99).choices[0].message.content == "No call."
    say(CALL.replace("1", "3"))
    [call] = served.chat(tools=TOOLS, max_tokens=99).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) in ({"a": 1}, {"a": 2})
