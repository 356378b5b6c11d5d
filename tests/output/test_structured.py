"""Constrained answers of a random model, checked by jsonschema, pydantic and re."""

import asyncio
import enum
import json
import math
import random
import re
import shutil
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import tokenizers

from mirada import LLM, AsyncLLM, RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from mirada.core.errors import CheckpointError, RequestError
from mirada.output.grammar import compiler as grammar
from mirada.output.grammar import trial as grammar_trial
from mirada.output.grammar.lark import as_lark
from mirada.output.repetition import RepetitionDetector
from mirada.runner import sampler
from mirada.scheduler.lookup import PromptLookup
from tests.output.test_bare_calls import allows
from tests.support.driving import metric

Short = Annotated[str, pydantic.Field(max_length=5)]
Small = Annotated[int, pydantic.Field(ge=0, le=99)]


class Closed(pydantic.BaseModel, extra="forbid"):
    pass


class Cat(Closed):
    kind: Literal["cat"] = "cat"
    lives: Small = 9


class Dog(Closed):
    kind: Literal["dog"] = "dog"
    friend: Annotated["Cat | Dog", pydantic.Field(discriminator="kind")] | None = None


class Record(Closed):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    size: enum.Enum("Size", {"S": "small", "L": "lärge"})
    key: pydantic.UUID4
    other: uuid.UUID | None
    span: tuple[Small, Short]
    format: Short = "x"
    secret: Annotated[pydantic.SecretStr, pydantic.Field(max_length=3)]


class Prices(Closed):
    plain: Decimal
    money: Decimal = pydantic.Field(max_digits=5, decimal_places=2)
    digits: Decimal | None = pydantic.Field(max_digits=3)
    bounded: Decimal = pydantic.Field(max_digits=4, decimal_places=1, gt=0)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, threads=1, max_model_len=1024) as engine:
        yield engine


def answers(llm, shape, prompt="Hello", **options):
    params = SamplingParams(**{"n": 6, "seed": 0, "max_tokens": 900, "temperature": 3, **options})
    return llm.generate(prompt, params.clone(structured_outputs=shape))[0].outputs


def texts(llm, shape, **options):
    found = answers(llm, shape, **options)
    assert {answer.finish_reason for answer in found} == {"stop"}
    return [answer.text for answer in found]


def ids(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


def loving(llm, text, bias=100):
    return dict.fromkeys(ids(llm, text), bias)


@pytest.mark.parametrize("model", [Record, Prices])
def test_pydantic_accepts_the_answers(llm, model):
    for text in texts(llm, {"json": model}, n=12):
        model.model_validate_json(text)
        jsonschema.validate(json.loads(text), model.model_json_schema())


@pytest.mark.parametrize(
    ("ending", "limits"),
    [
        (r"\d*\.?\d*$", {}),
        (r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)", {"max_digits": 5, "decimal_places": 2}),
        (r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)", {"max_digits": 3}),
        (r"\d*\.?\d{0,2}0*$", {"decimal_places": 2}),
    ],
)
def test_a_decimal_whose_pattern_looks_ahead(llm, ending, limits):
    text = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + ending}
    for schema in (text, {"anyOf": [{"type": "number"}, text]}):
        for answer in texts(llm, {"json": json.dumps(schema)}):
            jsonschema.validate(json.loads(answer), schema)
            pydantic.TypeAdapter(Annotated[Decimal, pydantic.Field(**limits)]).validate_json(answer)


def test_a_model_that_loves_whitespace_still_ends(llm):
    bias = loving(llm, " \n\t")
    for text in texts(llm, {"json": Cat}, logit_bias=bias):
        Cat.model_validate_json(text)
    schema = {"type": "object", "properties": {"a": {"const": [1, 2]}}, "required": ["a"]}
    shape = {"json": schema, "disable_additional_properties": True}
    assert set(texts(llm, shape | {"disable_any_whitespace": True}, logit_bias=bias)) == {'{"a": [1, 2]}'}
    assert set(texts(llm, shape | {"whitespace_pattern": ""}, logit_bias=bias)) == {'{"a":[1,2]}'}


