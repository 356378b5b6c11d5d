"""Gemma 4's calls and thoughts: read alike for every split, typed by the schema, and enforced by a grammar."""

import itertools
import json
import random
from dataclasses import replace

import jsonschema
import pytest

from mirada.core.errors import RequestError
from mirada.output.replies.format import GEMMA4_REPLIES
from tests.output import test_tagged_calls as tagged
from tests.output.test_replies import splits
from tests.output.test_tagged_calls import COUNT, TEXT, TOOLS, one, tools_of

FORMAT = GEMMA4_REPLIES
Q = '<|"|>'


def read(chunks, tools=TOOLS):
    return tagged.read(chunks, tools, FORMAT)


def call(arguments="", name="f"):
    """An apostrophe stands for the token that quotes."""
    return f"<|tool_call>call:{name}{{{arguments}}}<tool_call|>".replace("'", Q)


CALL = call("a:'12',n:3")
F = ("f", '{"a": "12", "n": 3}')


@pytest.mark.parametrize(
    ("text", "thought", "content", "calls"),
    [
        (f"<|channel>thought\na < b\n<channel|>Yes.{CALL}{call(name='go')}", "a < b", "Yes.", [F, ("go", "{}")]),
        ("<|channel>thought\n<channel|>Yes.", "", "Yes.", []),
        (f"<|channel>thought\n{CALL}", CALL, "", []),
        (call(" a : '12' ,\n n: 3 ,") + " Done", "", "Done", [F]),
        (call("'a':12,\"n\":'3'"), "", "", [F]),
        (call('"a": "12", "n": 3'), "", "", [F]),
        (call("a:'\"é\\\n},<tool_call|>'"), "", "", [("f", r'{"a": "\"é\\\n},<tool_call|>"}')]),
        (call("list:[{b:[],c:{}},'',None,-1.5]"), "", "", [("f", '{"list": [{"b": [], "c": {}}, "", null, -1.5]}')]),
        (call("a:x < y"), "", "", [("f", '{"a": "x < y"}')]),
        ("<|tool_call>call:f{list:[1<tool_call|>", "", "", [("f", '{"list": [1]}')]),
        ("<|tool_call>call:go<tool_call|>", "", "", [("go", "{}")]),
        (CALL.removesuffix("<tool_call|>") + CALL[:-3], "", "", [F, F]),
        (call("oops,n:3"), "", "oops", [("f", '{"n": 3}')]),
        ("<|tool_call>" + CALL, "", "<|tool_call>", [F]),
        (f'<|tool_call>call:f{{a:{Q}Rome<|"', "", "", [("f", '{"a": "Rome')]),
        ("<|tool_call>call:f{n:3,li", "", "", [("f", '{"n": 3')]),
        (call("a:1", "other"), "", None, []),
        ("<|tool_call>call:go", "", None, []),
        ("So <|channel>thought\na<channel|>", "", None, []),
    ],
)
def test_an_answer_comes_apart_alike_for_every_split(text, thought, content, calls):
    for chunks in splits(text):
        assert read(chunks) == (thought, text if content is None else content, calls), chunks


def test_a_string_is_streamed_as_it_comes():
    assert FORMAT.reader("", TOOLS).feed(f"<|tool_call>call:f{{a:{Q}Ro")[1].text == '{"a": "Ro'


BITS = [*FORMAT.tools.markers, *'{}[]:,"\\< \né1', "<|", "a:", "n:", "list:", "null", "call:go{", "<channel|>"]


def test_any_markup_gives_one_result_however_it_is_split():
    rng = random.Random(0)
    for _ in range(1500):
        start = rng.choice(["", "<|channel>thought", "<|tool_call>call:f{", "<|tool_call>call:f{"])
        text = start + "".join(rng.choices(BITS, k=rng.randrange(16)))
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=3)), len(text)]
        assert read([text]) == read(text) == read([text[a:b] for a, b in itertools.pairwise(cuts)]), text


def test_a_call_that_ends_is_json_whatever_is_in_it():
    rng = random.Random(1)
    bits = [bit for bit in BITS if '"' not in bit] + [f"{Q}x{Q}", '"x"']
    for _ in range(1000):
        text = "<|tool_call>call:f{" + " ".join(rng.choices(bits, k=rng.randrange(16))) + "<tool_call|>"
        assert isinstance(json.loads(read([text])[2][0][1]), dict), text


