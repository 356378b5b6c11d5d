"""Tools, past calls and their results reach the model, whatever its template has a place for."""

import json
import shutil

import pytest
import transformers
from openai.types.chat import ChatCompletionMessage
from PIL import Image

from mirada.checkpoint.files import Checkpoint
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError, SettingError
from mirada.output.detokenizer import Detokenizer
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from mirada.prompt.text.template import template_source
from tests import tiny
from tests.samples.listings import PUBLISHED
from tests.tiny.replies import with_tools

VOCABULARY = PUBLISHED / "Qwen3-VL-4B-Instruct"
published = pytest.mark.skipif(not VOCABULARY.exists(), reason="needs the published templates and vocabulary")

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Météo <now>", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "Rain?"}
PICTURE = {"type": "image_pil", "image_pil": Image.new("RGB", (64, 64))}


def calling(arguments, **fields):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **fields}


def result(content):
    return {"role": "tool", "tool_call_id": "c1", "content": content}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build("qwen3_vl", tmp_path_factory.mktemp("thinking"), thinking="hybrid")


@pytest.fixture(scope="module")
def frontend(folder):
    return Frontend(str(folder), Settings())


@pytest.fixture(scope="module")
def real():
    return Frontend(str(VOCABULARY), Settings())


def source(name):
    return template_source(Checkpoint(str(PUBLISHED / name)))


def ids(frontend, messages, **options):
    return list(frontend.prompts.build(Chat(messages=messages, **options)).token_ids)


def shown(frontend, messages, **options):
    return frontend.tokenizer.decode(ids(frontend, messages, **options))


@published
def test_ids_equal_the_references_where_the_template_has_a_place(real):
    reference = transformers.AutoTokenizer.from_pretrained(VOCABULARY)
    start = [{"role": "system", "content": "Be brief."}, QUESTION]
    ours = [*start, calling('{"city":"Köln"}', reasoning="Ask."), result("wet"), result("cold")]
    theirs = [*start, calling({"city": "Köln"}, reasoning_content="Ask.", content=""), *ours[3:]]
    for name in ("Qwen3-30B-A3B", "Qwen3-VL-4B-Instruct", "Qwen3-VL-30B-A3B-Thinking"):
        for first, tools in ((0, TOOLS), (1, TOOLS), (0, None)):
            options = {"tools": tools, "chat_template": source(name)}
            expected = reference.apply_chat_template(theirs[first:], add_generation_prompt=True, **options)
            assert ids(real, ours[first:], **options) == expected["input_ids"]


def assert_all_is_shown(frontend, picture=(PICTURE,), **options):
    messages = [
        {"role": "system", "content": "one"},
        {"role": "developer", "content": [{"type": "text", "text": "two"}]},
        QUESTION,
        calling('{"city": "Oslo"}', content=[{"type": "refusal", "refusal": "three"}]),
        result([{"type": "text", "text": "four"}, *picture]),
        calling('{"city": "Ber', refusal="five"),
        result("six"),
        {"role": "system", "content": "seven"},
    ]
    text = shown(frontend, messages, tools=TOOLS, **options)
    assert "Météo <now>" in text
    assert text.count('"name": "weather"') == 3
    assert "'type'" not in text
    for word in ("one", "two", "Rain?", "three", '{"city": "Oslo"}', "four", "five", "Ber", "six", "seven"):
        assert word in text
        text = text.partition(word)[2]


@published
@pytest.mark.parametrize(
    "name", ["Qwen2-VL-2B-Instruct", "Qwen3-VL-4B-Instruct", "Qwen3-VL-30B-A3B-Thinking", "Qwen3-30B-A3B"]
)
def test_nothing_is_dropped_by_a_published_template(real, name):
    assert_all_is_shown(real, chat_template=source(name))


ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('turns') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}"
)


def test_nothing_is_dropped_by_other_templates(frontend, tiny_smolvlm, tiny_llama):
    assert_all_is_shown(frontend)
    assert_all_is_shown(frontend, chat_template=ALTERNATING)
    assert_all_is_shown(Frontend(str(tiny_smolvlm), Settings()))
    assert_all_is_shown(Frontend(str(tiny_llama), Settings()), picture=())