def test_any_json_object(llm):
    bias = loving(llm, '"', 15) | loving(llm, "}]", 10)
    assert all(isinstance(json.loads(text), dict) for text in texts(llm, {"json_object": True}, logit_bias=bias))


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"regex": r"^\d{2,4}/[a-cé]+\n$"}, r"[0-9]{2,4}/[a-cé]+\n"),
        ({"regex": ""}, ""),
        ({"choice": ["a", "ab", 'x"\\|', "😀\x7f", ""]}, 'a|ab|x"\\\\\\||😀\x7f|'),
        ({"grammar": 'start: "(" start ")" | DIGIT\nDIGIT: /[0-9]/'}, r"\(*[0-9]\)*"),
        ({"grammar": 'root ::= "x" tail\ntail ::= [a-c]{1,3} "!"'}, "x[a-c]{1,3}!"),
        ({"choice": ["<|im_start|>"]}, re.escape("<|im_start|>")),
    ],
)
@pytest.mark.parametrize("options", [{}, {"min_tokens": 50}, {"ignore_eos": True}, {"temperature": 0, "n": 1}])
def test_the_text_matches(llm, shape, pattern, options):
    assert all(re.fullmatch(pattern, text) for text in texts(llm, shape, **options))


def test_special_and_padding_tokens_stay_out(llm):
    found = answers(llm, {"regex": ".{9}"}, logit_bias=dict.fromkeys(range(256, 320), 100), logprobs=2)
    for answer in found:
        assert len(answer.text) == 9 and max(answer.token_ids) < 256
        assert math.isfinite(answer.cumulative_logprob)


def test_other_restrictions_hold_where_the_grammar_leaves_room(llm):
    shape = {"regex": "[a-c]{8}z"}
    assert set(texts(llm, shape, allowed_token_ids=ids(llm, "b7"))) == {"bbbbbbbbz"}
    assert set(texts(llm, shape, bad_words=["a", "b", "z"])) == {"ccccccccz"}
    eager = {"logit_bias": {llm.get_tokenizer().eos_token_id: 100}}
    assert {len(text) for text in texts(llm, {"regex": "a{3,}"}, **eager)} == {3}
    assert {len(text) for text in texts(llm, {"regex": "a{3,}"}, min_tokens=7, **eager)} == {7}
    endless = answers(llm, {"regex": "a{3,}"}, ignore_eos=True, max_tokens=9, **eager)[0]
    assert (endless.text, endless.finish_reason) == ("a" * 9, "length")
    assert set(texts(llm, {"regex": "[ab]{4}"}, stop_token_ids=ids(llm, "a"))) == {"bbbb"}
    cut = answers(llm, {"regex": "abcd"}, stop="c")[0]
    assert (cut.text, cut.stop_reason) == ("ab", "c")


def test_preemption_changes_nothing(llm, tiny_llama):
    shape = {"regex": "([a-z]{3}[0-9]){25}"}
    with LLM(tiny_llama, threads=1, max_model_len=128, kv_cache_memory_bytes=128 << 10) as tight:
        assert texts(tight, shape) == texts(llm, shape)
        assert metric(tight, "num_preemptions") > 0


def test_a_failing_matcher_ends_only_its_own_request(llm, monkeypatch):
    monkeypatch.setitem(grammar.WORK_PER_TOKEN, "max_items_in_row", 40)
    shapes = [{"grammar": 'start: s "!"\ns: s s | "a"'}, {"regex": "a{60}"}]
    params = [SamplingParams(structured_outputs=one, logit_bias=loving(llm, "a"), max_tokens=99) for one in shapes]
    failed, fine = (output.outputs[0] for output in llm.generate(["x", "y"], params))
    assert failed.finish_reason == "error" and "structured_outputs failed" in failed.stop_reason
    assert (fine.text, fine.finish_reason) == ("a" * 60, "stop")


# After a y, the lexer soon needs more work than the tests allow it.
FORKED = {"regex": r"[ab]{4}(x[a-z]{20}|y(.*a.{9}|.*b.{11}|\w{3}\pL+){1,20}!)"}


def test_an_answer_that_exceeds_a_limit_spares_those_that_share_its_grammar(tiny_llama, monkeypatch):
    monkeypatch.setitem(grammar.WORK_PER_TOKEN, "step_lexer_fuel", 2000)
    with LLM(tiny_llama, threads=1) as llm:
        usual = {"structured_outputs": FORKED, "temperature": 0, "max_tokens": 60}
        params = [SamplingParams(logit_bias=loving(llm, "a", 50) | loving(llm, way), **usual) for way in "yx"]
        failed, fine = (output.outputs[0] for output in llm.generate(["x", "y"], params))
    assert failed.finish_reason == "error" and "lexer" in failed.stop_reason
    assert (fine.text, fine.finish_reason) == ("aaaa" + "x" * 21, "stop")


