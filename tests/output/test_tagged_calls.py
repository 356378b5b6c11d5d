"""Calls with keys and values in tags: read alike for every split, typed by the schema, and enforced by a grammar."""

import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest

from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.families.glm4v.layout import Glm4vLayout
from mirada.output.replies import Arguments, Call, Content, Reasoning
from mirada.prompt.frontend import Frontend
from tests.output.test_replies import splits
from tests.output.test_tool_grammar import END, TOKENIZER, A, B, Trip
from tests.samples.listings import PUBLISHED, needs_published

FORMAT = Glm4vLayout.replies
QWEN = FORMAT.override("qwen3_coder", "none")
TEXT, COUNT = {"type": "string"}, {"type": "integer"}


def tools_of(**schemas):
    return [{"function": {"name": name, "parameters": schema}} for name, schema in schemas.items()]


def one(schema):
    return tools_of(f={"properties": {"a": schema}, "required": ["a"], "$defs": {"Text": TEXT, "Count": COUNT}})


TOOLS = tools_of(f={"properties": {"a": TEXT, "n": COUNT, "list": {"type": "array"}}}, go=None)


def read(chunks, tools=TOOLS, form=FORMAT):
    reader, calls = form.reader("", tools), []
    pieces = [piece for chunk in chunks for piece in reader.feed(chunk)] + reader.finish()
    assert all(isinstance(piece, Call) or piece.text for piece in pieces)
    for piece in pieces:
        if isinstance(piece, Call):
            calls.append((piece.name, ""))
        if isinstance(piece, Call | Arguments):
            assert piece.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + getattr(piece, "text", ""))
    return *("".join(p.text for p in pieces if isinstance(p, kind)) for kind in (Reasoning, Content)), calls


def call(name="f", **written):
    pairs = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in written.items())
    return f"<tool_call>{name}\n{pairs}</tool_call>"


CALL, F = call(a=12, n=3), ("f", '{"a": "12", "n": 3}')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"\n<think>a < b</think>\nYes.\n{CALL}\n{call('go')}", ("a < b", "Yes.", [F, ("go", "{}")])),
        (CALL.replace("\n", "") + " Done", ("", "Done", [F])),
        (call(a=' "é"\\\n</tool_call> '), ("", "", [("f", r'{"a": " \"é\"\\\n</tool_call> "}')])),
        (call(list=r'["\"</arg_value>"]', n=1), ("", "", [("f", r'{"list": ["\"</arg_value>"], "n": 1}')])),
        (call(list='["a]', n=1), ("", "", [("f", r'{"list": "[\"a]", "n": 1}')])),
        (call("other", a=1), ("", call("other", a=1), [])),
        ("<tool_call>" + CALL, ("", "<tool_call>", [F])),
        ("<tool_call>go", ("", "<tool_call>go", [])),
        (CALL.removesuffix("</tool_call>") + CALL[:-3], ("", "", [F, F])),
        ("<tool_call>f\n<arg_key>a</arg_key>\n</tool_call>", ("", "<arg_key>a</arg_key>", [("f", "{}")])),
        (call(a="Rome")[:-17], ("", "", [("f", '{"a": "Rome')])),
        (call(list="[1, 2]").partition(",")[0], ("", "", [("f", '{"list": [1')])),
        (CALL.partition("ey>n")[0], ("", "", [("f", '{"a": "12"')])),
        ("<think>Hm</think>\n<answer>\nA <b></answer>", ("Hm", "A <b>", [])),
        (f"<think>Hm</think><answer>{CALL}", ("Hm", "", [F])),
        ("<answer>Yes\n</answer>\n", ("", "Yes", [])),
        ("<answer>Yes</answer> or no", ("", "Yes or no", [])),
        ("<answer>Yes", ("", "Yes", [])),
        (" Use <answer>1</answer>", ("", " Use <answer>1</answer>", [])),
    ],
)
def test_an_answer_comes_apart_alike_for_every_split(text, expected):
    for chunks in splits(text):
        assert read(chunks) == expected, chunks