def random_value(rng, depth=0):
    def text():
        return "".join(rng.choices([bit for bit in BITS if bit != Q], k=rng.randrange(4))).replace(Q, "")

    kind = rng.randrange(4 if depth < 3 else 2) if depth else 3
    if kind == 0:
        return text()
    if kind == 1:
        return rng.choice([True, False, None, 0, -12, 1.5, 1e-7])
    members = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return members if kind == 2 else {text(): member for member in members}


def test_written_calls_are_read_back_and_allowed():
    rng = random.Random(2)
    tools = tools_of(f={"type": "object"})
    start = tagged.matcher(tools, form=FORMAT)
    for _ in range(300):
        arguments = random_value(rng)
        written = FORMAT.tools.write("f", arguments)
        _, content, [(_, text)] = read(written, tools)
        assert (content, json.loads(text)) == ("", arguments), written
        assert accepts(start.deep_copy(), written), written


@pytest.mark.parametrize("unit", ["[", "{a:", "<", "1,"])
def test_long_and_deep_arguments_are_read_without_recursion(unit):
    [(_, arguments)] = read([call("list:[" + unit * 3000)])[2]
    assert len(arguments) > 3000


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (TEXT, "true", "true"),
        (TEXT, "null", None),
        (TEXT, "'null'", "null"),
        ({"$ref": "#/$defs/Count"}, "'7'", 7),
        (COUNT, "'seven'", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"anyOf": [TEXT, COUNT]}, "'1'", "1"),
        ({"anyOf": [TEXT, COUNT]}, "1", 1),
        ({"type": "array", "items": {"properties": {"zip": TEXT}}}, "[{zip:123,n:4}]", [{"zip": "123", "n": 4}]),
        ({"prefixItems": [COUNT], "items": TEXT}, "[1,'a']", [1, "a"]),
        ({"properties": {"dc:title": TEXT}}, "{dc:title:1}", {"dc:title": "1"}),
        ({"type": 5, "items": 3, "properties": []}, "[{b:1}]", [{"b": 1}]),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, written, value):
    [(_, arguments)] = read([call(f"a:{written}")], one(schema))[2]
    assert arguments == json.dumps({"a": value})


TURN = "<|turn>user\nHi<turn|>\n<|turn>model\n"
ANSWERED = f"{TURN}<|channel>thought\nHm\n<channel|>{CALL}<|tool_response>response:f{{}}<tool_response|>"


@pytest.mark.parametrize(
    ("prompt", "starts", "may"),
    [
        (TURN, False, True),
        (TURN.replace("Hi", "<tool_response|><|channel>thought\n"), False, True),
        (TURN + "<|channel>thought\n<channel|>", False, False),
        (TURN + "Well", False, False),
        (ANSWERED, False, True),
        (ANSWERED.replace("f{}", "f{<|turn>model\n<|channel>thought\n}"), False, True),
        (ANSWERED + "<|channel>thought\n", True, False),
    ],
)
def test_a_thought_may_follow_a_result_inside_the_models_turn(prompt, starts, may):
    form = replace(FORMAT, thinking=replace(FORMAT.thinking, turn="<|turn>model"))
    assert (form.starts_thinking(prompt), form.may_think(prompt)) == (starts, may)


def accepts(matcher, text):
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def allowed(texts, tools, parallel=False):
    return [text for text in texts if accepts(tagged.matcher(tools, parallel, FORMAT), text)]