@pytest.mark.parametrize("quick", [True, False])
def test_a_draft_that_exceeds_a_limit_changes_nothing(tiny_llama, monkeypatch, quick):
    monkeypatch.setitem(grammar.WORK_PER_TOKEN, "step_lexer_fuel", 2000)
    with LLM(tiny_llama, threads=1, speculative_config={"method": "ngram", "num_speculative_tokens": 8}) as llm:
        compiled = llm.engine.grammars.compile(StructuredOutputsParams(**FORKED)).result()
        compiled.quick = quick
        monkeypatch.setattr(PromptLookup, "propose", lambda *_: ids(llm, "ayabbaab"))
        bias = loving(llm, "a", 50) | loving(llm, "x")
        assert texts(llm, FORKED, logit_bias=bias, temperature=0, n=1) == ["aaaa" + "x" * 21]
    assert compiled.spoiled == quick


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"jsn": {}}, "did you mean 'json'"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ({"choice": []}, "choice"),
        ({"json": "{"}, "not JSON"),
        ({"json": '{"items":' * 70 + "{}" + "}" * 70}, "nested"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "string", "format": "colour"}}, "colour"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json": {"$ref": "#"}}, "no token"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "a" * 300_000}, "characters"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"grammar": "root ::= other"}, "no rule 'other'"),
        ({"grammar": 'start: a\na[temperature=0.1]: "a"'}, "temperature"),
        ({"grammar": "start: <[257]>"}, "no token"),
    ],
)
def test_a_bad_shape_is_refused_before_any_prompt_runs(llm, shape, words):
    before = metric(llm, "generation_tokens")
    with pytest.raises(RequestError, match=words) as refusal:
        llm.generate(["a", "b"], [SamplingParams(), SamplingParams(structured_outputs=shape)])
    assert "\n" not in str(refusal.value)
    assert metric(llm, "generation_tokens") == before


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


@pytest.mark.parametrize(
    "field",
    [
        {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{0,6}a@(a{1,2}\.){1,2}[a-z]{2}$"},
        {"pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!@#])[ -~]{5,8}$"},
        {"pattern": r"^P(?:\dW|(?=\d|T\d)(\dD)?(T(?=\d)(\dH)?(\dM)?)?)$"},
        {"pattern": r"^(?!-)[a-]{1,5}(?<!-)$"},
        {"format": "ulid", "pattern": "^[0-9A-Z]{26}$"},
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False},
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "boolean"}},
        {"type": "object", "propertyNames": {"pattern": "^x[ab]$"}, "additionalProperties": {"type": "boolean"}},
    ],
)
def test_schemas_as_zod_writes_them_are_enforced(llm, field):
    schema = record(to={"type": "string"} | field)
    for text in texts(llm, {"json": schema}):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("name", "longest", "longer"),
    [
        ("email", "a" * 64 + "@b.c", "a" * 65 + "@b.c"),
        ("email", "a@" + "b." * 125 + "cc", "a@" + "b." * 125 + "ccc"),
        ("hostname", "b." * 126 + "c", "b." * 126 + "cc"),
    ],
    ids=["local part", "address", "hostname"],
)
def test_a_format_keeps_to_the_lengths_of_its_standard(name, longest, longer):
    lark = as_lark(StructuredOutputsParams(json={"type": "string", "format": name}))
    assert allows(lark, json.dumps(longest))
    assert not allows(lark, json.dumps(longer))


def optional(count, prefix="p"):
    return {"type": "object", "properties": {f"{prefix}{index}": {"type": "null"} for index in range(count)}}


def test_a_thousand_optional_properties_are_enforced(llm):
    schema = optional(1000) | {"additionalProperties": False}
    found = [json.loads(text) for text in texts(llm, {"json": schema}, n=3, logit_bias=quotes(llm))]
    assert any(found)
    for value in found:
        jsonschema.validate(value, schema)


def quotes(llm):
    """Keeps an object from being left empty."""
    return dict.fromkeys(llm.get_tokenizer().encode('"', add_special_tokens=False), 100)


@pytest.mark.parametrize("inner", [optional(1001), {"anyOf": [optional(501), optional(500, "q")]}])
def test_more_are_refused_before_the_model_runs(llm, inner):
    with pytest.raises(RequestError, match="1001 optional properties in a row, more than the limit of 1000"):
        answers(llm, {"json": record(inner=inner)})


def test_a_long_chain_of_references_does_not_overflow_the_stack(llm):
    chain = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(5000)} | {"5000": {"const": 1}}
    assert texts(llm, {"json": {"$ref": "#/$defs/0", "$defs": chain}}, n=1) == ["1"]


