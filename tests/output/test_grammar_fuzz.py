"""Random grammars and schemas, against `re` and jsonschema. Damaged ones are refused, and nothing else is raised."""

import contextlib
import json
import random
import re

import jsonschema
import llguidance
import numpy as np
import pytest

from mirada import StructuredOutputsParams
from mirada.core.errors import RequestError
from mirada.output.grammar.lark import as_lark
from mirada.output.replies import Arguments, ReplyFormat
from mirada.output.replies.format import TOOL_FORMATS
from tests.output.test_tool_grammar import END, TOKENIZER

SIZES = [1, pytest.param(10, marks=pytest.mark.long)]
LETTERS = 'ab-^]["\\/&~#\n\t\x00\x7fé😀'


def compiled(lark):
    """None if llguidance refuses it."""
    matcher = llguidance.LLMatcher(TOKENIZER, lark + '\n%llguidance {"no_forcing": true}', log_level=0)
    return None if matcher.is_error() else matcher


def allows(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def walk(matcher, rng):
    """A text that the grammar allows, or None if this try did not reach an end."""
    matcher, text = matcher.deep_copy(), bytearray()
    while len(text) < 300:
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        if matcher.is_error():
            return None
        if END in allowed and (len(allowed) == 1 or rng.random() < 0.4):
            return text.decode()
        allowed = allowed[allowed != END].tolist()
        likely = [byte for byte in allowed if byte in b'"]},<ab1']
        text.append(rng.choice(likely if likely and rng.random() < 0.7 else allowed))
        matcher.consume_token(text[-1])
    return None


def spelled(letter, rng):
    code = ord(letter)
    spellings = [f"\\U{code:08X}", *[f"\\u{code:04x}"] * (code < 1 << 16), *[f"\\x{code:02x}"] * (code < 256)]
    plain = "\\" + letter if letter in '-^]["\\' else {"\n": r"\n"}.get(letter, letter)
    return rng.choice([*spellings, plain, plain])


def expression(rng, rules, depth=3):
    """In GBNF, and as a regex. It adds the rules that it needs."""
    kind = rng.choice(["text", "set", "any", *["sequence", "either", "repeat", "rule"] * depth])
    letters = rng.choices(LETTERS, k=rng.randrange(3))
    if kind == "text":
        return '"' + "".join(spelled(letter, rng) for letter in letters) + '"', re.escape("".join(letters))
    if kind == "set":
        negated, ends = rng.choice(["", "^"]), sorted(rng.choices(LETTERS, k=2))
        ours = "-".join(spelled(end, rng) for end in ends) + "".join(spelled(letter, rng) for letter in letters)
        return f"[{negated}{ours}]", f"[{negated}{'-'.join(map(re.escape, ends))}{re.escape(''.join(letters))}]"
    if kind == "any":
        return ".", "(?s:.)"
    first, regex = expression(rng, rules, depth - 1)
    if kind == "repeat":
        times = rng.choice(["*", "+", "?", "{2}", "{1,}", "{0, 2}"])
        return f"({first}){times}", f"(?:{regex}){times.replace(' ', '')}"
    if kind == "rule":
        name = ["start", "a-b", "a_b", "aB", "1"][len(rules)] if len(rules) < 5 else f"r{len(rules)}"
        rules.append(f'{name} ::= {first} # a "comment')
        return name, regex
    second, other = expression(rng, rules, depth - 1) if rng.random() < 0.8 else ("", "")
    return (
        (f"{first} {second}", regex + other)
        if kind == "sequence"
        else (f"({first}\n | {second})", f"(?:{regex}|{other})")
    )


def gbnf(rng):
    rules = []
    root, regex = expression(rng, rules)
    return "\n".join([*rules, f"  root ::= {root}"]), regex


@pytest.mark.parametrize("size", SIZES)
def test_gbnf_means_what_its_regex_does(size):
    rng = random.Random(0)
    for _ in range(100 * size):
        grammar, regex = gbnf(rng)
        matcher = compiled(as_lark(StructuredOutputsParams(grammar=grammar)))
        assert matcher, grammar
        texts = ["".join(rng.choices(LETTERS, k=rng.randrange(4))) for _ in range(8)]
        for text in (*texts, *((walk(matcher, rng) or "")[:12] for _ in range(3))):
            assert allows(matcher, text) == bool(re.fullmatch(regex, text)), (grammar, text)


def test_recursive_gbnf():
    grammar = 'root ::= item\nitem ::= number\n  | "[" (item ("," ws item)*)? "]"\nnumber ::= [0-9]+\nws ::= | " "'
    matcher = compiled(as_lark(StructuredOutputsParams(grammar=grammar)))
    texts = {"[1, [[],23]]": True, "7": True, "[1,]": False, "[[1]": False, "[1,  2]": False}
    assert {text: allows(matcher, text) for text in texts} == texts


@pytest.mark.parametrize("size", SIZES)
def test_damaged_gbnf_is_refused_or_compiles(size):
    rng, outcomes = random.Random(1), set()
    for _ in range(500 * size):
        text = list(gbnf(rng)[0])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.randrange(2)] = rng.choice([*LETTERS, *"()|*{},. ", "::=", r"\ud800", r"\U99999999"])
        try:
            lark = as_lark(StructuredOutputsParams(grammar="".join(text)))
        except RequestError as error:
            assert "\n" not in str(error)
            outcomes.add("refused")
        else:
            outcomes.add("compiled" if compiled(lark) else "left to llguidance")
    assert {"refused", "compiled"} <= outcomes