def qwen_call(name="f", **written):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Yes.\n\n{qwen_call(a=12, n=3)}\n{qwen_call('go')}", "Yes.", [F, ("go", "{}")]),
        (qwen_call(a=12, n=3).replace("\n", ""), "", [F]),
        (qwen_call(a="\n  x > <b>\n"), "", [("f", r'{"a": "\n  x > <b>\n"}')]),
        (qwen_call(a="", list='["</parameter>"]'), "", [("f", '{"a": "", "list": ["</parameter>"]}')]),
        (qwen_call(a=12, n=3).partition("ction>\n</tool")[0], "", [F]),
        (qwen_call(a="Rome").partition("ameter>")[0], "", [("f", '{"a": "Rome')]),
        (qwen_call("other", a=1), None, []),
        ("<tool_call>\n<function=go", None, []),
        (CALL, None, []),
    ],
)
def test_so_does_one_in_qwens_tags(text, content, calls):
    for chunks in splits(text):
        assert read(chunks, form=QWEN) == ("", text if content is None else content, calls), chunks


@needs_published
def test_a_call_that_qwens_template_writes_is_read_back(tiny_llama):
    front = Frontend(str(tiny_llama), Settings(chat_template=str(PUBLISHED / "Qwen3.5-27B" / "chat_template.jinja")))
    arguments = {"a": " 1\n", "n": 2, "list": [None]}
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    text = front.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}, called], tokenize=False)
    assert read([text], form=front.replies)[2] == [("f", json.dumps(arguments))]


def test_no_markup_depends_on_the_split():
    rng = random.Random(0)
    bits = [*FORMAT.markers, "<tool_call>f\n", *(f"<arg_key>{key}</arg_key><arg_value>" for key in ("a", "list"))] * 2
    bits += ["<", "</arg_", '"', "\\", "[", "1", "go", " ", "\n"]
    for _ in range(1000):
        text = "<tool_call>f\n" * rng.randrange(2) + "".join(rng.choices(bits, k=rng.randrange(14)))
        assert read([text]) == read(text), text


def test_a_string_is_streamed_as_it_comes():
    assert FORMAT.reader("", TOOLS).feed("<tool_call>f\n<arg_key>a</arg_key><arg_value>Ro")[1].text == '{"a": "Ro'


def test_without_a_reasoning_parser_all_tags_stay():
    text = "<think>a</think><answer>b</answer>"
    assert read([text], form=FORMAT.override(None, "none")) == ("", text, [])
    assert read([text + CALL], form=FORMAT.override("glm45", "glm45")) == ("a", "b", [F])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (TEXT, "true", "true"),
        ({"$ref": "#/$defs/Text"}, "[1]", "[1]"),
        ({"allOf": [{"$ref": "#/$defs/Count"}]}, " 7\n", 7),
        (COUNT, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [TEXT, {"type": "null"}]}, "12", "12"),
        ({"oneOf": [TEXT, COUNT]}, "1.5", "1.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "3"}, "3", "3"),
        (TEXT | {"pattern": r"^\d+$"}, "12", "12"),
        (TEXT | {"pattern": r"^\d+$"}, '"12"', "12"),
        ({}, '{"b": [1]}', {"b": [1]}),
        ({}, '"quoted"', '"quoted"'),
        ({}, "[" * 5000, "[" * 5000),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"type": 5, "anyOf": 3, "enum": {}, "required": [[]], "properties": []}, "1", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_schema_gives_a_value_its_type(schema, written, value):
    [(_, arguments)] = read([call(a=written)], one(schema))[2]
    assert arguments == json.dumps({"a": value})


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "boolean"]}, "True", True),
        ({"enum": ["None", None]}, "None", "None"),
        (TEXT, "None", "None"),
    ],
)
def test_qwen_spells_values_as_python_does(schema, written, value):
    assert read([qwen_call(a=written)], one(schema), QWEN)[2] == [("f", json.dumps({"a": value}))]


def test_qwens_markup_does_not_depend_on_the_split_either():
    rng = random.Random(0)
    bits = [*QWEN.tools.markers, "<parameter=a>", "<parameter=list>", "<function=go>", "</par", *'<>"\\[1 \n']
    for _ in range(500):
        text = "<tool_call>\n<function=f>\n" + "".join(rng.choices(bits, k=rng.randrange(14)))
        assert read([text], form=QWEN) == read(text, form=QWEN), text


def matcher(tools, parallel=False, form=FORMAT):
    grammar = form.tools.grammar(tools, parallel) + '\n%llguidance {"no_forcing": true}'
    found = llguidance.LLMatcher(TOKENIZER, grammar, log_level=0)
    assert not found.is_error(), found.get_error()
    return found