def test_a_grammar_that_takes_too_long_to_compile_is_refused(llm, monkeypatch):
    monkeypatch.setattr(grammar_trial, "SECONDS", 1)
    rules = [f"A{i}: " + "(" * 25 + f"A{i + 1}" + ' "x")*' * 25 for i in range(900)]
    with pytest.raises(RequestError, match="too complex"):
        answers(llm, {"grammar": "\n".join(["start: A0", *rules, 'A900: "y"'])})


def test_streaming(tiny_llama):
    async def run(engine, shape):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**shape))
        return [output async for output in engine.generate("Hi", params, "same")][-1].outputs[0].text

    with AsyncLLM(tiny_llama, threads=1) as engine:
        with pytest.raises(RequestError, match="regex"):
            asyncio.run(run(engine, {"regex": "("}))
        assert asyncio.run(run(engine, {"choice": ["yes", "no"]})) in ("yes", "no")


@pytest.fixture(scope="module", params=["whole", "pieces"])
def thinker(request, tiny_llama, tmp_path_factory):
    """With the markers as tokens of their own, and spelt byte by byte."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("thinker") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"] if request.param == "whole" else [">!"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with LLM(folder, threads=1, reasoning_parser="qwen3") as engine:
        yield engine


def steered(llm, monkeypatch, prompt, wishes, shape):
    """The answer of a model that takes each token of `wishes` in turn, if it may."""
    remaining, adjust = ids(llm, wishes), sampler._adjust

    def wishing(ops, rows, draws):
        adjust(ops, rows, draws)
        [logits] = rows
        while remaining and logits[remaining[0]] == -math.inf:
            del remaining[0]
        if remaining:
            logits[remaining.pop(0)] += 1000

    with monkeypatch.context() as patch:
        patch.setattr(sampler, "_adjust", wishing)
        return answers(llm, shape, prompt, n=1, temperature=0, max_tokens=60)[0].text


def test_the_constraint_starts_after_the_thinking(thinker, monkeypatch):
    turn, shape = "<|im_start|>assistant\n", {"grammar": 'start: "<tool_call>" /[0-9]/'}
    for prompt, wishes, expected in [
        (turn + "<think>\n", "hm<|im_end|>m</think>\n\n\n\n<tool_call>7", "hmm</think>\n\n<tool_call>7"),
        (turn + "<think>\n\n</think>\n\n", "\nhm<tool_call>7", "<tool_call>7"),
        (turn, "hm<tool_call>7", "<tool_call>7"),
    ]:
        assert steered(thinker, monkeypatch, prompt, wishes, shape) == expected
    assert steered(thinker, monkeypatch, turn, "<think>a</think>x7", {"regex": "[0-9]"}) == "<think>a</think>7"
    overrun = steered(thinker, monkeypatch, turn + "<think>", "a</think>!>7", {"regex": "[0-9]"})
    assert overrun == "a</think>7"


def test_repetition_against_its_definition():
    numbers = random.Random(0)
    for _ in range(300):
        most = numbers.randint(0, 5)
        least, count = numbers.randint(0, most), numbers.randint(2, 4)
        check, text = RepetitionDetector(RepetitionDetectionParams(most, least, count)), ""
        for _ in range(30):
            text += numbers.choice("01")
            expected = most > 0 and re.search(rf"(.{{{max(least, 1)},{most}}})\1{{{count - 1}}}$", text)
            assert check.loops_with(int(text[-1])) == bool(expected)


def test_a_looping_answer_ends(llm):
    loops = {"max_pattern_size": 4, "min_count": 3}
    answer = answers(llm, {"regex": "x(abc){50}"}, repetition_detection=loops)[0]
    assert (answer.text, answer.finish_reason, answer.stop_reason) == (
        "x" + "abc" * 3,
        "repetition",
        "repetition_detected",
    )
    assert len(answers(llm, {"regex": "x(abc){50}"}, repetition_detection=loops, min_tokens=20)[0].text) == 20
    with pytest.raises(RequestError, match="min_count"):
        SamplingParams(repetition_detection={"max_pattern_size": 4})


def test_a_real_model_fills_in_a_schema():
    class City(pydantic.BaseModel):
        capital: str
        country: str

    try:
        engine = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", threads=1, max_model_len=256)
    except CheckpointError as error:
        pytest.skip(f"the published model cannot be fetched: {error}")
    with engine:
        messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
        shape = {"json": City, "disable_additional_properties": True}
        [reply] = engine.chat(messages, SamplingParams(temperature=0, max_tokens=60, structured_outputs=shape))
    assert City.model_validate_json(reply.outputs[0].text).capital == "Paris"