def test_a_template_without_tools_gets_calls_as_text_and_results_from_the_user(tiny_llama):
    text = shown(Frontend(str(tiny_llama), Settings()), [QUESTION, calling(""), result("wet")])
    assert text.endswith(
        'assistant\n<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\nResult of weather:\nwet<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_message_from_the_openai_package_can_be_sent_back(frontend):
    message = calling('{"city": "Oslo"}')
    dumped = ChatCompletionMessage.model_validate({**message, "annotations": []}).model_dump()
    older = {"role": "assistant", "function_call": message["tool_calls"][0]["function"]}
    assert ids(frontend, [QUESTION, dumped]) == ids(frontend, [QUESTION, message]) == ids(frontend, [QUESTION, older])


def test_media_tokens_in_tools_and_calls_are_ordinary_text(frontend):
    token = "<|image_pad|>"
    tools = [{"type": "function", "function": {"name": "f", "description": token}}]
    messages = [QUESTION, calling(json.dumps({"a": token}).replace("<", r"\u003c")), result(token)]
    for template in (None, ALTERNATING):
        found = ids(frontend, messages, tools=tools, chat_template=template)
        assert frontend.tokenizer.convert_tokens_to_ids(token) not in found
        assert frontend.tokenizer.decode(found).count(token) == 3


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


@pytest.mark.parametrize(
    ("tools", "message", "field"),
    [
        (tool(), QUESTION, "tools"),
        ([tool(name=f"f{index}") for index in range(513)], QUESTION, "tools"),
        (["f"], QUESTION, "tools[0]"),
        ([{"type": "web_search"}], QUESTION, "tools[0].type"),
        ([{"type": "function"}], QUESTION, "tools[0].function"),
        ([tool(), tool()], QUESTION, "tools[1].function.name"),
        *(([tool(name=name)], QUESTION, "tools[0].function.name") for name in ("", 'a"b', "a\n", "a" * 129, 1)),
        ([tool(description=1)], QUESTION, "tools[0].function.description"),
        ([tool(description="\ud800")], QUESTION, "tools[0]"),
        ([tool(parameters=[])], QUESTION, "tools[0].function.parameters"),
        ([tool(parameters={"type": "array"})], QUESTION, "tools[0].function.parameters.type"),
        ([tool(parameters=json.loads('{"a":' * 70 + "1" + "}" * 70))], QUESTION, "tools[0]"),
        (None, calling(1), "messages[0].tool_calls[0].function.arguments"),
        (None, calling("", tool_calls="f"), "messages[0].tool_calls"),
        (None, calling("", role="user"), "messages[0].role"),
        (None, calling("", reasoning=[]), "messages[0].reasoning"),
        (None, calling("", audio={"id": "a"}), "messages[0].audio"),
    ],
)
def test_bad_tools_and_calls_are_refused_by_name(frontend, tools, message, field):
    with pytest.raises(RequestError) as caught:
        ids(frontend, [message], tools=tools)
    assert caught.value.field == field
    assert str(caught.value).startswith(field)


def assert_thinks(folder, template, default, turned_off):
    """Each of the two is (starts_thinking, may_think)."""
    frontend = Frontend(str(folder), Settings(chat_template=template))
    for options, expected in (({}, default), ({"enable_thinking": False}, turned_off)):
        prompt = shown(frontend, [{"role": "user", "content": "<think>"}], chat_template_kwargs=options)
        assert (frontend.replies.starts_thinking(prompt), frontend.replies.may_think(prompt)) == expected
    assert (frontend.replies.thinking is not None) == any(default)


KINDS = [
    ("hybrid", "Qwen3-30B-A3B", (False, True), (False, False)),
    ("always", "Qwen3-VL-30B-A3B-Thinking", (True, False), (True, False)),
    ("never", "Qwen3-VL-4B-Instruct", (False, False), (False, False)),
]


def test_the_template_says_whether_a_checkpoint_thinks(folder):
    for kind, _, *expected in KINDS:
        assert_thinks(folder, with_tools(kind), *expected)


@published
def test_which_published_checkpoints_think(folder):
    for _, name, *expected in KINDS:
        assert_thinks(folder, source(name), *expected)


def test_settings_choose_the_formats(folder, tiny_llama):
    assert Frontend(str(folder), Settings(reasoning_parser="none", tool_call_parser="qwen25")).replies.thinking is None
    assert Frontend(str(tiny_llama), Settings(reasoning_parser="deepseek_r1")).replies.thinking.closing == "</think>"
    for name, known in (("tool_call_parser", "hermes"), ("reasoning_parser", "qwen3")):
        with pytest.raises(SettingError, match=f"{name} must be one of {known}"):
            Frontend(str(folder), Settings(**{name: "other"}))


def test_markers_that_are_special_tokens_stay_in_the_answer(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    tiny.edit_json(copy / "tokenizer.json", lambda file: [token.update(special=True) for token in file["added_tokens"]])
    tokenizer, text = Frontend(str(copy), Settings()).tokenizer, "<think></think><tool_call></tool_call>"
    assert set(tokenizer.encode(text)) <= set(tokenizer.all_special_ids)
    assert "".join(map(Detokenizer(tokenizer, True).add, tokenizer.encode(text + "<|im_end|>"))) == text
