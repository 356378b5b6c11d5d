"""The grammar of a required call allows the calls that the schemas do, and the reader reads all that it allows."""

import json
import random
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated

import llguidance
import numpy as np
import pydantic
import pytest

from mirada.core.errors import RequestError
from mirada.output.replies import Arguments, Call, ReplyFormat

END = 256
BYTES = SimpleNamespace(eos_token_id=END, bos_token_id=None, tokens=[*(bytes([b]) for b in range(END)), b"\xff<end>"])
TOKENIZER = llguidance.LLTokenizer(llguidance.TokenizerWrapper(BYTES))
FORMAT = ReplyFormat(thinking=None)
# As pydantic 2.12 describes a Decimal, with a look-ahead that llguidance lacks.
DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}


class Strict(pydantic.BaseModel, extra="forbid"):
    pass


class Place(Strict):
    city: str = pydantic.Field(max_length=6)


class Trip(Strict):
    to: Place
    price: Annotated[Decimal, pydantic.WithJsonSchema(DECIMAL)]


SCHEMAS = {
    "trip": Trip.model_json_schema(),
    "trip.é": {"$defs": {"Place": {"type": "boolean"}}, "properties": {"to": {"$ref": "#/$defs/Place"}}},
    "now": None,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]


def matcher(parallel, tools=TOOLS):
    grammar = FORMAT.tools.grammar(tools, parallel) + '\n%llguidance {"no_forcing": true}'  # as the engine compiles it
    found = llguidance.LLMatcher(TOKENIZER, grammar, log_level=0)
    assert not found.is_error(), found.get_error()
    return found


def allows(text, parallel=False, tools=TOOLS):
    found = matcher(parallel, tools)
    return found.consume_tokens(list(text.encode())) and found.is_accepting()


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "arguments", "allowed"),
    [
        ("trip", '{"to": {"city": "Köln"}, "price": "12.50"}', True),
        ("trip", '{"to": {"city": "Köln"}}', False),
        ("trip", '{"to": true, "price": "12.50"}', False),
        ("trip.é", '{"to": true}', True),
        ("trip.é", '{"to": true, "other": 1}', False),
        ("trip.é", '{"to":   true}', False),
        ("trip.é", "1", False),
        ("now", "{}", True),
        ("now", '{"a": 1}', False),
        ("other", "{}", False),
    ],
)
def test_each_function_has_its_own_schema(name, arguments, allowed):
    assert allows(call(name, arguments)) == allowed


def test_the_number_of_calls():
    one = call("now", "{}")
    assert [allows("\n".join([one] * count), parallel=True) for count in range(4)] == [False, True, True, True]
    assert [allows("\n".join([one] * count)) for count in range(3)] == [False, True, False]
    assert not allows(one, tools=TOOLS[:1])


def test_whatever_the_grammar_allows_is_read_as_valid_calls():
    rng, seen = random.Random(0), set()
    for _ in range(40):
        found, written = matcher(parallel=True), []
        while END not in written[-1:]:
            allowed = np.unpackbits(np.frombuffer(found.compute_bitmask(), np.uint8), bitorder="little")
            written.append(rng.choice(np.flatnonzero(allowed).tolist()))
            assert found.consume_token(written[-1]), found.get_error()
        reader = FORMAT.reader("", TOOLS)
        pieces = reader.feed(bytes(written[:-1]).decode()) + reader.finish()
        for begun, arguments in zip(pieces[::2], pieces[1::2], strict=True):
            assert (type(begun), type(arguments)) == (Call, Arguments)
            seen.add(begun.name)
            if begun.name == "trip":
                Trip.model_validate_json(arguments.text)
            else:
                assert json.loads(arguments.text) in ({}, {"to": True}, {"to": False})
    assert seen == set(SCHEMAS)


def test_a_refused_schema_names_its_function():
    with pytest.raises(RequestError, match="tools: the parameters of 'f'"):
        FORMAT.tools.grammar([{"function": {"name": "f", "parameters": {"x-guidance": {}}}}], True)


A, B = ({"properties": {name: {"type": "integer"}}, "required": [name]} for name in "ab")


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [A, B]},
        A | {"anyOf": [B, {"required": ["c"]}]},
        {"$defs": {"A": A}, "allOf": [{"$ref": "#/$defs/A"}, B]},
        {"$defs": {"B": B}, "$ref": "#/$defs/B", **A},
        A | {"required": ["a", "b"]},
    ],
)
def test_properties_listed_in_several_places_do_not_shut_each_other_out(schema):
    tools = [{"function": {"name": "f", "parameters": schema}}]
    assert any(allows(call("f", text), tools=tools) for text in ('{"a": 1, "b": 2}', '{"b": 2, "a": 1}'))
    assert not allows(call("f", '{"a": 1}'), tools=tools)


def test_alternatives_stay_closed():
    tools = [{"function": {"name": "f", "parameters": {"anyOf": [A, B]}}}]
    assert allows(call("f", '{"b": 2}'), tools=tools) and not allows(call("f", '{"b": 2, "c": 3}'), tools=tools)
