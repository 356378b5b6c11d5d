"""Answers are taken apart into thinking, content and calls, the same way for every split."""

import itertools
import json
import random

import pytest

from mirada.output.replies import Arguments, Call, Content, Reasoning, ReplyFormat
from mirada.output.replies.thinking import Thinking

TURN = "<|im_start|>assistant"
FORMAT = ReplyFormat(thinking=Thinking(turn=TURN))
ASKED = f"<|im_start|>user\nHi<|im_end|>\n{TURN}\n"
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "go")]


def read(chunks, prompt=ASKED, tools=TOOLS):
    reader = FORMAT.reader(prompt, tools)
    pieces = [piece for chunk in chunks for piece in reader.feed(chunk)] + reader.finish()
    assert all(isinstance(piece, Call) or piece.text for piece in pieces)
    calls = []
    for piece in pieces:
        if isinstance(piece, Call):
            assert piece.index == len(calls)
            calls.append((piece.name, ""))
        elif isinstance(piece, Arguments):
            assert piece.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + piece.text)
    return *("".join(p.text for p in pieces if isinstance(p, kind)) for kind in (Reasoning, Content)), calls


def splits(text):
    return [text, *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


CALL, F = tagged('{"name": "f", "arguments": {"a": 1}}'), ("f", '{"a": 1}')
TRICKY = r'{"a": ["</tool_call>", {"b": "\"}\\"}]}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<think>\nA < b\n\nc\n</think>\n\nYes. \n{CALL}\n{CALL}\n", ("A < b\n\nc", "Yes.", [F, F])),
        (f"a{CALL} b {CALL}\nc\n", ("", "abc\n", [F, F])),
        (f"<think>{CALL}</think>", (CALL, "", [])),
        ("<think>\nunfinished </thi", ("unfinished </thi", "", [])),
        (tagged('{"arguments": {"a": 1}, "name": "f"}'), ("", "", [F])),
        (tagged('{"name":"f","parameters":{"a": 1}}'), ("", "", [F])),
        (tagged(r'{"name": "\u0066", "arguments": "{\"a\": 1}"}'), ("", "", [F])),
        (tagged(r'{"name": "f", "arguments": "{\"a\": \"\ud83d\"}"}'), ("", "", [("f", r'{"a": "\ud83d"}')])),
        (tagged('{"name": "go"}'), ("", "", [("go", "{}")])),
        (tagged('{"name": "go", "arguments": null}'), ("", "", [("go", "{}")])),
        (tagged('{"arguments": "", "name": "go"}'), ("", "", [("go", "{}")])),
        (tagged(f'{{"name": "f", "arguments": {TRICKY}}}'), ("", "", [("f", TRICKY)])),
        (tagged('{"name": "f", "arguments": {"a": 1}'), ("", "", [F])),
        (tagged('{"name": "f", "arguments": {"a": 1') + CALL, ("", "", [("f", '{"a": 1\n'), F])),
        (tagged('{"name": "f","city": "Rome"}'), ("", '"city": "Rome"', [("f", "{}")])),
        (CALL.removesuffix("</tool_call>") + CALL, ("", "", [F, F])),
        (CALL.removesuffix("</tool_call>") + "Done", ("", "Done", [F])),
        (CALL[:-4], ("", "", [F])),
        ('<tool_call>{"name": "f", "arguments": {"a": "Ro', ("", "", [("f", '{"a": "Ro')])),
        (r'<tool_call>{"name": "f", "arguments": "{\"a\": \"R\u00', ("", "", [("f", '{"a": "R')])),
        ('<tool_call>{"name": "f", "argu', ("", "", [("f", "")])),
        ("<tool_call>" + CALL, ("", "<tool_call>", [F])),
    ],
)
def test_an_answer_is_taken_apart(text, expected):
    for chunks in splits(text):
        assert read(chunks) == expected