def allows(text, tools, parallel=False):
    found = matcher(tools, parallel)
    return found.consume_tokens(list(text.encode())) and found.is_accepting()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT, ["", 'a "<b>"\né</arg_'], ["a</arg_value>b"]),
        (TEXT | {"minLength": 2, "maxLength": 3}, ["éé", "a<b"], ["a", "abcd"]),
        ({"enum": ["a", "ab", 1]}, ["a", "ab", "1"], ["b", '"a"', "2"]),
        ({"enum": ["a", "ab"], "minLength": 2}, ["ab"], ["a"]),
        ({"enum": ["a", "ab"], "pattern": "b"}, ['"ab"'], ["a", '"a"']),
        ({"$ref": "#/$defs/Count"}, ["-12"], ["1.5", "a"]),
        ({"type": "array", "items": {"$ref": "#/$defs/Text"}}, ['["a", "b"]'], ["[1]"]),
        (TEXT | {"format": "date"}, ['"2024-02-03"'], ['"today"']),
        (TEXT | {"pattern": r"^(?!a)(?!.*c)\w+$"}, ['"ba"'], ['"ab"', '"bc"', '"b-"']),
        (TEXT | {"format": "email", "pattern": "^a", "maxLength": 5}, ['"a@b.c"'], ['"b@b.c"', '"aa@b.c"']),
        ({"anyOf": [{"enum": ["a"]}, TEXT | {"pattern": "^(?!a)(?!b).$"}]}, ["a", '"c"'], ['"a"', '"b"', '"cc"']),
        ({"anyOf": [TEXT, COUNT | {"minimum": 5}]}, ["a", "7"], ["3"]),
        ({"anyOf": [TEXT, {"type": "null"}]}, ["null", "nul", "1"], []),
    ],
)
def test_the_grammar_holds_a_value_to_its_schema(schema, good, bad):
    assert [text for text in good + bad if allows(call(a=text), one(schema))] == good


def test_the_grammar_holds_names_keys_and_the_number_of_calls():
    good = [CALL, call(), call(n=1), call("go")]
    bad = [call(b=1), call("go", a=1), call("g"), "", f"{CALL}\n{CALL}"]
    assert [text for text in good + bad if allows(text, TOOLS)] == good
    assert allows(f"{CALL}\n{CALL}", TOOLS, parallel=True)
    assert allows(call(any=1), tools_of(f={"type": "object"}))


SCHEMAS = {
    "trip": Trip.model_json_schema(),
    "trip.é": {"allOf": [A, B]},
    "either": {"anyOf": [A, B]},
    "tree": {"properties": {"leaf": {"const": "1"}, "next": {"$ref": "#"}}},
    "open": {"properties": {"a": COUNT}, "additionalProperties": {"type": "boolean"}},
    "texts": {
        "properties": {
            "short": TEXT | {"maxLength": 4},
            "mixed": {"anyOf": [TEXT | {"maxLength": 2}, {"enum": [1, None]}, {"type": "array", "maxItems": 0}]},
            "code": TEXT | {"pattern": "^[0-9]{2}(</arg_value>)?$"},
        },
        "required": ["short", "mixed"],
    },
}


def random_text(matcher, rng):
    written = []
    while END not in written[-1:]:
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        written.append(rng.choice(np.flatnonzero(allowed).tolist()))
        assert matcher.consume_token(written[-1]), matcher.get_error()
    return bytes(written[:-1]).decode()


@pytest.mark.parametrize("form", [FORMAT, QWEN], ids=["glm", "qwen"])
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(form):
    rng, tools, seen = random.Random(0), tools_of(**SCHEMAS), set()
    start = matcher(tools, form=form)
    for _ in range(100):
        _, content, [(name, arguments)] = read([random_text(start.deep_copy(), rng)], tools, form)
        assert not content
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        seen.add(name)
    assert seen == set(SCHEMAS)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"minProperties": 1}, "minProperties"),
        ({"allOf": [{"anyOf": [A, B]}] * 40}, "too many parts"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "a reference to itself"),
        ({"properties": {"a": {"$ref": "#/$defs/Missing"}}}, "a reference to nothing"),
        ({"properties": {"a": False}, "required": ["a"]}, "no value fits"),
        ({"properties": {"a": TEXT | {"maxLength": "1}"}}}, "lengths"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, cause):
    with pytest.raises(RequestError, match=f"tools: the parameters of 'f' .*{cause}"):
        FORMAT.tools.grammar(tools_of(f=schema), True)