LIST = {"type": "array", "items": COUNT}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT, ["''", "'a \"<|\\\né}'"], ["a", "'a'b'", '"a"']),
        (TEXT | {"minLength": 2, "maxLength": 3}, ["'éé'", "'a<|'"], ["'a'", "'abcd'"]),
        ({"enum": ["a", "ab", 1, None]}, ["'a'", "'ab'", "1", "null"], ["'b'", "a", "2"]),
        (COUNT | {"minimum": 5}, ["5", "120"], ["4", "5.5", "'5'"]),
        (TEXT | {"format": "date"}, ['"2024-02-03"'], ['"today"', "'today'"]),
        (LIST, ["[]", "[1]", "[1,2,3]"], ["[,]", "[1,]", "['1']"]),
        (LIST | {"minItems": 2, "maxItems": 3}, ["[1,2]", "[1,2,3]"], ["[]", "[1]", "[1,2,3,4]"]),
        (LIST | {"maxItems": 1}, ["[]", "[1]"], ["[1,2]"]),
        ({"type": "array", "prefixItems": [TEXT], "items": False}, ['["a"]'], ["[1]", '["a", "b"]']),
        ({"oneOf": [COUNT, {"type": "boolean"}]}, ["1", "true"], ["null"]),
        (
            {"properties": {"b": COUNT, "c": {}}, "allOf": [{"properties": {"b": {}}, "additionalProperties": TEXT}]},
            ["{b:1,c:''}"],
            ["{c:1}"],
        ),
        ({"type": "object", "minProperties": 1}, ['{"b": 1}'], ["{}"]),
        (
            {"type": "object", "properties": {"z": COUNT, "B": COUNT, "a": COUNT}, "required": ["B"]},
            ["{B:1}", "{a:1,B:1}", "{B:1,z:1}", "{a:1,B:1,z:1}"],
            ["{}", "{a:1}", "{,B:1}", "{B:1,}", "{z:1,B:1}", "{B:1,c:1}"],
        ),
        (
            {"type": "object", "properties": {"a": TEXT}, "additionalProperties": COUNT},
            ["{}", "{b c:1,'d:e':2}", "{a:'',ab:1}"],
            ["{a:1}", "{'a':1}", "{b:''}"],
        ),
    ],
)
def test_the_grammar_holds_a_value_to_its_schema(schema, good, bad):
    calls = [call(f"a:{text}") for text in good + bad]
    assert allowed(calls, one(schema)) == calls[: len(good)]


def test_the_grammar_holds_names_and_the_number_of_calls():
    good = [CALL, call(), call(name="go")]
    assert allowed([*good, call("a:''", "go"), call(name="g"), "", CALL * 2], TOOLS) == good
    assert allowed([CALL * 3], TOOLS, parallel=True)


@pytest.mark.parametrize("parser", ["gemma4", "qwen3_coder", "glm"])
def test_a_string_may_be_limited_to_thousands_of_characters(parser):
    form = FORMAT.override(parser, "none")
    start = tagged.matcher(one({"anyOf": [TEXT | {"minLength": 2, "maxLength": 5000}, {"type": "null"}]}), form=form)
    closings = Q + "</parameter></arg_value>"
    good = ["ab", "ab</b>\n", "é" * 5000, None]
    bad = ["a", "é" * 5001, closings, f"ab{closings}c"]
    assert [text for text in good + bad if accepts(start.deep_copy(), form.tools.write("f", {"a": text}))] == good


SCHEMAS = tagged.SCHEMAS | {
    "nested": {
        "properties": {
            "rows": {"type": "array", "items": {"$ref": "#/$defs/Row"}, "minItems": 1, "maxItems": 2},
            "a:b": {"enum": [[1], {"c": "d"}, "e"]},
        },
        "$defs": {"Row": {"type": "object", "properties": {"x": {"type": ["number", "null"]}, "": {"const": "1"}}}},
    },
    "counted": {"properties": {"a": COUNT, "b": COUNT}, "minProperties": 1},
}


def test_whatever_the_grammar_allows_is_read_as_a_valid_call():
    rng = random.Random(0)
    tools = tools_of(**SCHEMAS)
    start = tagged.matcher(tools, form=FORMAT)
    seen = set()
    for _ in range(200):
        _, content, [(name, arguments)] = read([tagged.random_text(start.deep_copy(), rng)], tools)
        assert not content
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        seen.add(name)
    assert seen == set(SCHEMAS)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"allOf": [{"anyOf": [tagged.A, tagged.B]}] * 40}, "too many parts"),
        ({"properties": {"a": {"items": {"$ref": "#/$defs/Missing"}}}}, "a reference to nothing"),
        ({"properties": {"a": False}, "required": ["a"]}, "no value fits"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, cause):
    with pytest.raises(RequestError, match=f"tools: the parameters of 'f' .*{cause}"):
        FORMAT.tools.grammar(tools_of(f=schema), True)