@pytest.mark.parametrize(
    "text",
    [
        "  \n plain <b> text\n",
        " <thin",
        "So <think>a</think> b",
        "a </think> b",
        "Use <tool_call> tags \n<tool_",
        "a\n" + tagged('{"name": "other", "arguments": {}}') + "\nb",
        tagged('{"arguments": {"a": 1}, "name": "other"}'),
        tagged('{"arguments": {"a": 1}}'),
        tagged('{"name": ["f"]}'),
        tagged("[1]"),
        '<tool_call>\n{"name": "f',
    ],
)
def test_what_is_no_thought_and_no_call_comes_back_as_written(text):
    for chunks in splits(text):
        assert read(chunks) == ("", text, [])


@pytest.mark.parametrize(
    ("prompt", "starts", "may", "expected"),
    [
        (ASKED, False, True, ("", " a</think> b")),
        (ASKED + "<think>\n", True, False, ("a", "b")),
        (ASKED + "<think>\nSay", True, False, (" a", "b")),
        (ASKED + "<think>\n\n</think>\n\n", False, False, ("", " a</think> b")),
        (ASKED + "The tag <think>", False, False, ("", " a</think> b")),
        (ASKED.replace("Hi", "<think>"), False, True, ("", " a</think> b")),
        (ASKED.replace("Hi", "</think>"), False, True, ("", " a</think> b")),
        ("Raw text <think>\n", True, False, ("a", "b")),
    ],
)
def test_the_prompt_says_whether_a_thought_is_open(prompt, starts, may, expected):
    assert (FORMAT.starts_thinking(prompt), FORMAT.may_think(prompt)) == (starts, may)
    assert read(" a</think> b", prompt)[:2] == expected


def test_without_thinking_and_tools_nothing_is_kept_back():
    reader = ReplyFormat(thinking=None).reader(ASKED + "<think>\n", [])
    for character in f" <think>a</think> {CALL}\n":
        assert reader.feed(character) == [Content(character)]
    assert reader.finish() == []


def test_arguments_are_handed_on_as_they_come():
    reader = FORMAT.reader(ASKED, TOOLS)
    assert reader.feed('<tool_call>\n{"name": "go"') == [Call(0, "go")]
    assert reader.feed(', "arguments": {"a": "R') == [Arguments(0, '{"a": "R')]
    assert reader.feed("om") == [Arguments(0, "om")]


BITS = [*'{}[]":,\\< \né', "<think>", "</think>", "<tool_call>", "</tool_call>", '"name"', '"f"', '"arguments"', "null"]
BITS += ['<tool_call>{"name": "f"', '<tool_call>{"arguments":', ', "arguments": ', ', "name": "go"', CALL]


def test_any_text_gives_one_result_however_it_is_split():
    rng, with_calls = random.Random(0), 0
    for _ in range(2000):
        text = "".join(rng.choices(BITS, k=rng.randrange(14)))
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=4)), len(text)]
        whole = read([text])
        assert read(text) == read([text[a:b] for a, b in itertools.pairwise(cuts)]) == whole, text
        with_calls += bool(whole[2])
        if not whole[2] and not text.lstrip().startswith("<think>"):
            assert whole == ("", text, [])
    assert with_calls > 500


def test_written_calls_are_read_back():
    rng = random.Random(1)
    for _ in range(300):
        key, value = ("".join(rng.choices(BITS, k=4)) for _ in range(2))
        arguments = {key: [value, {value: None}, -1.5]}
        _, content, [(name, text)] = read(FORMAT.tools.write("go", arguments))
        assert (content, name, json.loads(text)) == ("", "go", arguments)


@pytest.mark.parametrize("unit", [" ", "<", "<tool_call>", "[", '"a":1,'])
def test_long_and_deep_markup_is_read_without_recursion(unit):
    for start in ("", "<tool_call>{", '<tool_call>{"arguments":'):
        text = start + unit * 5000
        assert read([text]) == ("", text, [])