KEYWORDS = {
    "type": ["string", "integer", "number", "boolean", "array", "object", ["string", "null"], ["integer", "array"]],
    "enum": [["a", 1, None], [True, "1", 1.5], [[1], {"a": 1}], ["true", "é\n"]],
    "const": ["a", 1, None, {"b": []}],
    "minLength": [1, 3],
    "maxLength": [0, 4],
    "pattern": ["^a+$", "b", r"^\d{2}$"],
    "minimum": [-1.5, 0, 11],
    "exclusiveMaximum": [0, 12.5],
    "multipleOf": [2, 0.5],
    "minItems": [1, 2],
    "maxItems": [0, 2],
    "required": [["a"], ["b", "a"], ["c"]],
    "maxProperties": [1],
    "uniqueItems": [False, True],
    "format": ["uuid", "int32", "date"],
    "nullable": [True],
    "$ref": ["#", "#/$defs/a"],
}
NESTED = ("items", "additionalProperties", "not")
LISTED = ("anyOf", "allOf", "oneOf", "prefixItems")
JUNK = [None, True, -1, 0.5, 1e308, 10**30, "", "#/", "\\", [], [[]], [None], {}, {"$ref": 1}, {"a": []}, {"type": {}}]


def schema_of(rng, depth, junk):
    schema = {}
    for key in rng.sample([*KEYWORDS, *[*NESTED, *LISTED, *["properties"] * 5] * bool(depth), *["type"] * 8], k=3):
        if key == "properties":
            schema[key] = {name: schema_of(rng, depth - 1, junk) for name in "ab"}
        elif key in LISTED:
            schema[key] = [schema_of(rng, depth - 1, junk) for _ in range(2)]
        else:
            schema[key] = schema_of(rng, depth - 1, junk) if key in NESTED else rng.choice(KEYWORDS[key])
        if rng.random() < junk:
            schema[key] = rng.choice(JUNK)
    return schema


def root_schema(rng, junk=0):
    return schema_of(rng, 2, junk) | {"$defs": {"a": {"type": "integer", "maximum": 20}}}


def assert_valid(text, schema):
    with contextlib.suppress(RecursionError, OverflowError):  # a schema that is its own reference; a number like 1e999
        assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text, parse_float=number)), (schema, text)


def number(text):
    if not 1e-9 < abs(float(text)) < 1e9 or len(text) > 12:
        raise OverflowError("a float would round it")
    return float(text)


@pytest.mark.parametrize("size", SIZES)
def test_a_schema_is_refused_or_held(size):
    rng, checked = random.Random(2), 0
    for _ in range(150 * size):
        schema = root_schema(rng)
        shape = StructuredOutputsParams(json=schema, disable_additional_properties=rng.random() < 0.5)
        if (matcher := compiled(as_lark(shape))) and (text := walk(matcher, rng)):
            assert_valid(text, schema)
            checked += 1
    assert checked > 50 * size


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("parser", ["hermes", "glm", "gemma4"])
def test_the_parameters_of_a_required_call_are_refused_or_held(parser, size):
    rng, checked, replies = random.Random(3), 0, ReplyFormat(TOOL_FORMATS[parser], thinking=None)
    for _ in range(100 * size):
        schema = root_schema(rng) | {"type": "object", "properties": {"a": schema_of(rng, 1, 0)}, "required": ["a"]}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        with contextlib.suppress(RequestError):
            if (matcher := compiled(replies.tools.grammar(tools, False))) and (text := walk(matcher, rng)):
                reader = replies.reader("", tools)
                pieces = reader.feed(text) + reader.finish()
                # As documented, oneOf may count as anyOf in calls that are not JSON.
                meant = json.loads(json.dumps(schema).replace("oneOf", "anyOf")) if parser != "hermes" else schema
                assert_valid("".join(piece.text for piece in pieces if isinstance(piece, Arguments)), meant)
                checked += 1
    assert checked > 15 * size


@pytest.mark.parametrize("size", SIZES)
def test_a_malformed_schema_raises_nothing_but_a_refusal(size):
    rng, refused = random.Random(4), 0
    call = TOOL_FORMATS["glm"].write("f", {"a": "1", "b": [None], "c": "x"})
    for _ in range(300 * size):
        schema = root_schema(rng, junk=0.3)
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        reader = ReplyFormat(TOOL_FORMATS["glm"], thinking=None).reader("", tools)
        pieces = reader.feed(call) + reader.finish()
        assert list(json.loads("".join(p.text for p in pieces if isinstance(p, Arguments)))) == ["a", "b", "c"]
        for parser in ("hermes", "glm", "gemma4"):
            try:
                TOOL_FORMATS[parser].grammar(tools, True)
            except RequestError:
                refused += 1
    assert refused
