"""Restating a schema for the grammar, against the jsonschema package."""

import json
import random

import jsonschema
import pytest
import referencing

from mirada.core.errors import RequestError
from mirada.core.schema.restate import enforceable
from tests.samples.mutating import ROUNDS, mutated


def pet(*kinds, **more):
    return {"type": "object", "properties": {"kind": {"enum": list(kinds)}, **more}}


def tagged(*branches):
    return {"oneOf": list(branches), "discriminator": {"propertyName": "kind"}}


ZOO = {
    "$defs": {"a/b": pet("cat", legs={"type": "integer", "format": "int32"}), "dog": pet("dog", "wolf")},
    **tagged(
        {"$ref": "#/$defs/a~1b"},
        tagged({"$ref": "#/$defs/dog"}, {"properties": {"kind": {"const": "fox"}}, "required": ["kind"]}),
        pet("fish", fins={"type": "array", "items": {"type": "string", "x-note": 1}, "uniqueItems": False}),
    ),
}
KINDS = [{}, *({"kind": kind} for kind in ("cat", "dog", "fox", "fish", "a", 1, None))]
VALUES = [None, 1, "cat", [], *({**kind, **more} for kind in KINDS for more in ({}, {"legs": "a"}, {"fins": ["a"]}))]
ODD = (None, True, 1, "cat", "dog", "object", "#", "#/$defs/dog", [], ["cat"], ["kind"], {}, [{}], pet("cat"), tagged())


def allowed(schema):
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())  # which fetches nothing
    return {index for index, value in enumerate(VALUES) if validator.is_valid(value)}


def test_a_tagged_union_loses_only_the_values_without_a_tag():
    restated = enforceable(json.dumps(ZOO), closed=False)
    assert "oneOf" not in json.dumps(restated)
    with_tags = {index for index in allowed(ZOO) if isinstance(VALUES[index], dict) and "kind" in VALUES[index]}
    assert allowed(restated) == with_tags != set()


@pytest.mark.parametrize("other", [pet("dog", "cat"), {"type": "object"}, {"properties": {"kind": {"type": "string"}}}])
def test_branches_that_can_share_a_tag_stay_exclusive(other):
    assert "oneOf" in enforceable(json.dumps(tagged(pet("cat"), other)), closed=False)


def test_records_whose_keys_multiply_are_refused():
    schema = {"type": "integer"}
    for _ in range(40):
        schema = {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": schema}
    with pytest.raises(RequestError, match="too complex"):
        enforceable(json.dumps(schema), closed=False)


def test_unions_that_read_one_long_list_over_and_over_are_refused():
    many = {"$defs": {"a": pet(*range(2000))}, "anyOf": [tagged({"$ref": "#/$defs/a"})] * 1000}
    with pytest.raises(RequestError, match="too complex"):
        enforceable(json.dumps(many), closed=False)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_a_restated_schema_never_allows_more(rounds):
    rng, compared = random.Random(0), 0
    for _ in range(150 * rounds):
        schema = mutated(ZOO, rng, ODD)
        try:
            restated = [enforceable(json.dumps(schema), closed) for closed in (False, True)]
        except RequestError:
            continue
        try:
            jsonschema.Draft202012Validator.check_schema(schema)
            before = allowed(schema)
        except (jsonschema.SchemaError, referencing.exceptions.Unresolvable, RecursionError, TypeError, AttributeError):
            continue  # it has no meaning, and the grammar's compiler refuses it
        if "oneOf" not in json.dumps(restated):  # one that stays is the compiler's to judge
            assert all(allowed(one) <= before for one in restated), schema
            compared += 1
    assert compared > 20 * rounds
